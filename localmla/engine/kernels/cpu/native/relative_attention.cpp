#include "relative_attention.h"

#include <algorithm>
#include <cmath>

#include "cache.h"
#include "gates.h"

namespace localmla {
namespace {

// `out = scale * (x * gains)`, after the product is cut to `longest`. Null gains count as 1.
void shorten(const Leaves& leaves, const float* x, const float* gains, int width, float longest,
             float scale, float* out) {
  for (int i = 0; i < width; ++i) out[i] = gains ? x[i] * gains[i] : x[i];
  const float length = std::sqrt(leaves.dot(out, out, width)) + UNIT_EPS;
  const float factor = scale * std::min(longest / length, 1.0f);
  for (int i = 0; i < width; ++i) out[i] *= factor;
}

void store_token(const Leaves& leaves, const float* keys, const float* values,
                 const RelativeHeads& heads, const Cache& cache, Span span, int position) {
  const int width = cache.first_width;
  Scratch scratch;
  float *key = scratch.take<float>(width), *value = scratch.take<float>(width);
  for (int head = 0; head < cache.heads; ++head) {
    shorten(leaves, keys + head * width, nullptr, width, heads.longest_key, 1, key);
    leaves.normalize(values + head * width, width, heads.value_norm, value);
    store_row(cache, cache.row_number(span.pages, head, position), key, value);
  }
}

void relative_span(Machine& machine, Rows queries, Rows keys, Rows values,
                   const RelativeHeads& heads, const Cache& cache, Span span, Rows out) {
  const Leaves& leaves = machine.leaves;
  const int width = cache.first_width, relative_width = heads.distances.stride;
  const int group = heads.heads / cache.heads, first_gate = heads.heads * width;
  const int first_relative = 2 * first_gate;
  const Shape shape{cache.heads, out.count, group, QUERIES_PER_TASK};
  Scratch scratch;
  float* prepared = scratch.take<float>(size_t(shape.queries()) * width);
  float* relatives = scratch.take<float>(size_t(shape.queries()) * relative_width);
  machine.for_each(out.count, [&](int token) {
    const int position = span.start + token;
    store_token(leaves, keys[token], values[token], heads, cache, span, position);
    const float depth = std::max(float(position + 1) / heads.log_floor, 1.0f);
    const float gain = 1 + heads.log_gain * std::log(depth);
    for (int head = 0; head < heads.heads; ++head) {
      const size_t query = (size_t(head / group) * out.count + token) * group + head % group;
      shorten(leaves, queries[token] + head * width, heads.query_gains + head * width, width,
              heads.longest_key, gain * heads.scale, prepared + query * width);
      const int own = head * relative_width;
      shorten(leaves, queries[token] + first_relative + own, heads.relative_gains + own,
              relative_width, heads.longest_relative, gain, relatives + query * relative_width);
    }
  });
  AttentionTask task = keys_of(cache, span, width, width, width);
  task.window = heads.window;
  task.distances = heads.distances;
  task.queries = prepared;
  task.relatives = relatives;
  const int first_sink = first_relative + heads.heads * relative_width;
  const Rows sinks{queries.data + first_sink, out.count, queries.stride};
  const float* outputs = attend(machine, scratch, task, shape, span.start, sinks);
  copy_by_token(machine, outputs, shape, width, out);
  machine.for_each(out.count, [&](int token) {
    const float* gates = queries[token] + first_gate;
    leaves.activate(Activation::sigmoid, gates, out[token], heads.heads * width, out[token]);
  });
}

}  // namespace

void relative_attention(Machine& machine, Rows queries, Rows keys, Rows values,
                        const RelativeHeads& heads, const Cache& cache, const Batch& batch,
                        Rows out) {
  for_spans(batch, [&](Span span, auto share) {
    relative_span(machine, share(queries), share(keys), share(values), heads, cache, span,
                  share(out));
  });
}

}  // namespace localmla
