#include "mailbox.h"

#include <algorithm>
#include <chrono>

namespace localmla {

namespace {

// Fetches what one thread reads before the others can start, while the GPU is still attending.
void warm_up(const FeedForward& layer) {
  if (!layer.experts) return;
  for (int i = 0; i < layer.experts->down.rows; i += 16) __builtin_prefetch(layer.norm.weight + i);
  for (int i = 0; i < layer.experts->count; i += 8)
    __builtin_prefetch(layer.experts->addresses + i);
}

}  // namespace

MailboxServer::MailboxServer(Machine& machine, Mailbox mailbox, std::vector<FeedForward> layers)
    : machine_(machine),
      mailbox_(mailbox),
      layers_(std::move(layers)),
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
      for (int i = 0; i < step.layers && await(ticket, step.tokens); ++i) {
        answer(layers_.at(step.first_layer + i), ticket++, step.tokens);
        if (i + 1 < step.layers) warm_up(layers_[step.first_layer + i + 1]);
      }
    } catch (const std::exception&) {  // with no answer the GPU gives up, and Python reports that
    }
  }
}

// False if the GPU has gone past the ticket, as it does after a time-out.
bool MailboxServer::await(int32_t ticket, int tokens) const {
  for (int token = 0; token < tokens && !closing_;) {
    const uint32_t posted = __atomic_load_n(mailbox_.posted + token, __ATOMIC_ACQUIRE);
    const int32_t lead = int32_t(posted - uint32_t(ticket));
    if (lead > 0) return false;
    lead == 0 ? void(++token) : spin_pause();
  }
  return !closing_;
}

void MailboxServer::answer(const FeedForward& layer, int32_t ticket, int tokens) {
  const Rows inputs{mailbox_.inputs.data, tokens, mailbox_.inputs.stride};
  const Rows outputs{mailbox_.outputs.data, tokens, mailbox_.outputs.stride};
  const auto start = std::chrono::steady_clock::now();
  double picks = 0;  // a shared one counts for the matrices that are read here
  for (int i = 0; i < tokens * mailbox_.routing.top_k && layer.experts; ++i) {
    const int32_t pick = mailbox_.routing.experts[i];
    if (pick >= 0) picks += 1 - 2.0 / 3 * columns_elsewhere(pick) / layer.experts->down.columns;
  }
  std::fill_n(outputs.data, tokens * outputs.stride, 0.0f);
  add_feed_forward(machine_, outputs, inputs, layer, mailbox_.routing);
  if (picks) busy_ns_ += std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  picks_ = picks_ + picks;
  __atomic_store_n(mailbox_.answered, ticket, __ATOMIC_RELEASE);
}

}  // namespace localmla
