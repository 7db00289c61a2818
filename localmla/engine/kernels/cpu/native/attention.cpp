#include "attention.h"

#include <algorithm>

#include "cache.h"
#include "gates.h"
#include "linear.h"

namespace localmla {
namespace {

// Expanding a key costs about as much as the absorbed form wastes on so many queries.
constexpr int FEWEST_TO_EXPAND = 96;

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
                     Span span, Selection selection, Rows out) {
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
  float* mixed = attend_selected(machine, scratch, task, shape, span.start, selection);
  machine.pool.run(heads.heads, [&](int head) {
    const Matrix values = heads.kv_up.slice(head * head_rows + key_rows, heads.value_width);
    multiply_rows(leaves, values, {mixed + head * rank, out.count, heads.heads * rank},
                  {out.data + head * values.rows, out.count, out.stride});
  });
}

void latent_span(Machine& machine, Rows queries, Rows latents, const LatentHeads& heads,
                 const Cache& cache, Span span, Selection selection, Rows out) {
  const int rank = cache.first_width;
  machine.for_each(out.count, [&](int token) {
    Scratch scratch;
    float* row = scratch.take<float>(cache.width());
    machine.leaves.normalize(latents[token], rank, heads.latent_norm, row);
    rotate(latents[token] + rank, heads.rope, span.start + token, 1, row + rank);
    store_row(cache, cache.row_number(span.pages, 0, span.start + token), row, row + rank);
  });
  if (out.count >= FEWEST_TO_EXPAND && !selection.leaves_out(span.start + out.count))
    return attend_expanded(machine, queries, heads, cache, span, out);
  for (int first = 0; first < out.count; first += FEWEST_TO_EXPAND) {  // absorbed heads are wide
    const int count = smaller(FEWEST_TO_EXPAND, out.count - first);
    attend_absorbed(machine, {queries[first], count, queries.stride}, heads, cache,
                    {span.pages, span.start + first, span.row + first}, selection.from_row(first),
                    {out[first], count, out.stride});
  }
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
                  Span span, Selection selection, Rows out) {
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
  const float* outputs = attend_selected(machine, scratch, task, shape, span.start, selection,
                                         {heads.sinks, out.count, 0});
  copy_by_token(machine, outputs, shape, width, out);
  if (heads.output_gate) gate_outputs(machine, qkv, heads, width, out);
}

}  // namespace

void latent_attention(Machine& machine, Rows queries, Rows latents, const LatentHeads& heads,
                      const Cache& cache, const Batch& batch, Selection selection, Rows out) {
  for_spans(batch, [&](Span span, auto share) {
    latent_span(machine, share(queries), share(latents), heads, cache, span,
                selection.from_row(span.row), share(out));
  });
}

void grouped_attention(Machine& machine, Rows qkv, const GroupedHeads& heads, const Cache& cache,
                       const Batch& batch, Selection selection, Rows out) {
  for_spans(batch, [&](Span span, auto share) {
    grouped_span(machine, share(qkv), heads, cache, span, selection.from_row(span.row), share(out));
  });
}

}  // namespace localmla
