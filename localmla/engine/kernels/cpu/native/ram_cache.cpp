#include "ram_cache.h"

#include <algorithm>
#include <chrono>
#include <limits>
#include <numeric>

namespace localmla {
namespace {

// For a pick in the last two steps, which the merits may not have counted yet. On routing with 32
// to 512 experts, 4 missed least overall, against 1, infinity and plain LRU.
constexpr float RECENT_MERIT = 4;
// Longer than an SSD takes for an expert. A wait that outlasts it gains little from help.
constexpr auto HELPING_TIME = std::chrono::milliseconds(4);

int count_placed(const std::vector<int>& slots) {
  return int(slots.size() - std::count(slots.begin(), slots.end(), -1));
}

}  // namespace

RamCache::RamCache(ExpertFiles files, Tables tables, std::vector<Place> places,
                   std::vector<int> size_classes, int experts_in_layer,
                   const std::vector<uintptr_t>& buffers, int patience_s)
    : files_(std::move(files)),
      tables_(tables),
      size_classes_(std::move(size_classes)),
      experts_in_layer_(experts_in_layer),
      patience_s_(patience_s),
      slot_of_(size_classes_.size() * experts_in_layer, -1) {
  for (const Place& place : places) slots_.push_back({place});
  try {
    for (const uintptr_t buffer : buffers) {
      readers_.emplace_back(&RamCache::read_until_stopped, this, reinterpret_cast<uint8_t*>(buffer),
                            std::ref(unpackers_.emplace_back(1)));
    }
  } catch (...) {
    stop();
    throw;
  }
}

void RamCache::stop() {
  Lock lock(mutex_);
  stopping_ = true;
  note_progress();
  std::vector<std::thread> readers = std::move(readers_);
  lock.unlock();
  for (auto* condition : {&has_reads_, &has_conversions_}) condition->notify_all();
  for (std::thread& reader : readers) reader.join();
}

void RamCache::list_for_device(int64_t* table, const std::vector<int64_t>& addresses) {
  Lock lock(mutex_);
  device_table_ = table;
  for (size_t i = 0; i < slots_.size(); ++i) slots_[i].device_address = addresses.at(i);
}

std::vector<int> RamCache::acquire(const std::vector<int>& experts, Holder holder, Access access,
                                   int least) {
  std::vector<int> slots(experts.size(), -1);
  if (experts.empty()) return slots;
  Lock lock(mutex_);
  try {
    place(experts, holder, access, true, slots);
    give_up_prefetches(layer_of(experts[0]));
    while (place(experts, holder, access, true, slots), count_placed(slots) < least) {
      await_progress(lock);
    }
  } catch (...) {
    for (const int slot : slots) drop_hold(slot, holder);
    throw;
  }
  return slots;
}

std::vector<int> RamCache::hold(const std::vector<int>& experts, Holder holder) {
  Lock lock(mutex_);
  std::vector<int> slots;
  for (const int expert : experts) {
    const int number = slot_of_[expert];
    slots.push_back(tables_.addresses[expert] ? number : -1);
    if (slots.back() < 0) continue;
    ++slots_[number].holds[int(holder)];
    if (holder == Holder::kernels) slots_[number].used_at = step_;
  }
  return slots;
}

void RamCache::release(const std::vector<int>& slots, Holder holder) {
  Lock lock(mutex_);
  for (const int slot : slots) drop_hold(slot, holder);
  note_progress();
}

void RamCache::release_all(Holder holder) {
  Lock lock(mutex_);
  for (int slot = 0; slot < int(slots_.size()); ++slot) {
    while (slots_[slot].holds[int(holder)]) drop_hold(slot, holder);
  }
  note_progress();
}

void RamCache::prefetch(const std::vector<int>& experts) {
  if (experts.empty()) return;
  Lock lock(mutex_);
  std::vector<int> slots(experts.size(), -1);
  place(experts, Holder::kernels, Access::picks, false, slots);
  for (const int slot : slots) drop_hold(slot, Holder::kernels);
}

std::vector<bool> RamCache::wait(const std::vector<int>& slots, int least) {
  for (Lock lock(mutex_);; await_progress(lock)) {
    std::vector<bool> filled;
    for (const int number : slots) {
      const Slot& slot = slots_[number];
      if (!slot.failure.empty()) throw ReadError(slot.failure);
      filled.push_back(!slot.tasks_left);
    }
    if (std::count(filled.begin(), filled.end(), true) >= least) return filled;
  }
}

void RamCache::help(const std::vector<int>& slots, Pool& threads) {
  using Clock = std::chrono::steady_clock;
  const auto end = Clock::now() + HELPING_TIME;
  auto is_filled = [this](int slot) { return !slots_[slot].tasks_left; };
  Lock lock(mutex_);
  while (std::none_of(slots.begin(), slots.end(), is_filled) && Clock::now() < end) {
    const int64_t before = events_;
    lock.unlock();
    threads.run(threads.threads(), [&](int) {
      while (events_ == before && Clock::now() < end) {
        for (Pool& unpackers : unpackers_) {
          while (unpackers.run_one()) {
          }
        }
        std::this_thread::yield();  // a reader may need this core
      }
    });
    lock.lock();
  }
}

void RamCache::age() {
  Lock lock(mutex_);
  ++step_;
}

int64_t RamCache::bytes_read() {
  Lock lock(mutex_);
  return bytes_read_;
}

std::optional<std::pair<int, int>> RamCache::next_conversion() {
  Lock lock(mutex_);
  has_conversions_.wait(lock, [this] { return stopping_ || !conversions_.empty(); });
  if (stopping_) return std::nullopt;
  const int slot = conversions_.front().slot;
  conversions_.pop_front();
  return std::pair{slot, slots_[slot].expert};
}

void RamCache::finish_conversion(int slot, int64_t bytes, std::string failure) {
  try {
    files_.check_all();
  } catch (const ReadError& error) {
    failure = error.what();
  }
  Lock lock(mutex_);
  finish(slot, bytes, failure);
}

// Fills in and holds those of `slots` that are -1, as far as it can.
void RamCache::place(const std::vector<int>& experts, Holder holder, Access access,
                     bool takes_spares, std::vector<int>& slots) {
  auto take = [&](size_t index, int slot) {
    ++slots_[slots[index] = slot].holds[int(holder)];
    if (access == Access::picks) slots_[slot].used_at = step_;
  };
  std::vector<size_t> absent;
  for (size_t i = 0; i < experts.size(); ++i) {
    if (slots[i] < 0)
      slot_of_[experts[i]] < 0 ? absent.push_back(i) : take(i, slot_of_[experts[i]]);
  }
  if (absent.empty()) return;
  const auto found = victims(int(absent.size()), layer_of(experts[0]), access, takes_spares);
  for (size_t i = 0; i < found.size(); ++i) {
    start_reading(found[i], experts[absent[i]]);
    take(absent[i], found[i]);
  }
}

// What it would cost to give the slot to another expert. Empty ones go first, and spare ones last.
float RamCache::worth(const Slot& slot, int layer, Access access) const {
  if (slot.place.size_class == SPARE) return std::numeric_limits<float>::max();
  if (slot.expert < 0) return std::numeric_limits<float>::lowest();
  const float merit = tables_.merits[slot.expert];
  // A scan would read again what it evicts from the layers ahead.
  if (access == Access::scan) return slot.expert < layer * experts_in_layer_ ? merit / 2 : merit;
  return merit >= 0 && slot.used_at + 1 >= step_ ? merit + RECENT_MERIT : merit;
}

std::vector<int> RamCache::victims(int count, int layer, Access access, bool takes_spares) const {
  using Candidate = std::pair<float, int>;
  std::vector<Candidate> best;  // a heap, with the worst victim on top
  for (int number = 0; number < int(slots_.size()); ++number) {
    const Slot& slot = slots_[number];
    const int size_class = slot.place.size_class;
    const bool fits = size_class == SPARE ? takes_spares : size_class == size_classes_[layer];
    if (!fits || slot.is_busy()) continue;
    const Candidate candidate{worth(slot, layer, access), number};
    if (int(best.size()) == count) {
      if (best.front() < candidate) continue;
      std::pop_heap(best.begin(), best.end());
      best.pop_back();
    }
    best.push_back(candidate);
    std::push_heap(best.begin(), best.end());
  }
  std::vector<int> numbers;
  for (const Candidate& candidate : best) numbers.push_back(candidate.second);
  return numbers;
}

void RamCache::start_reading(int number, int expert) {
  Slot& slot = slots_[number];
  vacate(slot);
  slot.expert = expert, slot_of_[expert] = number;
  slot.failure.clear();
  std::vector<Read> reads = files_.reads_of(expert);
  slot.tasks_left = std::max<int>(reads.size(), 1);
  if (reads.empty()) {
    conversions_.push_back({number});
    has_conversions_.notify_one();
  }
  for (Read& read : reads) {
    reads_.push_back({number, std::move(read)});
    has_reads_.notify_one();
  }
}

// Takes the tasks off the queues that nobody waits for, unless they are for another layer.
void RamCache::give_up_prefetches(int layer) {
  auto give_up = [&](const Task& task) {
    Slot& slot = slots_[task.slot];
    if (slot.is_held() || (slot.expert >= 0 && layer_of(slot.expert) != layer)) return false;
    vacate(slot);
    --slot.tasks_left;
    return true;
  };
  for (auto* tasks : {&reads_, &conversions_}) {
    tasks->erase(std::remove_if(tasks->begin(), tasks->end(), give_up), tasks->end());
  }
}

void RamCache::list(int expert, int64_t address, int64_t device_address) {
  __atomic_store_n(tables_.addresses + expert, address, __ATOMIC_RELEASE);
  if (device_table_) __atomic_store_n(device_table_ + expert, device_address, __ATOMIC_RELEASE);
}

void RamCache::vacate(Slot& slot) {
  if (slot.expert < 0) return;
  list(slot.expert, 0, 0);
  slot_of_[slot.expert] = -1;
  slot.expert = -1;
}

void RamCache::drop_hold(int number, Holder holder) {
  if (number < 0) return;
  Slot& slot = slots_[number];
  --slot.holds[int(holder)];
  if (slot.place.size_class == SPARE && !slot.is_busy()) vacate(slot);
}

void RamCache::finish(int number, int64_t bytes, const std::string& failure) {
  Slot& slot = slots_[number];
  bytes_read_ += bytes;
  if (!failure.empty()) slot.failure = failure;
  if (--slot.tasks_left) return;
  if (!slot.failure.empty() || (slot.place.size_class == SPARE && !slot.is_held())) vacate(slot);
  if (slot.expert >= 0 && slot.place.size_class != SPARE) {
    list(slot.expert, slot.place.address, slot.device_address);
  }
  note_progress();
}

void RamCache::note_progress() {
  ++events_;
  progress_.notify_all();
}

// It counts its waits and reads no clock, which would run on after Ctrl-Z.
void RamCache::await_progress(Lock& lock) {
  for (int waited_s = 0; !stopping_; ++waited_s) {
    if (waited_s == patience_s_) {
      throw ReadError("The disk has not delivered an expert for " + std::to_string(patience_s_) +
                      " seconds. Check the disk that the model is on, and ask again.");
    }
    const int64_t before = events_;
    if (progress_.wait_for(lock, std::chrono::seconds(1), [&] { return events_ != before; }))
      return;
  }
  throw ReadError("The model has been closed.");
}

void RamCache::read_until_stopped(uint8_t* buffer, Pool& unpackers) {
  for (Lock lock(mutex_);;) {
    has_reads_.wait(lock, [this] { return stopping_ || !reads_.empty(); });
    if (stopping_) return;
    const Task task = std::move(reads_.front());
    reads_.pop_front();
    lock.unlock();
    int64_t bytes = 0;
    std::string failure;
    try {
      uint8_t* slot = reinterpret_cast<uint8_t*>(address_of(task.slot));
      bytes = files_.read(task.read, buffer, slot, unpackers);
    } catch (const std::exception& error) {
      failure = error.what();
    }
    lock.lock();
    finish(task.slot, bytes, failure);
  }
}

Arrivals::Arrivals(RamCache& cache, std::vector<int> experts, RamCache::Access access,
                   Pool& threads)
    : cache_(cache),
      experts_(std::move(experts)),
      access_(access),
      threads_(threads),
      unplaced_(experts_.size()) {
  std::iota(unplaced_.begin(), unplaced_.end(), 0);
  place(0);
}

Arrivals::~Arrivals() {
  for (const auto* slots : {&slots_, &in_use_}) cache_.release(*slots, RamCache::Holder::kernels);
}

std::vector<Arrivals::Arrival> Arrivals::next(bool waits) {
  cache_.release(std::exchange(in_use_, {}), RamCache::Holder::kernels);
  place(waits && placed_.empty());
  if (waits) cache_.help(slots_, threads_);
  const std::vector<bool> filled = cache_.wait(slots_, waits);
  std::vector<Arrival> arrivals;
  size_t left = 0;
  for (size_t i = 0; i < filled.size(); ++i) {
    if (filled[i]) {
      arrivals.push_back({placed_[i], cache_.address_of(slots_[i])});
      in_use_.push_back(slots_[i]);
    } else {
      placed_[left] = placed_[i], slots_[left++] = slots_[i];
    }
  }
  placed_.resize(left), slots_.resize(left);
  return arrivals;
}

void Arrivals::place(int least) {
  std::vector<int> wanted, still_unplaced;
  for (const int index : unplaced_) wanted.push_back(experts_[index]);
  const std::vector<int> slots = cache_.acquire(wanted, RamCache::Holder::kernels, access_, least);
  for (size_t i = 0; i < slots.size(); ++i) {
    (slots[i] < 0 ? still_unplaced : placed_).push_back(unplaced_[i]);
    if (slots[i] >= 0) slots_.push_back(slots[i]);
  }
  unplaced_ = std::move(still_unplaced);
}

}  // namespace localmla
