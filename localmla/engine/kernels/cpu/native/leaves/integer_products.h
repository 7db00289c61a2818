// The integer product: weights of any IntegerCodec `C` times activations rounded to int8.
#pragma once

#include "../scratch.h"
#include "byte_products.h"
#include "elementwise.h"
#include "panels.h"

namespace localmla {
namespace {

// The activations that meet one vector of a row's codes, laid out lane by lane.
struct LaneOperand {
  Words levels[2];  // for each plane of the codes
  Ints sums;
  Floats steps;
};

// Lays `count` groups of one token out as every `stride`-th LaneOperand of `out`.
template <int BITS>
void spread_over_lanes(const RoundedGroup* groups, int count, LaneOperand* out, int stride) {
  constexpr int GROUP_LANES = BITS, RUN = smaller(GROUP_LANES, LANES);
  for (int lane = 0; lane < count * GROUP_LANES; lane += RUN) {
    const RoundedGroup& group = groups[lane / GROUP_LANES];
    LaneOperand& to = out[lane / LANES * stride];
    const int place = lane % LANES, word = lane % GROUP_LANES;
    for (int plane = 0; plane < 8 / BITS; ++plane) {
      __builtin_memcpy(reinterpret_cast<uint32_t*>(&to.levels[plane]) + place,
                       group.levels + 16 * plane + 4 * word, 4 * RUN);
    }
    if (word == 0) reinterpret_cast<int32_t*>(&to.sums)[place] = group.sum;
    for (int i = 0; i < RUN; ++i) reinterpret_cast<float*>(&to.steps)[place + i] = group.step;
  }
}

// Repeats each of `COUNT` scales, bf16 here and float below, over its share of the lanes.
template <int COUNT>
SHARED_INLINE Floats spread_scales(const uint16_t* scales) {
  if constexpr (COUNT == 1) return splat(from_bfloat16(*scales));
  Words pairs = splat_word(scales);
  if constexpr (COUNT == 4) pairs = LANE < LANES / 2 ? pairs : splat_word(scales + 2);
  return Floats(pairs << Words(~(LANE * COUNT / LANES) & 1) * 16 & 0xffff0000);
}

template <int COUNT>
SHARED_INLINE Floats spread_scales(const float* scales) {
  Floats spread = splat(scales[0]);
  for (int i = 1; i < COUNT; ++i) spread = LANE < i * LANES / COUNT ? spread : splat(scales[i]);
  return spread;
}

template <class C>
SHARED_INLINE Floats lane_products(Words codes, const LaneOperand& x) {
  Products<C::UNPACKED_BITS> products;
  products.start(x.sums);
  products.add(C::unpack(codes, 0), x.levels[0]);
  if constexpr (C::PLANES == 2) products.add(C::unpack(codes, 1), x.levels[1]);
  return to_floats(products.total()) * x.steps;
}

// A few tokens, at the speed of memory. `SCALES` is how many scales a vector of codes spans.
// Nothing is fetched past `end`: those rows are another thread's, and would cross the bus twice.
template <class C, int TOKENS, int SCALES, class Scale>
void stream_rows(const Matrix& matrix, const Scale* scales, const uint8_t* end,
                 const LaneOperand* x, Rows out) {
  constexpr int VECTOR_COLUMNS = 32 * LANES / C::BITS;
  const size_t row_bytes = matrix.row_bytes(), row_scales = matrix.row_groups();
  const size_t whole = matrix.columns / VECTOR_COLUMNS, shift = __builtin_ctz(matrix.group);
  const size_t bytes_done = whole * sizeof(Words), scales_done = whole * VECTOR_COLUMNS >> shift;
  const uint8_t* codes = matrix.codes;
  auto add = [x](Floats * sums, Words words, const Scale* first_scale, size_t v)
      __attribute__((always_inline)) {
    const Floats spread = spread_scales<SCALES>(first_scale);
#pragma GCC unroll 4
    for (int t = 0; t < TOKENS; ++t) sums[t] += lane_products<C>(words, x[v * TOKENS + t]) * spread;
  };
  in_tiles<2>(matrix.rows, [&](auto rows, int first) {
    Floats sums[rows.value][TOKENS] = {};
    // The rows are read side by side, and fetched in the order that they lie in.
    const uint8_t* ahead = codes + PREFETCH_BYTES;
    for (size_t i = 0; i < rows * row_scales && ahead < end; i += 64 / sizeof(Scale)) {
      fetch(scales + PREFETCH_BYTES / 8 + i);
    }
    for (size_t v = 0; v < whole; ++v, ahead += rows * sizeof(Words)) {
      for (size_t line = 0; line < rows * sizeof(Words) && ahead < end; line += 64) {
        fetch(ahead + line);
      }
      const size_t scale = SCALES > 1 ? v * SCALES : v * VECTOR_COLUMNS >> shift;
      for (int i = 0; i < rows; ++i) {
        add(sums[i], load<Words>(codes + i * row_bytes + v * sizeof(Words)),
            scales + i * row_scales + scale, v);
      }
    }
    for (int i = 0; i < rows; ++i, codes += row_bytes, scales += row_scales) {
      if (__builtin_expect(bytes_done < row_bytes, 0)) {
        Scale last[4] = {};
        __builtin_memcpy(last, scales + scales_done, sizeof(Scale) * (row_scales - scales_done));
        const Words rest = load<Words>(codes + bytes_done, row_bytes - bytes_done);
        add(sums[i], rest, last, whole);
      }
      for (int t = 0; t < TOKENS; ++t) out[t][first + i] = sum_of(sums[i][t]);
    }
  });
}

template <class C, int TOKENS>
void multiply_integers_few(const Matrix& matrix, const void* const* operands, Rows out) {
  constexpr int VECTOR_COLUMNS = 32 * LANES / C::BITS;
  const uint8_t* end = matrix.codes + matrix.rows * matrix.row_bytes();
  for (int line = 0; line < PREFETCH_BYTES / 4; line += 64) fetch(matrix.scales_of(0) + line);
  for (int line = 0; line < PREFETCH_BYTES; line += 64) fetch(matrix.codes + line);
  Scratch scratch;
  auto* x = scratch.zeros<LaneOperand>(TOKENS * ceil_div(matrix.columns, VECTOR_COLUMNS));
  for (int t = 0; t < TOKENS; ++t) {
    const auto* groups = static_cast<const RoundedGroup*>(operands[t]);
    spread_over_lanes<C::BITS>(groups, matrix.columns / ROUNDING_GROUP, x + t, TOKENS);
  }
  auto stream = [&](const Matrix& rows, const auto* scales, Rows to) {
    switch (VECTOR_COLUMNS / matrix.group) {
      case 4: return stream_rows<C, TOKENS, 4>(rows, scales, end, x, to);
      case 2: return stream_rows<C, TOKENS, 2>(rows, scales, end, x, to);
      default: return stream_rows<C, TOKENS, 1>(rows, scales, end, x, to);
    }
  };
  if (matrix.scale_element == Element::bfloat16) {
    return stream(matrix, reinterpret_cast<const uint16_t*>(matrix.scales_of(0)), out);
  }
  float* room = scratch.take<float>(PANEL_ROWS * matrix.row_groups());
  for (int first = 0; first < matrix.rows; first += PANEL_ROWS) {
    const int count = smaller(PANEL_ROWS, matrix.rows - first);
    stream(matrix.slice(first, count), widen_scales(matrix, first, count, room),
           {out.data + first, TOKENS, out.stride});
  }
}

using PanelScales = Floats[PANEL_VECTORS];

template <class C, int TOKENS>
void multiply_panel(const PanelColumn* panel, const PanelScales* scales, int groups,
                    const void* const* operands, Rows out, int rows) {
  constexpr int OFFSETS = C::OFFSET >> (C::UNPACKED_BITS - 1);  // of the size that `start` cancels
  constexpr int RUN = most_products(C::LARGEST);
  Floats sums[TOKENS][PANEL_VECTORS] = {};
  for (int g = 0; g < groups; ++g) {
    auto group = [&](int t) -> auto& { return static_cast<const RoundedGroup*>(operands[t])[g]; };
    Products<C::UNPACKED_BITS> products[TOKENS][PANEL_VECTORS];
#pragma GCC unroll 6
    for (int t = 0; t < TOKENS; ++t) {
      for (auto& half : products[t]) half.start(group(t).sum * OFFSETS + Ints{});
    }
#pragma GCC unroll 8
    for (int quad = 0; quad < ROUNDING_GROUP / 4; ++quad) {
      PanelColumn codes;
      for (int h = 0; h < PANEL_VECTORS; ++h) {
        codes[h] = C::unpack(panel[g * C::BITS + quad % C::BITS][h], quad / C::BITS);
      }
#pragma GCC unroll 6
      for (int t = 0; t < TOKENS; ++t) {
        const Words levels = splat_word(group(t).levels + 4 * quad);
        for (int h = 0; h < PANEL_VECTORS; ++h) {
          products[t][h].add(codes[h], levels);
          if constexpr (RUN < 8) products[t][h].settle((quad + 1) % RUN == 0);
        }
      }
    }
#pragma GCC unroll 6
    for (int t = 0; t < TOKENS; ++t) {
      for (int h = 0; h < PANEL_VECTORS; ++h) {
        sums[t][h] += to_floats(products[t][h].total()) * (scales[g][h] * group(t).step);
      }
    }
  }
#pragma GCC unroll 6
  for (int t = 0; t < TOKENS; ++t) {
    store(out[t], sums[t][0], rows);
    if (rows > LANES) store(out[t] + LANES, sums[t][1], rows - LANES);
  }
}

// All tokens, times the panel of so many `rows` from the `first` on.
template <class C>
SHARED_INLINE void multiply_by_panel(const PanelColumn* panel, const PanelScales* scales,
                                     int groups, const void* const* operands, Rows out, int first,
                                     int rows) {
  constexpr int TOKENS = LANES == 16 ? 6 : 4;  // as many as the registers hold
  in_tiles<TOKENS>(out.count, [&](auto tokens, int token) {
    fetch_outputs(out[token] + first, tokens, out.stride);
    multiply_panel<C, tokens.value>(panel, scales, groups, operands + token,
                                    {out[token] + first, tokens.value, out.stride}, rows);
  });
}

// Many tokens, at the speed of arithmetic: each panel of rows is transposed once for them all.
template <class C>
void multiply_integers_many(const Matrix& matrix, const void* const* operands, Rows out) {
  const int groups = matrix.columns / ROUNDING_GROUP, shift = __builtin_ctz(matrix.group);
  Scratch scratch;
  auto* panel = scratch.take<PanelColumn>(panel_columns(matrix.row_bytes()));
  auto* scales = scratch.zeros<PanelScales>(groups);
  float* room = scratch.take<float>(PANEL_ROWS * matrix.row_groups());
  for (int first = 0; first < matrix.rows; first += PANEL_ROWS) {
    const Matrix band = matrix.slice(first, smaller(PANEL_ROWS, matrix.rows - first));
    pack_panel(band.codes, band.rows, band.row_bytes(), panel);
    const float* from = widen_scales(band, 0, band.rows, room);
    for (int row = 0; row < band.rows; ++row, from += band.row_groups()) {
      float* to = reinterpret_cast<float*>(scales) + row;
      for (int g = 0; g < groups; ++g) to[g * PANEL_ROWS] = from[g * ROUNDING_GROUP >> shift];
    }
    multiply_by_panel<C>(panel, scales, groups, operands, out, first, band.rows);
  }
}

// The products above take `offset` for every zero point. A different one shifts all the weights of
// its group alike, so the correction needs only the sum of the group's activations.
void correct_for_zeros(const Matrix& matrix, int offset, const void* const* operands, Rows out) {
  const int groups = matrix.row_groups(), stride = round_up(groups, LANES);
  const int shift = __builtin_ctz(matrix.group);
  Scratch scratch;
  const Rows sums{scratch.zeros<float>(out.count * stride), out.count, stride};
  for (int token = 0; token < out.count; ++token) {
    const auto* x = static_cast<const RoundedGroup*>(operands[token]);
    for (int i = 0; i < matrix.columns; i += ROUNDING_GROUP, ++x) {
      sums[token][i >> shift] += x->sum * x->step;
    }
  }
  float *room = scratch.take<float>(groups), *moves = scratch.zeros<float>(stride);
  for (int row = 0; row < matrix.rows; ++row) {
    const float* scales = widen_scales(matrix, row, 1, room);
    const uint8_t* zeros = matrix.zeros + matrix.groups_before(row);
    for (int g = 0; g < groups; ++g) moves[g] = (offset - zeros[g]) * scales[g];
    for (int token = 0; token < out.count; ++token) {
      out[token][row] += dot(moves, sums[token], stride);
    }
  }
}

template <class C>
void multiply_integers(const Matrix& matrix, const void* const* operands, Rows out) {
  if (out.count > MOST_STREAMED) {
    multiply_integers_many<C>(matrix, operands, out);
  } else {
    in_tiles<MOST_STREAMED>(out.count, [&](auto tokens, int) {
      multiply_integers_few<C, tokens.value>(matrix, operands, out);
    });
  }
  if (matrix.zeros) correct_for_zeros(matrix, C::OFFSET, operands, out);
}

}  // namespace
}  // namespace localmla
