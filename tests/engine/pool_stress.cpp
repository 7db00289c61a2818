// Two callers share one pool, with pauses in which its workers fall asleep, and tasks that throw.
// Between their runs they tell the workers what to fetch.
#include <chrono>
#include <cstdio>
#include <stdexcept>

#include "pool.h"

int main() {
  localmla::Pool pool(4);
  std::atomic<int> rounds{0}, failures_seen{0};
  auto caller = [&] {
    for (int round = 0; round < 300; ++round) {
      std::vector<int> calls(2 + round % 37);
      localmla::Countdown earlier;
      for (size_t i = 1; i < calls.size(); ++i) earlier.add();
      try {
        pool.run(int(calls.size()), [&](size_t index) {
          if (index + 1 == calls.size()) {  // the last task reads what the first wrote
            earlier.wait();
            return void(calls[index] += calls[0]);
          }
          earlier.count([&] {
            ++calls[index];
            if (round % 100 == 0 && index == 0) throw std::runtime_error("on purpose");
          });
        });
      } catch (const std::runtime_error&) {
        ++failures_seen;
      }
      const auto start = uintptr_t(calls.data());
      pool.fetcher(1 + round % 3).assign({{start, start + 50000}, {0, 4096}});
      rounds += calls == std::vector<int>(calls.size(), 1);
      if (round % 50 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
  };
  std::thread other(caller);
  caller();
  other.join();
  std::printf("{\"rounds\": %d, \"failures_seen\": %d}\n", rounds.load(), failures_seen.load());
}
