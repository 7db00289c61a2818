#include "mailbox.h"

#include <algorithm>
#include <chrono>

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
    steps_.push_back({first_ticket, tokens, first_layer, layers});
  }
  wake_.notify_one();
}

void MailboxServer::run() {
  while (true) {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [this] { return closing_ || !steps_.empty(); });
    if (closing_) return;
    const Step step = steps_.front();
    steps_.pop_front();
    lock.unlock();
    uint32_t ticket = step.first_ticket;  // wraps round
    try {
      for (int i = 0; i < step.layers; ++i) {
        const FeedForward& layer = layers_.at(step.first_layer + i);
        const bool foreseen = i > 0 && step.tokens == 1 && layer.experts;
        warm_up(layer);
        if (!await(ticket, step.tokens, foreseen ? &*layer.experts : nullptr)) break;
        answer(layer, ticket++, step.tokens);
      }
    } catch (const std::exception&) {  // with no answer the GPU gives up, and Python reports that
    }
  }
}

// False if the GPU has gone past the ticket, as it does after a time-out.
bool MailboxServer::await(int32_t ticket, int tokens, const Mlps* foreseen) {
  forecast_.clear();
  for (int token = 0; token < tokens && !closing_;) {
    const uint32_t posted = __atomic_load_n(mailbox_.posted + token, __ATOMIC_ACQUIRE);
    const int32_t lead = int32_t(posted - uint32_t(ticket));
    if (lead > 0) return false;
    if (lead == 0) {
      ++token;
      continue;
    }
    if (foreseen) forecast_.follow(*foreseen, mailbox_.foreseen, mailbox_.routing.top_k);
    if (!foreseen || !machine_.pool.fetcher(0).advance()) spin_pause();
  }
  return !closing_;
}

void MailboxServer::answer(const FeedForward& layer, int32_t ticket, int tokens) {
  const Rows inputs{mailbox_.inputs.data, tokens, mailbox_.inputs.stride};
  const Rows outputs{mailbox_.outputs.data, tokens, mailbox_.outputs.stride};
  const auto start = std::chrono::steady_clock::now();
  double picks = 0, foreseen = 0;  // a shared one counts for the matrices that are read here
  for (int i = 0; i < tokens * mailbox_.routing.top_k && layer.experts; ++i) {
    const int32_t pick = mailbox_.routing.experts[i];
    if (pick < 0) continue;
    const double part = 1 - 2.0 / 3 * columns_elsewhere(pick) / layer.experts->width();
    picks += part;
    if (forecast_.has(layer.experts->addresses[expert_of(pick)])) foreseen += part;
  }
  std::fill_n(outputs.data, tokens * outputs.stride, 0.0f);
  add_warm_feed_forward(machine_, outputs, inputs, layer, mailbox_.routing, forecast_.bands());
  if (picks) busy_ns_ += std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  picks_ = picks_ + picks;
  foreseen_ = foreseen_ + foreseen;
  __atomic_store_n(mailbox_.answered, ticket, __ATOMIC_RELEASE);
}

}  // namespace localmla
