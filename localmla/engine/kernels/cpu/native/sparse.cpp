#include "sparse.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>

#include "cache.h"
#include "linear.h"

namespace localmla {
namespace {

constexpr int SCORED_QUERIES = 128;  // at a time: a few tokens' heads share each read of the keys
constexpr int SCORED_PAGES = 16;     // by one task

size_t row_bytes(const Cache& cache) {
  const int number_bytes[] = {4, 2, 1};
  return size_t(cache.width()) * number_bytes[int(cache.type)];
}

const int32_t* pages_of(const Batch& batch, int row) {
  return batch.block_table + batch.slots[row] * batch.table_width;
}

void rotate_in_place(float* x, const Rope& rope, int position) {
  Scratch scratch;
  float* unturned = scratch.take<float>(rope.width);
  std::copy_n(x, rope.width, unturned);
  rotate(unturned, rope, position, 1, x);
}

// As in a mirror that swaps each pair's channels, a rotation goes the other way.
void rotate_back(float* x, const Rope& rope, int position) {
  const int step = rope.interleaved ? 2 : 1, gap = rope.interleaved ? 1 : rope.width / 2;
  auto mirror = [&] {
    for (int pair = 0; pair < rope.width / 2; ++pair)
      std::swap(x[pair * step], x[pair * step + gap]);
  };
  mirror(), rotate_in_place(x, rope, position), mirror();
}

void prepare_query(const Leaves& leaves, const float* x, int width, const IndexHeads& heads,
                   int position, float* out) {
  std::copy_n(x, width, out);
  if (heads.query_norm.weight) leaves.normalize(out, width, heads.query_norm, out);
  rotate_in_place(out + heads.first_rotated, heads.rope, position);
}

void normalize_key(const Leaves& leaves, const Compressor& compressor, float* key, int width) {
  if (compressor.norm_bias) {
    const float mean = std::accumulate(key, key + width, 0.0f) / width;
    for (int i = 0; i < width; ++i) key[i] -= mean;
  }
  leaves.normalize(key, width, compressor.norm, key);
  if (compressor.norm_bias) leaves.add_scaled(compressor.norm_bias, width, 1, key);
}

// The mean of the inputs of the group that ends before `end`.
void pool_inputs(const Leaves& leaves, const Compressor& compressor, const PooledCache& inputs,
                 const int32_t* pages, int end, int pool, int width, float* out) {
  Scratch scratch;
  const int stride = inputs.cache.width(),
            first = larger(0, end - pool * (1 + compressor.overlaps));
  float* rows = scratch.take<float>(size_t(end - first) * stride);
  for (int at = first; at < end; ++at)
    leaves.expand(inputs.rows(pages, at, 1), 0, rows + (at - first) * stride);
  std::fill_n(out, width, 0.0f);
  if (!compressor.gate_bias) {
    for (int i = 0; i < pool; ++i) leaves.add_scaled(rows + i * stride, width, 1.0f / pool, out);
    return;
  }
  auto column_of = [&](int at) { return compressor.overlaps && at >= end - pool ? width : 0; };
  auto values_of = [&](int at) { return rows + (at - first) * stride + column_of(at); };
  float *tops = scratch.take<float>(width), *totals = scratch.zeros<float>(width);
  std::fill_n(tops, width, -INFINITY);
  for (int at = first; at < end; ++at) {
    float* gates = values_of(at) + stride / 2;
    const float* bias = compressor.gate_bias + at % pool * (stride / 2) + column_of(at);
    for (int i = 0; i < width; ++i) tops[i] = std::max(tops[i], gates[i] += bias[i]);
  }
  for (int at = first; at < end; ++at) {
    float *values = values_of(at), *gates = values + stride / 2;
    leaves.add_scaled(tops, width, -1, gates);
    leaves.exponentiate(gates, width, 0, 1);
    for (int i = 0; i < width; ++i) totals[i] += gates[i], out[i] += gates[i] * values[i];
  }
  for (int i = 0; i < width; ++i) out[i] /= totals[i];
}

// Integers in the floats' order. They have one even where a score is NaN.
int32_t ordered(float score) {
  int32_t bits;
  score += 0.0f;  // -0 becomes 0
  std::memcpy(&bits, &score, sizeof bits);
  return bits ^ (bits >> 31 & 0x7FFFFFFF);
}

void keep_best(const int32_t* scores, int count, int budget, int32_t* out) {
  Scratch scratch;
  int32_t* ranked = scratch.take<int32_t>(count);
  std::copy_n(scores, count, ranked);
  std::nth_element(ranked, ranked + budget - 1, ranked + count, std::greater<>());
  const int32_t least = ranked[budget - 1];
  auto ties = std::count(ranked, ranked + budget, least);
  for (int key = 0; key < count; ++key) {
    if (scores[key] > least || (scores[key] == least && ties-- > 0)) *out++ = key;
  }
}

// For consecutive tokens of one sequence, of which each has more keys than it may choose.
void select_for_tokens(Machine& machine, Rows queries, Rows weights, const IndexHeads& heads,
                       const PooledCache& keys, Span span, Selection selection) {
  const Leaves& leaves = machine.leaves;
  const int width = keys.cache.width(), count = queries.count * heads.heads;
  const int most = (span.start + queries.count) / keys.pool, page_rows = keys.page_rows();
  Scratch scratch;
  const Matrix like = keys.rows(span.pages, 0, 1);
  void** operands = allocate_operands(scratch, like, count);
  float* query = scratch.take<float>(width);
  for (int i = 0; i < count; ++i) {
    const int token = i / heads.heads;
    prepare_query(leaves, queries[token] + i % heads.heads * width, width, heads,
                  span.start + token, query);
    prepare_operand(leaves, query, {}, like, operands[i]);
  }
  int32_t* scores = scratch.take<int32_t>(size_t(queries.count) * most);
  machine.split(most, page_rows, SCORED_PAGES * page_rows, [&](int first, int rows) {
    Scratch task_scratch;
    const Rows products{task_scratch.take<float>(size_t(count) * rows), count, rows};
    for (int at = 0; at < rows; at += page_rows) {
      const Matrix page = keys.rows(span.pages, first + at, smaller(page_rows, rows - at));
      leaves.multiply(page, operands, {products.data + at, count, rows});
    }
    for (int token = 0; token < queries.count; ++token) {
      float* sums = task_scratch.zeros<float>(rows);
      for (int head = 0; head < heads.heads; ++head) {
        const float* row = products[token * heads.heads + head];
        const float weight = weights.data ? weights[token][head] : 1;
        for (int i = 0; i < rows; ++i) sums[i] += weight * std::max(row[i], 0.0f);
      }
      std::transform(sums, sums + rows, scores + size_t(token) * most + first, ordered);
    }
  });
  machine.for_each(queries.count, [&](int token) {
    keep_best(scores + size_t(token) * most, (span.start + token + 1) / keys.pool, selection.budget,
              selection.from_row(token).keys);
  });
}

// Copies of some rows, in a cache of their own whose pages are in order.
class Gathered {
 public:
  Gathered(Scratch& scratch, const Cache& like, int most_rows) : cache(like) {
    const int count = ceil_div(most_rows, PAGE_TOKENS);
    const size_t rows = size_t(count) * PAGE_TOKENS * like.heads;
    cache.rows = scratch.take<uint8_t>(rows * row_bytes(like));
    cache.scales = like.scales ? scratch.take<float>(2 * rows) : nullptr;
    pages = scratch.take<int32_t>(count);
    std::iota(pages, pages + count, 0);
  }

