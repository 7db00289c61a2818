// The weights of a TrellisCodec `C` times activations rounded to int8.
#pragma once

#include "integer_products.h"

namespace localmla {
namespace {

// The activations that meet LANES runs, each run's in its lane.
struct RunOperand {
  Words levels[RUN_QUADS];
  Ints starts;  // what takes the weights' offset out of a product
  Floats steps;
};

// Lays `count` groups of one token out as every `stride`-th RunOperand of `out`.
[[gnu::noinline]] void spread_over_runs(const RoundedGroup* groups, int count, int offset,
                                        RunOperand* out, int stride) {
  for (int first = 0; first < count; first += LANES, out += stride) {
    for (int lane = 0; lane < smaller(LANES, count - first); ++lane) {
      const RoundedGroup& group = groups[first + lane];
      auto* words = reinterpret_cast<uint32_t*>(out) + lane;
      each<RUN_QUADS>([&](int i) { words[i * LANES] = load<uint32_t>(group.levels + 4 * i); });
      reinterpret_cast<int32_t*>(&out->starts)[lane] = -offset * group.sum;
      reinterpret_cast<float*>(&out->steps)[lane] = group.step;
    }
  }
}

// A row that ends inside a vector of runs reads on into the next rows, where it meets no
// activation. Nothing is fetched past the last row, as that is another thread's.
template <class C, int TOKENS, bool VBMI>
[[gnu::flatten, gnu::noinline]] void stream_runs(const Matrix& matrix, const RunOperand* operands,
                                                 Rows out) {
  constexpr int STEP_BYTES = C::WORDS * VECTOR_BYTES, RUN = most_products(C::LARGEST);
  constexpr int CHAINS = HAS_DOT && TOKENS == 1 ? 2 : 1;  // or each product waits for the last
  const size_t row_bytes = matrix.row_bytes(), plane_bytes = row_bytes / C::WORDS;
  const size_t scale_bytes = 2 * matrix.row_groups();
  const uint8_t *codes = matrix.codes, *end = codes + matrix.rows * row_bytes;
  const uint8_t* row_scales = matrix.scales_of(0);
  for (int row = 0; row < matrix.rows; ++row, codes += row_bytes, row_scales += scale_bytes) {
    Floats sums[TOKENS] = {};
    const RunOperand* x = operands;
    const uint8_t *ahead = codes + PREFETCH_BYTES, *scales = row_scales;
    for (size_t at = 0; at < scale_bytes && ahead < end; at += 64) {
      fetch(scales + at + PREFETCH_BYTES / 8);
    }
    for (size_t at = 0; at < plane_bytes; at += VECTOR_BYTES) {
      if (ahead < end) {
        for (int line = 0; line < STEP_BYTES; line += 64) fetch(ahead + line);
      }
      Products<4> products[TOKENS][CHAINS] = {};
      each<TOKENS>([&](int t) { products[t][0].sums = x[t].starts; });
      int added = 0;
      auto word = [&](int number) { return load<Words>(codes + number * plane_bytes + at); };
      C::template unpack<VBMI>(word, [&](int quad, Words numbers) {
        ++added;
        each<TOKENS>([&](int t) {
          products[t][added % CHAINS].add(numbers, x[t].levels[quad]);
          products[t][0].settle(added % RUN == 0);
        });
      });
      const Floats own = run_scales(scales);
      each<TOKENS>([&](int t) {
        Ints total = {};
        for (const Products<4>& chain : products[t]) total += chain.total();
        sums[t] += to_floats(total) * (own * x[t].steps);
      });
      ahead += STEP_BYTES, scales += RUN_SCALE_BYTES, x += TOKENS;
    }
    each<TOKENS>([&](int t) { out[t][row] = sum_of(sums[t]); });
  }
}

// A copy of some rows, with room to read on to the end of a vector.
inline Matrix padded_copy(const Matrix& rows, Scratch& scratch) {
  auto copy = [&](const uint8_t* from, size_t bytes) {
    uint8_t* room = scratch.zeros<uint8_t>(bytes + VECTOR_BYTES);
    __builtin_memcpy(room, from, bytes);
    return room;
  };
  Matrix padded = rows;
  padded.codes = copy(rows.codes, rows.rows * rows.row_bytes());
  padded.scales = copy(rows.scales_of(0), rows.rows * 2 * rows.row_groups());
  padded.first_row = 0;
  return padded;
}

template <class C, int TOKENS>
void multiply_runs_few(const Matrix& matrix, const void* const* operands, Rows out) {
  for (int line = 0; line < PREFETCH_BYTES / 8; line += 64) fetch(matrix.scales_of(0) + line);
  for (int line = 0; line < PREFETCH_BYTES; line += 64) fetch(matrix.codes + line);
  Scratch scratch;
  const int runs = matrix.columns / ROUNDING_GROUP;
  auto* x = scratch.zeros<RunOperand>(TOKENS * ceil_div(runs, LANES));
  for (int t = 0; t < TOKENS; ++t) {
    spread_over_runs(static_cast<const RoundedGroup*>(operands[t]), runs, C::OFFSET, x + t, TOKENS);
  }
  const int copied = smaller(matrix.rows, ceil_div(round_up(runs, LANES) - runs, runs));
  const int in_place = matrix.rows - copied;
  auto* stream = has_vbmi() ? stream_runs<C, TOKENS, MAY_HAVE_VBMI> : stream_runs<C, TOKENS, false>;
  stream(matrix.slice(0, in_place), x, out);
  if (copied == 0) return;
  stream(padded_copy(matrix.slice(in_place, copied), scratch), x,
         {out.data + in_place, TOKENS, out.stride});
}

// What `multiply_panel` takes for the codec of a panel that has been unpacked to bytes.
template <class C>
struct UnpackedRuns {
  static constexpr int BITS = 8, UNPACKED_BITS = 4, OFFSET = C::OFFSET, LARGEST = C::LARGEST;
  SHARED_INLINE static Words unpack(Words numbers, int) { return numbers; }
};

template <class C>
void multiply_runs_many(const Matrix& matrix, const void* const* operands, Rows out) {
  const int runs = matrix.columns / ROUNDING_GROUP;
  Scratch scratch;
  auto* words = scratch.take<PanelColumn>(panel_columns(matrix.row_bytes()));
  auto* panel = scratch.take<PanelColumn>(runs * RUN_QUADS);
  auto* scales = scratch.zeros<PanelScales>(runs);
  float* room = scratch.take<float>(round_up(runs, LANES));
  for (int first = 0; first < matrix.rows; first += PANEL_ROWS) {
    const Matrix band = matrix.slice(first, smaller(PANEL_ROWS, matrix.rows - first));
    pack_panel(band.codes, band.rows, band.row_bytes(), words);
    for (int run = 0; run < runs; ++run) {
      for (int h = 0; h < PANEL_VECTORS; ++h) {
        C::unpack([&](int word) { return words[word * runs + run][h]; },
                  [&](int quad, Words numbers) { panel[run * RUN_QUADS + quad][h] = numbers; });
      }
    }
    for (int row = 0; row < band.rows; ++row) {
      widen_run_scales(band, row, room);
      float* to = reinterpret_cast<float*>(scales) + row;
      for (int run = 0; run < runs; ++run) to[run * PANEL_ROWS] = room[run];
    }
    multiply_by_panel<UnpackedRuns<C>>(panel, scales, runs, operands, out, first, band.rows);
  }
}

template <class C>
void multiply_runs(const Matrix& matrix, const void* const* operands, Rows out) {
  if (out.count > MOST_STREAMED) return multiply_runs_many<C>(matrix, operands, out);
  in_tiles<MOST_STREAMED>(out.count, [&](auto tokens, int) {
    multiply_runs_few<C, tokens.value>(matrix, operands, out);
  });
}

}  // namespace
}  // namespace localmla
