// The processor: its threads, and the leaves that it can run.
#pragma once

#include <string>
#include <vector>

#include "leaves.h"
#include "pool.h"

namespace localmla {

// The instruction sets that this processor can run, fastest first.
std::vector<std::string> instruction_sets();

struct Machine {
  Machine(int threads, const std::string& instruction_set);

  // Calls `task(first, count)` over pieces of a range, each a multiple of `step` and at most
  // `most`. Pieces shrink towards the end, so that a slow thread keeps nobody waiting long.
  template <class Task>
  void split(int total, int step, int most, const Task& task) {
    std::vector<int> ends{0};
    for (int left = total; left > 0; left = total - ends.back()) {
      const int share = round_up(ceil_div(left, 2 * pool.threads()), step);
      ends.push_back(ends.back() + smaller(share, smaller(most, left)));
    }
    pool.run(int(ends.size()) - 1, [&](int i) { task(ends[i], ends[i + 1] - ends[i]); });
  }

  template <class Task>
  void for_each(int total, const Task& task) {
    split(total, 1, total, [&](int first, int count) {
      for (int i = first; i < first + count; ++i) task(i);
    });
  }

  // Calls `leaves.multiply`, in a way that obeys `token_by_token`.
  void multiply(const Matrix& matrix, const void* const* operands, Rows out) const;

  const Leaves& leaves;
  Pool pool;
  // Whether each token's sums are added up as if it were alone, to the same last bit.
  bool token_by_token = false;
};

// Copies `bytes` from each address to `out`, one after the other, on all threads. Both are
// aligned to 16 bytes, and so is the size.
void gather(Machine& machine, uint8_t* out, const std::vector<uintptr_t>& sources, int bytes);

// The sum of `count` words, read on all threads: a measure of the memory's speed.
uint64_t read_memory(Machine& machine, const uint64_t* words, size_t count);

}  // namespace localmla
