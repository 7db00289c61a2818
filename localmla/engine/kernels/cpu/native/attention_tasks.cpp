#include "attention_tasks.h"

#include <algorithm>
#include <climits>
#include <cmath>

namespace localmla {
namespace {

constexpr int FEWEST_KEYS_PER_SPLIT = 128;

// Folds the results over each range of keys into those of the first. A sink is one more range.
void merge_splits(Machine& machine, float* outputs, const float* log_sums, int splits, Shape shape,
                  int width, Rows sinks) {
  const int queries = shape.queries();
  machine.for_each(queries, [&](int query) {
    const float sink = sinks.data ? sinks[shape.token_of(query)][shape.head_of(query)] : -INFINITY;
    float top = sink;
    for (int i = 0; i < splits; ++i) top = std::max(top, log_sums[i * queries + query]);
    float total = sinks.data ? std::exp(sink - top) : 0;
    for (int i = 0; i < splits; ++i) total += std::exp(log_sums[i * queries + query] - top);
    auto weight = [&](int i) { return std::exp(log_sums[i * queries + query] - top) / total; };
    float* out = outputs + size_t(query) * width;
    const float first_weight = weight(0);
    for (int i = 0; i < width; ++i) out[i] *= first_weight;
    for (int i = 1; i < splits; ++i) {
      machine.leaves.add_scaled(out + size_t(i) * queries * width, width, weight(i), out);
    }
  });
}

}  // namespace

float* attend(Machine& machine, Scratch& scratch, const AttentionTask& whole, Shape shape,
              int start, Rows sinks) {
  const int per_head = shape.tokens * shape.group, queries = shape.queries();
  const int tiles = ceil_div(per_head, shape.queries_per_task), unsplit = shape.key_heads * tiles;
  const int keys = smaller(start + shape.tokens, whole.window);
  const int splits =
      std::clamp(keys / FEWEST_KEYS_PER_SPLIT, 1, ceil_div(2 * machine.pool.threads(), unsplit));
  float* outputs = scratch.take<float>(size_t(splits) * queries * whole.value_width);
  float* log_sums = scratch.take<float>(splits * queries);
  int32_t* positions = scratch.take<int32_t>(per_head);
  for (int i = 0; i < per_head; ++i) positions[i] = start + i / shape.group;

  machine.pool.run(unsplit * splits, [&](int index) {
    const int head = index % shape.key_heads, split = index / unsplit;
    const int tile = tiles - 1 - index % unsplit / shape.key_heads;  // the longest first
    const int first = tile * shape.queries_per_task;
    const size_t query = head * per_head + first, result = split * queries + query;
    AttentionTask task = whole;
    if (const int rows = whole.expansion.rows / shape.key_heads) {
      const int rank = whole.transposed_keys.rows / shape.key_heads;
      task.expansion = whole.expansion.slice(head * rows, rows);
      task.transposed_keys = whole.transposed_keys.slice(head * rank, rank);
    } else {
      task.head = head;
    }
    task.queries += query * task.key_width;
    task.relatives += query * task.distances.stride;
    task.positions = positions + first;
    task.count = smaller(shape.queries_per_task, per_head - first);
    task.outputs = outputs + result * task.value_width;
    task.log_sums = log_sums + result;
    const int low = larger(0, task.positions[0] - task.window + 1);
    const int high = task.positions[task.count - 1] + 1, share = ceil_div(high - low, splits);
    task.first_key = low + split * share;
    task.end_key = smaller(high, task.first_key + share);
    machine.leaves.attend(task);
  });
  if (splits > 1 || sinks.data)
    merge_splits(machine, outputs, log_sums, splits, shape, whole.value_width, sinks);
  return outputs;
}

void copy_by_token(Machine& machine, const float* outputs, Shape shape, int value_width, Rows out) {
  const size_t run = shape.group * value_width;
  machine.for_each(shape.tokens, [&](int token) {
    for (int head = 0; head < shape.key_heads; ++head) {
      std::copy_n(outputs + (head * shape.tokens + token) * run, run, out[token] + head * run);
    }
  });
}

AttentionTask keys_of(const Cache& cache, Span span, int key_width, int value_offset,
                      int value_width) {
  AttentionTask task{};
  task.cache = cache;
  task.pages = span.pages;
  task.key_width = key_width;
  task.value_offset = value_offset;
  task.value_width = value_width;
  task.window = INT_MAX;
  return task;
}

}  // namespace localmla
