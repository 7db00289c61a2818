// What all kinds of attention share: the cutting of a span's queries and keys into tasks.
#pragma once

#include "machine.h"
#include "scratch.h"

namespace localmla {

constexpr int QUERIES_PER_TASK = 128;

struct Batch {
  std::vector<int> span_sizes;  // a span is consecutive tokens of one sequence
  const int32_t *positions, *slots;
  const int32_t* block_table;
  int table_width;
};

struct Span {
  const int32_t* pages;
  int start;  // the first token's position
  int row;    // its place in the batch
};

// Calls `task(span, share)`, where `share(rows)` gives the span's share of any rows of the batch.
template <class Task>
void for_spans(const Batch& batch, const Task& task) {
  int row = 0;
  for (const int count : batch.span_sizes) {
    const int32_t* pages = batch.block_table + batch.slots[row] * batch.table_width;
    task(Span{pages, batch.positions[row], row}, [&](Rows rows) {
      return Rows{rows[row], count, rows.stride};
    });
    row += count;
  }
}

// Queries and outputs are [key heads, tokens, group, features].
struct Shape {
  int key_heads, tokens, group;
  int queries_per_task;

  int queries() const { return key_heads * tokens * group; }
  int token_of(int query) const { return query / group % tokens; }
  int head_of(int query) const { return query / (tokens * group) * group + query % group; }
};

AttentionTask keys_of(const Cache& cache, Span span, int key_width, int value_offset,
                      int value_width);

// Cuts `whole`, the task of all heads and queries, into tasks for the threads, and runs them.
// `sinks`, if it has data, is `[tokens, heads]`: logits that join the softmax and have no value.
float* attend(Machine& machine, Scratch& scratch, const AttentionTask& whole, Shape shape,
              int start, Rows sinks = {});

void copy_by_token(Machine& machine, const float* outputs, Shape shape, int value_width, Rows out);

}  // namespace localmla
