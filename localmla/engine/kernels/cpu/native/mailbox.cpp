#include "mailbox.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace localmla {

namespace {

// Fetches what one thread reads before the others can start, while the GPU is still attending.
void warm_up(const FeedForward& layer) {
  if (!layer.experts) return;
  for (int i = 0; layer.norm.weight && i < layer.experts->hidden_size(); i += 16)
    __builtin_prefetch(layer.norm.weight + i);
  for (int i = 0; i < layer.experts->count; i += 8)
    __builtin_prefetch(layer.experts->addresses + i);
}

// How far the ticket in this word is ahead of `ticket`.
int32_t lead_of(const int32_t* word, int32_t ticket) {
  return int32_t(uint32_t(__atomic_load_n(word, __ATOMIC_ACQUIRE)) - uint32_t(ticket));
}

}  // namespace

MailboxServer::MailboxServer(Machine& machine, Mailbox mailbox, std::vector<FeedForward> layers)
    : machine_(machine),
      mailbox_(mailbox),
      layers_(std::move(layers)),
      forecast_(machine.pool),
      thread_([this] { run(); }) {}

void MailboxServer::stop() {
  {
    std::lock_guard lock(mutex_);
    closing_ = true;
  }
  wake_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void MailboxServer::expect(int32_t first_ticket, int tokens, int first_layer, int layers) {
  {
    std::lock_guard lock(mutex_);
    steps_.push_back({first_ticket, tokens, first_layer, layers, generation_});
  }
  wake_.notify_one();
}

void MailboxServer::abandon() { ++generation_; }

bool MailboxServer::await_idle(double seconds) {
  std::unique_lock lock(mutex_);
  const std::chrono::duration<double> limit(seconds);
  return idle_.wait_for(lock, limit, [this] { return closing_ || steps_.empty(); });
}

std::string MailboxServer::take_failure() {
  std::lock_guard lock(mutex_);
  return std::exchange(failure_, {});
}

void MailboxServer::run() {
  for (std::unique_lock lock(mutex_);;) {
    wake_.wait(lock, [this] { return closing_ || !steps_.empty(); });
    if (closing_) return;
    const Step step = steps_.front();
    lock.unlock();
    try {
      serve(step);
    } catch (const std::exception&) {  // with no answer the GPU gives up, and Python reports that
    }
    lock.lock();
    steps_.pop_front();
    idle_.notify_all();
  }
}

// After a failed read it answers the step's other layers at once, so that the GPU comes to an end.
void MailboxServer::serve(const Step& step) {
  uint32_t ticket = step.first_ticket;  // wraps round
  bool has_failed = false;
  for (int i = 0; i < step.layers; ++i, ++ticket) {
    const FeedForward& layer = layers_.at(step.first_layer + i);
    const bool foreseen = i > 0 && step.tokens == 1 && layer.experts;
    warm_up(layer);
    if (!await(step, ticket, foreseen ? &*layer.experts : nullptr)) return;
    const Rows& outputs = mailbox_.outputs;
    machine_.for_each(step.tokens, [&](int i) { std::fill_n(outputs[i], outputs.stride, 0.0f); });
    try {
      if (!layer.experts || !layer.experts->cached) {
        compute(layer, step.tokens);
      } else if (!has_failed) {
        compute_cached(step, step.first_layer + i, ticket);
      }
    } catch (const ReadError& error) {
      std::lock_guard lock(mutex_);
      failure_ = error.what(), has_failed = true;
    }
    __atomic_store_n(mailbox_.answered, ticket, __ATOMIC_RELEASE);
  }
}

// False if the GPU has gone past the ticket, as it does after a time-out.
bool MailboxServer::await(const Step& step, int32_t ticket, const Mlps* foreseen) {
  forecast_.clear();
  for (int token = 0; token < step.tokens && is_wanted(step);) {
    const int32_t lead = lead_of(mailbox_.posted + token, ticket);
    if (lead > 0) return false;
    if (lead == 0) {
      ++token;
      continue;
    }
    if (foreseen) forecast_.follow(*foreseen, mailbox_.foreseen, mailbox_.routing.top_k);
    if (!foreseen || !machine_.pool.fetcher(0).advance()) spin_pause();
  }
  return is_wanted(step);
}

// Only here does decode evict experts from RAM. The GPU reads no slot but those of its picks until
// it has the answer, and then finds the cache's table anew.
void MailboxServer::compute_cached(const Step& step, int number, int32_t ticket) {
  const FeedForward& layer = layers_[number];
  const int32_t* picks = mailbox_.routing.experts;
  const int top_k = mailbox_.routing.top_k;
  const CachedLayer& cached = *layer.experts->cached;
  std::vector<int> on_gpu;
  for (int i = 0; i < step.tokens * top_k; ++i) {
    const bool is_shared = picks[i] >= 0 && columns_elsewhere(picks[i]);
    if (picks[i] < -1 || is_shared) on_gpu.push_back(cached.first_expert + expert_in_ram(picks[i]));
  }
  const Holds holds(*cached.cache, on_gpu);
  if (number > step.first_layer) read_ahead_.judge(picks, top_k);
  const bool is_last = number + 1 == step.first_layer + step.layers;
  if (!mailbox_.foreseen_ticket || step.tokens > 1 || is_last)
    return compute(layer, step.tokens);
  const std::function<void()> read_ahead = [&] {
    while (lead_of(mailbox_.foreseen_ticket, ticket) < 0 && is_wanted(step)) spin_pause();
    read_ahead_.follow(*layers_[number + 1].experts, mailbox_.foreseen, top_k);
  };
  if (read_ahead_.is_trusted()) return compute(layer, 1, read_ahead);
  compute(layer, 1);
  read_ahead();  // only to be judged, so nothing has waited for it
}

void MailboxServer::compute(const FeedForward& layer, int tokens,
                            const std::function<void()>& after_requests) {
  const Rows inputs{mailbox_.inputs.data, tokens, mailbox_.inputs.stride};
  const Rows outputs{mailbox_.outputs.data, tokens, mailbox_.outputs.stride};
  const auto start = std::chrono::steady_clock::now();
  double picks = 0, foreseen = 0;  // a shared one counts for the matrices that are read here
  bool reads_disk = false;
  for (int i = 0; i < tokens * mailbox_.routing.top_k && layer.experts; ++i) {
    const int32_t pick = mailbox_.routing.experts[i];
    if (pick < 0) continue;
    const double part = 1 - 2.0 / 3 * columns_elsewhere(pick) / layer.experts->width();
    const int64_t address = layer.experts->address_now(expert_of(pick));
    picks += part, reads_disk |= !address;
    if (forecast_.has(address)) foreseen += part;
  }
  add_warm_feed_forward(machine_, outputs, inputs, layer, mailbox_.routing, forecast_.bands(),
                        after_requests);
  const std::chrono::nanoseconds spent = std::chrono::steady_clock::now() - start;
  if (reads_disk || !picks) return;  // a wait for the disk says nothing of the CPU's speed
  busy_ns_ += spent.count();
  picks_ = picks_ + picks;
  foreseen_ = foreseen_ + foreseen;
}

}  // namespace localmla
