// Bytes that one thread brings into its own cache, a few at a time, while it waits for work.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <vector>

namespace localmla {

// A prefetch cannot fault, so a run may be stale, torn or freed. Hence there is no lock.
class alignas(64) Fetcher {
 public:
  struct Run {
    uintptr_t start, end;
  };

  // Replaces the runs to fetch, leaving out those past `MOST_RUNS`. Any thread may call it.
  void assign(const std::vector<Run>& runs) {
    for (size_t i = 0; i < MOST_RUNS; ++i) {
      starts_[i].store(i < runs.size() ? runs[i].start : 0, std::memory_order_relaxed);
      ends_[i].store(i < runs.size() ? runs[i].end : 0, std::memory_order_relaxed);
    }
    version_.store(version_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
  }

  // Fetches a few more bytes, on the fetcher's own thread. False if nothing is left.
  bool advance() {
    if (const unsigned version = version_.load(std::memory_order_acquire); version != seen_) {
      seen_ = version, next_ = 0, left_ = {};
    }
    for (; left_.start >= left_.end; ++next_) {
      if (next_ == MOST_RUNS) return false;
      left_ = {starts_[next_], ends_[next_]};
    }
    const uintptr_t stop = std::min(left_.start + STEP_BYTES, left_.end);
    for (; left_.start < stop; left_.start += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(left_.start), 0, 2);
    }
    return true;
  }

 private:
  static constexpr size_t MOST_RUNS = 12, STEP_BYTES = 1024;

  std::array<std::atomic<uintptr_t>, MOST_RUNS> starts_{}, ends_{};
  std::atomic<unsigned> version_{0};
  unsigned seen_ = 0;
  size_t next_ = MOST_RUNS;
  Run left_{};
};

}  // namespace localmla
