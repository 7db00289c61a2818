#include "attention.h"

#include <algorithm>
#include <climits>
#include <cmath>

#include "cache.h"
#include "gates.h"
#include "linear.h"

namespace localmla {
namespace {

constexpr int QUERIES_PER_TASK = 128;
constexpr int FEWEST_KEYS_PER_SPLIT = 128;
// Expanding a key costs about as much as the absorbed form wastes on so many queries.
constexpr int FEWEST_TO_EXPAND = 96;

struct Span {
  const int32_t* pages;
  int start;  // the first token's position
};

// Calls `task(span, share)`, where `share(rows)` gives the span's share of any rows of the batch.
template <class Task>
void for_spans(const Batch& batch, const Task& task) {
  int row = 0;
  for (const int count : batch.span_sizes) {
    const int32_t* pages = batch.block_table + batch.slots[row] * batch.table_width;
    task(Span{pages, batch.positions[row]},
         [&](Rows rows) { return Rows{rows[row], count, rows.stride}; });
    row += count;
  }
}

// Rotates and scales `rope.width` channels.
void rotate(const float* x, const Rope& rope, int position, float scale, float* out) {
  const int half = rope.width / 2;
  const int step = rope.interleaved ? 2 : 1, gap = rope.interleaved ? 1 : half;
  const float *cos = rope.table + size_t(position) * rope.width, *sin = cos + half;
  for (int i = 0; i < half; ++i) {
    const float a = x[i * step] * scale, b = x[i * step + gap] * scale;
    out[i * step] = a * cos[i] - b * sin[i];
    out[i * step + gap] = b * cos[i] + a * sin[i];
  }
}

// Queries and outputs are [key heads, tokens, group, features].
struct Shape {
  int key_heads, tokens, group;
  int queries_per_task;

