// Serves a GPU's requests for experts in RAM, through pinned memory and without Python.
#pragma once

#include <deque>
#include <tuple>

#include "forecast.h"

namespace localmla {

// The GPU fills a token's input and routing, then writes the ticket beside it. When all tokens
// have theirs, the server fills the outputs and answers with the same ticket.
struct Mailbox {
  const int32_t* posted;  // [tokens]
  int32_t* answered;
  Rows inputs, outputs;
  Routing routing;
  const int32_t*
      foreseen;  // [top_k]: after a lone token's ticket, its likely picks in the next layer
};

class MailboxServer {
 public:
  MailboxServer(Machine& machine, Mailbox mailbox, std::vector<FeedForward> layers);
  ~MailboxServer() { stop(); }
  void stop();

  // Announces some layers, which will post `first_ticket`, `first_ticket + 1` and so on.
  void expect(int32_t first_ticket, int tokens, int first_layer, int layers);

  // The server's nanoseconds on picks, the number of picks, and how many of them were forecast.
  std::tuple<int64_t, double, double> totals() const { return {busy_ns_, picks_, foreseen_}; }

 private:
  struct Step {
    int32_t first_ticket;
    int tokens, first_layer, layers;
  };

  void run();
  bool await(int32_t ticket, int tokens, const Mlps* foreseen);
  void answer(const FeedForward& layer, int32_t ticket, int tokens);

  Machine& machine_;
  const Mailbox mailbox_;
  const std::vector<FeedForward> layers_;
  Forecast forecast_;
  std::deque<Step> steps_;
  std::atomic<int64_t> busy_ns_{0};
  std::atomic<double> picks_{0}, foreseen_{0};
  std::atomic<bool> closing_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::thread thread_;
};

}  // namespace localmla