  void put(int head, int place, const Cache& source, size_t row) const {
    const size_t target = cache.row_number(pages, head, place), bytes = row_bytes(cache);
    std::memcpy(cache.rows + target * bytes, source.rows + row * bytes, bytes);
    if (cache.scales) std::copy_n(source.scales + 2 * row, 2, cache.scales + 2 * target);
  }

  Cache cache;
  int32_t* pages;
};

}  // namespace

Matrix PooledCache::rows(const int32_t* pages, int group, int count) const {
  Matrix matrix{};
  matrix.codes = cache.rows + row_number(pages, group) * row_bytes(cache);
  matrix.rows = count;
  matrix.columns = cache.width();
  matrix.element = cache.type == CacheType::float32 ? Element::float32 : Element::bfloat16;
  matrix.scale_element = Element::bfloat16;
  matrix.band = 1;
  return matrix;
}

void compress(Machine& machine, Rows x, const Compressor& compressor,
              const std::vector<PooledCache>& caches) {
  const PooledCache &keys = caches[0], *inputs = caches.size() > 1 ? &caches[1] : nullptr;
  const Leaves& leaves = machine.leaves;
  const int width = keys.cache.width();
  const int32_t* positions = keys.batch.positions;
  if (inputs) {
    machine.for_each(x.count, [&](int row) {
      const size_t place = inputs->row_number(pages_of(inputs->batch, row), positions[row]);
      Scratch scratch;
      float* input = scratch.take<float>(inputs->cache.width());
      std::copy_n(x[row], inputs->cache.width(), input);
      if (compressor.norms_inputs) normalize_key(leaves, compressor, input, width);
      store_row(inputs->cache, place, input, nullptr);
    });
  }
  machine.for_each(x.count, [&](int row) {
    const int end = positions[row] + 1;
    if (end % keys.pool) return;
    Scratch scratch;
    float* key = scratch.take<float>(width);
    if (inputs) {
      const int32_t* pages = pages_of(inputs->batch, row);
      pool_inputs(leaves, compressor, *inputs, pages, end, keys.pool, width, key);
    } else {
      std::copy_n(x[row], width, key);
    }
    if (!compressor.norms_inputs) normalize_key(leaves, compressor, key, width);
    rotate_in_place(key + compressor.first_rotated, compressor.rope, end - keys.pool);
    const size_t place = keys.row_number(pages_of(keys.batch, row), end / keys.pool - 1);
    store_row(keys.cache, place, key, nullptr);
  });
}

void select_keys(Machine& machine, Rows queries, Rows weights, const IndexHeads& heads,
                 const PooledCache& keys, Selection selection) {
  const int step = larger(1, SCORED_QUERIES / heads.heads);
  for_spans(keys.batch, [&](Span span, auto share) {
    const int count = share(queries).count;
    int token = 0;
    for (; token < count && !selection.leaves_out(span.start + token + 1); ++token) {
      int32_t* all = selection.from_row(span.row + token).keys;
      std::iota(all, all + selection.budget, 0);
    }
    for (; token < count; token += step) {
      const int row = span.row + token, tokens = smaller(step, count - token);
      auto some = [&](Rows rows) { return Rows{rows[row], tokens, rows.stride}; };
      select_for_tokens(machine, some(queries), some(weights), heads, keys,
                        {span.pages, span.start + token, row}, selection.from_row(row));
    }
  });
}

float* attend_selected(Machine& machine, Scratch& scratch, const AttentionTask& whole, Shape shape,
                       int start, Selection selection, Rows sinks) {
  if (!selection.leaves_out(start + shape.tokens))
    return attend(machine, scratch, whole, shape, start, sinks);
  const Cache& cache = whole.cache;
  const int pool = selection.pool;
  const Gathered gathered(scratch, cache, (selection.budget + 1) * pool);
  const size_t query_run = shape.group * whole.key_width, run = shape.group * whole.value_width;
  float* queries = scratch.take<float>(shape.key_heads * query_run);
  float* outputs = scratch.take<float>(size_t(shape.queries()) * whole.value_width);
  AttentionTask task = whole;
  task.cache = gathered.cache, task.pages = gathered.pages, task.queries = queries;
  for (int token = 0; token < shape.tokens; ++token) {
    const int end = start + token + 1, chosen = smaller(end / pool, selection.budget) * pool;
    const int32_t* groups = selection.from_row(token).keys;
    const int count = chosen + end % pool;
    machine.split(count, PAGE_TOKENS, count, [&](int first, int rows) {
      for (int head = 0; head < cache.heads; ++head) {
        for (int i = first; i < first + rows; ++i) {
          const int position = i < chosen ? groups[i / pool] * pool + i % pool : end - count + i;
          gathered.put(head, i, cache, cache.row_number(whole.pages, head, position));
        }
      }
    });
    auto place_of = [&](int head) { return size_t(head) * shape.tokens + token; };
    for (int head = 0; head < shape.key_heads; ++head)
      std::copy_n(whole.queries + place_of(head) * query_run, query_run,
                  queries + head * query_run);
    Scratch token_scratch;
    const Shape alone{shape.key_heads, 1, shape.group, shape.queries_per_task};
    const float* results = attend(machine, token_scratch, task, alone, count - 1, sinks);
    for (int head = 0; head < shape.key_heads; ++head)
      std::copy_n(results + head * run, run, outputs + place_of(head) * run);
  }
  return outputs;
}

void compressed_attention(Machine& machine, Rows queries, const CompressedHeads& heads,
                          const std::vector<PooledCache>& caches, Selection selection, Rows out) {
  const PooledCache &recent = caches[0], &entries = caches.back();
  const IndexHeads& turning = heads.queries;
  const int width = recent.cache.width();
  for (int row = 0; row < queries.count; ++row) {
    const int position = recent.batch.positions[row], near = smaller(position + 1, heads.window);
    const int32_t* chosen = selection.from_row(row).keys;
    const int complete = caches.size() > 1 ? (position + 1) / entries.pool : 0;
    const int count = near + (chosen ? smaller(complete, selection.budget) : complete);
    Scratch scratch;
    const Gathered gathered(scratch, recent.cache, count);
    machine.split(count, PAGE_TOKENS, count, [&](int first, int rows) {
      for (int i = first; i < first + rows; ++i) {
        const PooledCache& source = i < near ? recent : entries;
        const int key = i < near ? position - i : chosen ? chosen[i - near] : i - near;
        gathered.put(0, i, source.cache, source.row_number(pages_of(source.batch, row), key));
      }
    });
    float* prepared = scratch.take<float>(turning.heads * width);
    for (int at = 0; at < turning.heads * width; at += width)
      prepare_query(machine.leaves, queries[row] + at, width, turning, position, prepared + at);
    for (int i = 0; i < turning.heads * width; ++i) prepared[i] *= heads.scale;
    AttentionTask task = keys_of(gathered.cache, {gathered.pages, 0, row}, width, 0, width);
    task.queries = prepared;
    const Shape alone{1, 1, turning.heads, QUERIES_PER_TASK};
    const float* results = attend(machine, scratch, task, alone, count - 1, {heads.sinks, 1, 0});
    std::copy_n(results, turning.heads * width, out[row]);
    for (int at = turning.first_rotated; at < turning.heads * width; at += width)
      rotate_back(out[row] + at, turning.rope, position);
  }
}

}  // namespace localmla