  int queries() const { return key_heads * tokens * group; }
  int head_of(int query) const { return query / (tokens * group) * group + query % group; }
};

// Folds the results over each range of keys into those of the first. A sink is one more range.
void merge_splits(Machine& machine, float* outputs, const float* log_sums, int splits, Shape shape,
                  int width, const float* sinks) {
  const int queries = shape.queries();
  machine.for_each(queries, [&](int query) {
    const float sink = sinks ? sinks[shape.head_of(query)] : -INFINITY;
    float top = sink;
    for (int i = 0; i < splits; ++i) top = std::max(top, log_sums[i * queries + query]);
    float total = sinks ? std::exp(sink - top) : 0;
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

// Cuts `whole`, the task of all heads and queries, into tasks for the threads, and runs them.
float* attend(Machine& machine, Scratch& scratch, const AttentionTask& whole, Shape shape,
              int start, const float* sinks = nullptr) {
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
  if (splits > 1 || sinks)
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

void attend_expanded(Machine& machine, Rows queries, const LatentHeads& heads, const Cache& cache,
                     Span span, Rows out) {
  const int rope = cache.second_width, nope = heads.nope_width, width = rope + nope;
  Scratch scratch;
  float* prepared = scratch.take<float>(size_t(heads.heads) * out.count * width);
  machine.for_each(heads.heads * out.count, [&](int index) {
    const int token = index % out.count;
    const float* query = queries[token] + index / out.count * width;
    float* to = prepared + size_t(index) * width;
    rotate(query + nope, heads.rope, span.start + token, heads.scale, to);
    for (int i = 0; i < nope; ++i) to[rope + i] = query[i] * heads.scale;
  });
  AttentionTask task = keys_of(cache, span, width, width, heads.value_width);
  task.expansion = heads.kv_up;
  task.transposed_keys = heads.transposed_keys.value_or(Matrix{});
  task.queries = prepared;
  const Shape shape{heads.heads, out.count, 1, out.count};
  const float* outputs = attend(machine, scratch, task, shape, span.start);
  copy_by_token(machine, outputs, shape, heads.value_width, out);
}

// `out[i] = matrix @ x[i]`, on this thread.
void multiply_rows(const Leaves& leaves, const Matrix& matrix, Rows x, Rows out) {
  Scratch scratch;
  void** operands = allocate_operands(scratch, matrix, x.count);
  for (int i = 0; i < x.count; ++i)
    leaves.prepare(matrix.element, x[i], 0, matrix.columns, operands[i]);
  leaves.multiply(matrix, operands, out);
}

void attend_absorbed(Machine& machine, Rows queries, const LatentHeads& heads, const Cache& cache,
                     Span span, Rows out) {
  const int rank = cache.first_width, rope = cache.second_width, nope = heads.nope_width;
  const int head_rows = heads.kv_up.rows / heads.heads, key_rows = head_rows - heads.value_width;
  const Leaves& leaves = machine.leaves;
  Scratch scratch;
  float* prepared = scratch.take<float>(size_t(out.count) * heads.heads * cache.width());
  machine.pool.run(heads.heads, [&](int head) {
    const Rows from{queries.data + head * (nope + rope), out.count, queries.stride};
    const Rows to{prepared + head * cache.width(), out.count, heads.heads * cache.width()};
    if (heads.transposed_keys) {
      multiply_rows(leaves, heads.transposed_keys->slice(head * rank, rank), from, to);
    } else {
      leaves.multiply_transposed(heads.kv_up.slice(head * head_rows, nope), from, to);
    }
    for (int token = 0; token < out.count; ++token) {
      for (int i = 0; i < rank; ++i) to[token][i] *= heads.scale;
      rotate(from[token] + nope, heads.rope, span.start + token, heads.scale, to[token] + rank);
    }
  });
  AttentionTask task = keys_of(cache, span, cache.width(), 0, rank);
  task.queries = prepared;
  const Shape shape{1, out.count, heads.heads, QUERIES_PER_TASK};
  float* mixed = attend(machine, scratch, task, shape, span.start);
  machine.pool.run(heads.heads, [&](int head) {
    const Matrix values = heads.kv_up.slice(head * head_rows + key_rows, heads.value_width);
    multiply_rows(leaves, values, {mixed + head * rank, out.count, heads.heads * rank},
                  {out.data + head * values.rows, out.count, out.stride});
  });
}

void latent_span(Machine& machine, Rows queries, Rows latents, const LatentHeads& heads,
                 const Cache& cache, Span span, Rows out) {
  const int rank = cache.first_width;
  machine.for_each(out.count, [&](int token) {
    Scratch scratch;
    float* row = scratch.take<float>(cache.width());
    machine.leaves.normalize(latents[token], rank, heads.latent_norm, row);
    rotate(latents[token] + rank, heads.rope, span.start + token, 1, row + rank);
    store_row(cache, cache.row_number(span.pages, 0, span.start + token), row, row + rank);
  });
  const auto form = out.count < FEWEST_TO_EXPAND ? attend_absorbed : attend_expanded;
  form(machine, queries, heads, cache, span, out);
}

// Copies `count` of a token's inputs, from `first` on, and adds their bias.
void copy_biased(const Leaves& leaves, const float* qkv, const GroupedHeads& heads, int first,
                 int count, float* out) {
  std::copy_n(qkv + first, count, out);
  if (heads.bias) leaves.add_scaled(heads.bias + first, count, 1, out);
}

// Returns a token's `[queries | keys | values]`, with the bias and the norms applied.
const float* biased_and_normed(const Leaves& leaves, const float* qkv, const GroupedHeads& heads,
                               const Cache& cache, Scratch& scratch) {
  const bool normed = heads.query_norm.weight || heads.value_norm.weight;
  if (!heads.bias && !normed && !heads.output_gate && !heads.keys_as_values) return qkv;
  const int width = cache.first_width, queries = heads.heads * width, keys = cache.heads * width;
  const int query_stride = width * (1 + heads.output_gate), first_key = heads.heads * query_stride;
  const int first_value = heads.keys_as_values ? first_key : first_key + keys;
  float* row = scratch.take<float>(queries + 2 * keys);
  for (int head = 0; head < heads.heads; ++head)
    copy_biased(leaves, qkv, heads, head * query_stride, width, row + head * width);
  copy_biased(leaves, qkv, heads, first_key, keys, row + queries);
  copy_biased(leaves, qkv, heads, first_value, keys, row + queries + keys);
  auto normalize = [&](float* x, int count, Norm norm, bool as_one) {
    const int step = as_one ? count : width;
    for (int i = 0; norm.weight && i < count; i += step) leaves.normalize(x + i, step, norm, x + i);
  };
  normalize(row, queries, heads.query_norm, heads.norms_span_all_heads);
  normalize(row + queries, keys, heads.key_norm, heads.norms_span_all_heads);
  normalize(row + queries + keys, keys, heads.value_norm, false);
  return row;
}

void gate_outputs(Machine& machine, Rows qkv, const GroupedHeads& heads, int width, Rows out) {
  machine.for_each(out.count, [&](int token) {
    Scratch scratch;
    float* gate = scratch.take<float>(width);
    for (int head = 0; head < heads.heads; ++head) {
      float* result = out[token] + head * width;
      copy_biased(machine.leaves, qkv[token], heads, (2 * head + 1) * width, width, gate);
      machine.leaves.activate(Activation::sigmoid, gate, result, width, result);
    }
  });
}

void grouped_span(Machine& machine, Rows qkv, const GroupedHeads& heads, const Cache& cache,
                  Span span, Rows out) {
  const int width = cache.first_width, group = heads.heads / cache.heads;
  Scratch scratch;
  float* prepared = scratch.take<float>(size_t(out.count) * heads.heads * width);
  machine.for_each(out.count, [&](int token) {
    Scratch token_scratch;
    const int position = span.start + token;
    const float* row = biased_and_normed(machine.leaves, qkv[token], heads, cache, token_scratch);
    auto prepare = [&](int head, float scale, float* to) {
      const float* from = row + head * width;
      rotate(from, heads.rope, position, scale, to);
      for (int i = heads.rope.width; i < width; ++i) to[i] = from[i] * scale;
    };
    float* key = token_scratch.take<float>(width);
    for (int head = 0; head < cache.heads; ++head) {
      float* queries = prepared + (size_t(head) * out.count + token) * group * width;
      for (int i = 0; i < group; ++i) prepare(head * group + i, heads.scale, queries + i * width);
      prepare(heads.heads + head, 1, key);
      const float* value = row + (heads.heads + cache.heads + head) * width;
      store_row(cache, cache.row_number(span.pages, head, position), key, value);
    }
  });
  AttentionTask task = keys_of(cache, span, width, width, width);
  task.window = heads.window;
  task.queries = prepared;
  const Shape shape{cache.heads, out.count, group, QUERIES_PER_TASK};
  const float* outputs = attend(machine, scratch, task, shape, span.start, heads.sinks);
  copy_by_token(machine, outputs, shape, width, out);
  if (heads.output_gate) gate_outputs(machine, qkv, heads, width, out);
}

}  // namespace

void latent_attention(Machine& machine, Rows queries, Rows latents, const LatentHeads& heads,
                      const Cache& cache, const Batch& batch, Rows out) {
  for_spans(batch, [&](Span span, auto share) {
    latent_span(machine, share(queries), share(latents), heads, cache, span, share(out));
  });
}

void grouped_attention(Machine& machine, Rows qkv, const GroupedHeads& heads, const Cache& cache,
                       const Batch& batch, Rows out) {
  for_spans(batch, [&](Span span, auto share) {
    grouped_span(machine, share(qkv), heads, cache, span, share(out));
  });
}

}  // namespace localmla
