// The integer product for ggml's block types: any BlockCodec `C` times activations rounded to int8.
#pragma once

#include "../leaves.h"
#include "block_rows.h"
#include "panels.h"

namespace localmla {
namespace {

template <class C>
using ProductsOf = Products<C::LARGEST < 128 ? 4 : 8>;

// One token's activations: the levels in a row, and a step and a sum for each span of the weights.
// Zeros fill up the last chunk.
struct SpanOperand {
  int8_t* levels;
  float *steps, *sums;

  SpanOperand() = default;
  SpanOperand(const void* operand, int columns, int span, Scratch& scratch) {
    const int padded = round_up(columns, CHUNK_COLUMNS), spans = padded / span;
    levels = scratch.zeros<int8_t>(padded + 2 * spans * sizeof(float));
    steps = reinterpret_cast<float*>(levels + padded), sums = steps + spans;
    const auto* groups = static_cast<const SummedGroup*>(operand);
    for (int g = 0; g < columns / ROUNDING_GROUP; ++g) {
      __builtin_memcpy(levels + g * ROUNDING_GROUP, groups[g].levels, ROUNDING_GROUP);
      if (span == ROUNDING_GROUP) {
        steps[g] = groups[g].step, sums[g] = groups[g].sum;
      } else {
        steps[2 * g] = steps[2 * g + 1] = groups[g].step;
        __builtin_memcpy(sums + 2 * g, groups[g].half_sums, sizeof groups[g].half_sums);
      }
    }
  }
};

// Repeats the factor of each span that a vector of columns covers, over that span's lanes.
template <int SPAN>
SHARED_INLINE Floats spread_factors(const float* factors) {
  if constexpr (VECTOR_BYTES <= SPAN) return splat(factors[0]);
#if defined(__AVX512VNNI__)
  const Words repeated = repeat<4 * VECTOR_BYTES / SPAN>(factors);
  return _mm512_maskz_permutexvar_ps(-1, __m512i(LANE * 4 / SPAN), Floats(repeated));
#elif defined(__AVX2__)
  return _mm256_blend_ps(splat(factors[0]), splat(factors[1]), 0xf0);
#endif
}

// One token, at the speed of memory. `factors` is room for a float for each span of a row.
template <class C>
[[gnu::flatten, gnu::noinline]] void stream_blocks(const BlockRows& rows, const SpanOperand x,
                                                   float* factors, float* out) {
  constexpr int CHAINS = LANES == 8 ? 4 : 2;
  const int columns = rows.columns;
  Floats totals[LANES] = {};
  for (int row = 0; row < rows.count; ++row) {
    const Chunk chunk = rows[row];
    const int lead = rows.lead<C>(row);
    EightFloats shifts{};
    for_scales<C>(chunk, columns, lead, [&](size_t span, Scales own) {
      *reinterpret_cast<EightFloats*>(factors + span) = own.scales * load<EightFloats>(x.steps + span);
      if constexpr (NEEDS_SUMS<C>) shifts += own.minimums * load<EightFloats>(x.sums + span);
    });
    Floats sums[CHAINS] = {to_lanes(shifts)};
    for_numbers<C>(chunk, columns, lead, [&](size_t start, int column, Bytes numbers) {
      ProductsOf<C> products;
      products.start(Ints{});
      products.add(Words(numbers), load<Words>(x.levels + start + column));
      const Floats spread = spread_factors<C::SPAN>(factors + start / C::SPAN + column / C::SPAN);
      sums[column / VECTOR_BYTES % CHAINS] += to_floats(products.total()) * spread;
    });
    const int place = unsigned(row) % LANES;
    totals[place] = sums[0] + sums[1];
    if constexpr (CHAINS == 4) totals[place] += sums[2] + sums[3];
    if (place == LANES - 1 || row == rows.count - 1) store(out + row - place, sums_of(totals), place + 1);
  }
}

using StreamBlocks = void (*)(const BlockRows& rows, SpanOperand x, float* factors, float* out);

// A few tokens share the unpacking. Each then goes through the very sums that it would alone.
void stream_unpacked(const BlockRows& rows, int span, UnpackRows unpack, StreamBlocks stream,
                     const SpanOperand* x, float* factors, Rows out) {
  constexpr int BAND = 8;
  const size_t bytes = unpacked_bytes(rows.columns, span);
  Scratch scratch;
  uint8_t* band = scratch.take<uint8_t>(BAND * bytes);
  const Chunk start{band, band + unpacked_scales_at(rows.columns), nullptr};
  for (int first = 0; first < rows.count; first += BAND) {
    const BlockRows unpacked(start, bytes, bytes, smaller(BAND, rows.count - first), rows.columns);
    unpack(rows, first, unpacked.count, band);
    for (int t = 0; t < out.count; ++t) stream(unpacked, x[t], factors, out[t] + first);
  }
}

// `panel` is unpacked rows on their side, and `C` their codec.
template <class C, int TOKENS>
void multiply_block_panel(const PanelColumn* panel, int columns, const void* const* operands,
                          Rows out, int rows) {
  constexpr int SPANS = ROUNDING_GROUP / C::SPAN, QUADS = C::SPAN / 4;
  constexpr int RUN = smaller(QUADS, most_products(C::LARGEST));
  const PanelColumn* all_scales = panel + unpacked_scales_at(columns) / 4;
  Floats sums[TOKENS][PANEL_VECTORS] = {};
  for (size_t g = 0; g < size_t(columns) / ROUNDING_GROUP; ++g) {
    auto group = [&](int t) -> auto& { return static_cast<const SummedGroup*>(operands[t])[g]; };
#pragma GCC unroll 2
    for (int span = 0; span < SPANS; ++span, panel += QUADS) {
      Ints totals[TOKENS][PANEL_VECTORS] = {};
#pragma GCC unroll 8
      for (int first = 0; first < QUADS; first += RUN) {
        ProductsOf<C> products[TOKENS][PANEL_VECTORS] = {};
#pragma GCC unroll 8
        for (int quad = first; quad < first + RUN; ++quad) {
#pragma GCC unroll 6
          for (int t = 0; t < TOKENS; ++t) {
            const Words levels = splat_word(group(t).levels + span * C::SPAN + 4 * quad);
            for (int h = 0; h < PANEL_VECTORS; ++h) products[t][h].add(panel[quad][h], levels);
          }
        }
#pragma GCC unroll 6
        for (int t = 0; t < TOKENS; ++t) {
          for (int h = 0; h < PANEL_VECTORS; ++h) totals[t][h] += products[t][h].total();
        }
      }
      const size_t number = g * SPANS + span;
      const PanelColumn* scales = all_scales + number + number / 8 * 8;
#pragma GCC unroll 6
      for (int t = 0; t < TOKENS; ++t) {
        const float sum = SPANS == 1 ? group(t).sum : group(t).half_sums[span];
        for (int h = 0; h < PANEL_VECTORS; ++h) {
          if constexpr (NEEDS_SUMS<C>) sums[t][h] += Floats(scales[8][h]) * sum;
          sums[t][h] += to_floats(totals[t][h]) * (Floats(scales[0][h]) * group(t).step);
        }
      }
    }
  }
#pragma GCC unroll 6
  for (int t = 0; t < TOKENS; ++t) {
    store(out[t], sums[t][0], rows);
    if (rows > LANES) store(out[t] + LANES, sums[t][1], rows - LANES);
  }
}

// Many tokens, at the speed of arithmetic: a panel of rows is unpacked and transposed once for all.
template <class C>
void multiply_unpacked(const BlockRows& rows, UnpackRows unpack, const void* const* operands,
                       Rows out) {
  constexpr int TOKENS = LANES == 16 ? 6 : 4;  // as many as the registers hold
  const size_t bytes = unpacked_bytes(rows.columns, C::SPAN);
  Scratch scratch;
  uint8_t* band = scratch.take<uint8_t>(PANEL_ROWS * bytes);
  auto* panel = scratch.take<PanelColumn>(panel_columns(bytes));
  for (int first = 0; first < rows.count; first += PANEL_ROWS) {
    const int count = smaller(PANEL_ROWS, rows.count - first);
    unpack(rows, first, count, band);
    pack_panel(band, count, bytes, panel);
    in_tiles<TOKENS>(out.count, [&](auto tokens, int token) {
      multiply_block_panel<C, tokens.value>(panel, rows.columns, operands + token,
                                            {out[token] + first, tokens.value, out.stride}, count);
    });
  }
}

// The largest number that `Products` treats like `largest`. Codecs that agree in it share their code.
constexpr int class_of(int largest, int span) {
  return largest < 128 ? 128 / smaller(span / 4, most_products(largest)) - 1 : 255;
}

template <class C>
void multiply_rows(const BlockRows& rows, const void* const* operands, Rows out) {
  if (out.count > MOST_STREAMED) {
    using Shared = Unpacked<C::SPAN, class_of(C::LARGEST, C::SPAN)>;
    return multiply_unpacked<Shared>(rows, unpack_rows<C>, operands, out);
  }
  Scratch scratch;
  SpanOperand x[MOST_STREAMED];
  for (int t = 0; t < out.count; ++t) x[t] = {operands[t], rows.columns, C::SPAN, scratch};
  float* factors = scratch.take<float>(round_up(rows.columns, CHUNK_COLUMNS) / C::SPAN);
  if (out.count == 1) return stream_blocks<C>(rows, x[0], factors, out[0]);
  using Shared = Unpacked<C::SPAN, C::LARGEST < 128 ? 127 : 255>;
  stream_unpacked(rows, C::SPAN, unpack_rows<C>, stream_blocks<Shared>, x, factors, out);
}

}  // namespace
}  // namespace localmla
