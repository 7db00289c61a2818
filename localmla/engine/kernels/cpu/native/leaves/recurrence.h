// A recurrent head, token after token.
#pragma once

#include "../gates.h"
#include "../scratch.h"
#include "simd.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace localmla {
namespace {

SHARED_INLINE Rows recalling_keys(const RecurrenceTask& task) {
  return task.row_decays.data ? task.decayed_keys : task.keys;
}

// A state's columns are independent, so a strip of them goes through all the tokens while it stays
// in the first-level cache.
template <bool CORRECTS, bool BY_ROW>
class Strip {
 public:
  // Enough for four sums to be under way at once.
  static constexpr int VECTORS = LANES == 4 || (LANES == 8 && !CORRECTS) ? 4 : 2;
  static constexpr int WIDTH = VECTORS * LANES;

  Strip(const RecurrenceTask& task, Scratch& scratch)
      : task_(task), recalling_(recalling_keys(task)), rows_(scratch.take<Row>(task.key_width)) {}

  void run(int first) {
    const int count = smaller(WIDTH, task_.value_width - first), last = task_.outputs.count - 1;
    Row recalled = read(first, count);
    for (int token = 0; token <= last; ++token) {
      const float decay = task_.decays[token];
      Row change = load_row(task_.values[token] + first, count), output;
      for (int v = 0; v < VECTORS; ++v) {
        if (CORRECTS) change.vectors[v] -= decay * recalled.vectors[v];
        change.vectors[v] *= task_.rates[token];
      }
      advance(token, recalling_[smaller(token + 1, last)], change, output, recalled);
      store_row(task_.outputs[token] + first, output, count);
    }
    write(first, count);
  }

 private:
  struct Row {
    Floats vectors[VECTORS];
  };

  SHARED_INLINE static Row load_row(const float* from, int count) {
    Row row;
    for (int v = 0; v < VECTORS; ++v)
      row.vectors[v] = load_floats(from + v * LANES, larger(count - v * LANES, 0));
    return row;
  }

  SHARED_INLINE static void store_row(float* to, const Row& row, int count) {
    for (int v = 0; v < VECTORS; ++v)
      store(to + v * LANES, row.vectors[v], larger(count - v * LANES, 0));
  }

  // Returns `key @ S` for the first token.
  SHARED_INLINE Row read(int first, int count) const {
    const int height = task_.key_width, stride = task_.value_width;
    const float *from = task_.before + first, *key = recalling_[0];
    Row *rows = rows_, recalled{};
    for (int i = 0; i < height; ++i, from += stride) {
      const Row row = load_row(from, count);
      for (int v = 0; v < VECTORS; ++v) {
        rows[i].vectors[v] = row.vectors[v];
        if (CORRECTS) recalled.vectors[v] += key[i] * row.vectors[v];
      }
    }
    return recalled;
  }

  // One pass updates the strip, and multiplies it by this token's query and the next one's key.
  SHARED_INLINE void advance(int token, const float* next_key, const Row& change, Row& output,
                             Row& recalled) const {
    const float *key = task_.keys[token], *query = task_.queries[token];
    const float* decays = BY_ROW ? task_.row_decays[token] : task_.decays + token;
    const float of_all = *decays;
    const int height = task_.key_width;
    Row* rows = rows_;
    output = recalled = Row{};
    for (int i = 0; i < height; ++i) {
      const float k = key[i], q = query[i], next = next_key[i], decay = BY_ROW ? decays[i] : of_all;
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; ++v) {
        const Floats state = decay * rows[i].vectors[v] + k * change.vectors[v];
        rows[i].vectors[v] = state;
        output.vectors[v] += q * state;
        if (CORRECTS) recalled.vectors[v] += next * state;
      }
    }
  }

  SHARED_INLINE void write(int first, int count) const {
    for (int i = 0; i < task_.key_width; ++i)
      store_row(task_.after + size_t(i) * task_.value_width + first, rows_[i], count);
  }

  const RecurrenceTask& task_;
  const Rows recalling_;
  Row* const rows_;
};

template <bool CORRECTS, bool BY_ROW = false>
void recur_in_strips(const RecurrenceTask& task) {
  Scratch scratch;
  Strip<CORRECTS, BY_ROW> strip(task, scratch);
  for (int first = 0; first < task.value_width; first += strip.WIDTH) strip.run(first);
}

// What is only written is not read into the cache first. `to` is aligned to a vector.
SHARED_INLINE void store_past_cache(float* to, Floats vector) {
#if defined(__AVX512VNNI__)
  _mm512_stream_ps(to, vector);
#elif defined(__AVX2__)
  _mm256_stream_ps(to, vector);
#elif defined(__x86_64__)
  _mm_stream_ps(to, vector);
#else
  store(to, vector);
#endif
}

// A lone token waits for memory, which is fastest in long runs. So it takes the state row by row,
// while the next head's arrives. On Zen 3 strips take twice as long. Rows are whole lines.
void recur_once(const RecurrenceTask& task) {
  const int height = task.key_width, width = task.value_width;
  const float *key = task.keys[0], *query = task.queries[0], decay = task.decays[0];
  const float *before = task.before, *upcoming = task.upcoming;
  const float *recalling = recalling_keys(task)[0], *row_decays = task.row_decays.data;
  float* after = task.after;
  Scratch scratch;
  float *change = scratch.zeros<float>(width), *output = scratch.zeros<float>(width);
  auto fetch_rows = [&](int count) {
    for (int j = 0; j < count * width; j += LINE_FLOATS, upcoming += LINE_FLOATS) fetch(upcoming);
  };
  for (int i = 0; task.corrects && i < height; ++i) {
    const float k = recalling[i], *row = before + size_t(i) * width;
    fetch_rows(i % 4 == 0);  // this pass takes a quarter of the time
    for (int j = 0; j < width; j += LANES)
      store(change + j, load<Floats>(change + j) + k * load<Floats>(row + j));
  }
  for (int j = 0; j < width; ++j)
    change[j] = task.rates[0] * (task.values[0][j] - decay * change[j]);
  for (int i = 0; i < height; ++i, before += width, after += width) {
    const float k = key[i], q = query[i], kept = row_decays ? row_decays[i] : decay;
    fetch_rows(i % 4 != 0 || !task.corrects);
    for (int j = 0; j < width; j += LANES) {
      const Floats state = kept * load<Floats>(before + j) + k * load<Floats>(change + j);
      store_past_cache(after + j, state);
      store(output + j, load<Floats>(output + j) + q * state);
    }
  }
#if defined(__x86_64__)
  _mm_sfence();
#endif
  __builtin_memcpy(task.outputs[0], output, width * sizeof(float));
}

SHARED_INLINE bool writes_whole_lines(const RecurrenceTask& task) {
  return task.value_width % LINE_FLOATS == 0 && uintptr_t(task.after) % (4 * LINE_FLOATS) == 0;
}

}  // namespace
}  // namespace localmla
