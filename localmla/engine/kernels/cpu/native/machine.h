// The processor: its threads, and the leaves that it can run.
#pragma once

#include <string>
#include <vector>

#include "leaves.h"
#include "pool.h"

namespace localmla {

// Best first.
std::vector<std::string> instruction_sets();

struct Machine {
  Machine(int threads, const std::string& instruction_set);

  // Calls `task(first, count)` over pieces of a range, each a multiple of `step` and at most
  // `most`. There are a few pieces for each thread, so that a slow thread takes fewer.
  template <class Task>
  void split(int total, int step, int most, const Task& task) {
    const int size = piece_size(total, step, most);
    pool.run(ceil_div(total, size), [&](int i) { task(i * size, smaller(size, total - i * size)); });
  }

  template <class Task>
  void for_each(int total, const Task& task) {
    split(total, 1, total, [&](int first, int count) {
      for (int i = first; i < first + count; ++i) task(i);
    });
  }

  int piece_size(int total, int step, int most) const {
    return smaller(most, round_up(ceil_div(total, 4 * pool.threads()), step));
  }

  const Leaves& leaves;
  Pool pool;
};

// The sum of `count` words, read on all threads: a measure of the memory's speed.
uint64_t read_memory(Machine& machine, const uint64_t* words, size_t count);

}  // namespace localmla
