#include "pool.h"

#include <chrono>
#include <utility>

namespace localmla {
namespace {

// Longer than Python takes between two steps, so that no reply pays for a wake-up.
constexpr auto SPIN_TIME = std::chrono::milliseconds(2);
// Now and then a spinner lets other threads run, in case they share its core.
constexpr unsigned SPINS_PER_YIELD = 2048;

thread_local int own_number = 0;

void await_zero(const std::atomic<int>& left) {
  for (unsigned spins = 1; left > 0; ++spins) {
    spins % SPINS_PER_YIELD ? spin_pause() : std::this_thread::yield();
  }
}

}  // namespace

void Countdown::wait() const { await_zero(left_); }

int Pool::this_thread() { return own_number; }

Pool::Pool(int threads) : fetchers_(std::max(threads, 1)) {
  try {
    for (int i = 1; i < threads; ++i) workers_.emplace_back([this, i] { work(i); });
  } catch (...) {
    close();
    throw;
  }
}

Pool::~Pool() { close(); }

void Pool::close() {
  {
    std::lock_guard lock(mutex_);
    closing_ = true;
  }
  wake_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void Pool::dispatch(int count, Call call, const void* task) {
  std::lock_guard caller(one_caller_);
  call_ = call;
  task_ = task;
  count_ = count;
  unfinished_ = count;
  unclaimed_ = count;
  if (sleepers_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  while (run_one()) {
  }
  await_zero(unfinished_);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

bool Pool::run_one() {
  const int left = unclaimed_ > 0 ? unclaimed_-- : 0;  // those who come too late take it below 0
  if (left <= 0) return false;
  try {
    call_(task_, count_ - left);
  } catch (...) {
    std::lock_guard lock(mutex_);
    failure_ = std::current_exception();
  }
  --unfinished_;
  return true;
}

void Pool::work(int thread) {
  own_number = thread;
  using Clock = std::chrono::steady_clock;
  auto idle_since = Clock::now();
  for (unsigned spins = 1; !closing_; ++spins) {
    if (run_one() || fetchers_[thread].advance()) {
      spins = 0;
    } else if (spins % SPINS_PER_YIELD) {
      spin_pause();
    } else if (spins == SPINS_PER_YIELD) {
      idle_since = Clock::now();
    } else if (Clock::now() - idle_since < SPIN_TIME) {
      std::this_thread::yield();
    } else {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, [this] { return closing_ || unclaimed_ > 0; });
      --sleepers_;
      spins = 0;
    }
  }
}

}  // namespace localmla
