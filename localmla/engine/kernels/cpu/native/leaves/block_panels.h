// Many tokens times rows of ggml's blocks, at the speed of arithmetic. A panel of rows is unpacked
// and transposed once for them all, so types with like spans and numbers share all of this code.
#pragma once

#include "block_rows.h"
#include "panels.h"

namespace localmla {
namespace {

// Unpacks and transposes each panel, and calls `multiply(panel, tokens, first token, outputs,
// rows)` for a few tokens at a time.
template <class Unpacked, class Multiply>
SHARED_INLINE void for_panels(const BlockRows& rows,
                              void (*unpack)(const BlockRows&, int, int, Unpacked*), Rows out,
                              const Multiply& multiply) {
  constexpr int TOKENS = LANES == 16 ? 6 : 4;  // as many as the registers hold
  const size_t row_bytes = rows.chunks * sizeof(Unpacked);
  Scratch scratch;
  auto* band = scratch.take<Unpacked>(PANEL_ROWS * rows.chunks);
  auto* panel = scratch.take<PanelColumn>(panel_columns(row_bytes));
  for (int first = 0; first < rows.count; first += PANEL_ROWS) {
    const int count = smaller(PANEL_ROWS, rows.count - first);
    unpack(rows, first, count, band);
    pack_panel(reinterpret_cast<uint8_t*>(band), count, row_bytes, panel);
    in_tiles<TOKENS>(out.count, [&](auto tokens, int token) {
      multiply(panel, tokens, token, Rows{out[token] + first, tokens.value, out.stride}, count);
    });
  }
}

SHARED_INLINE void store_panel_row(float* out, const Floats (&sums)[PANEL_VECTORS], int rows) {
  store(out, sums[0], rows);
  if (rows > LANES) store(out + LANES, sums[1], rows - LANES);
}

// `panel` is rows of UnpackedChunks on their side. Their numbers are at most LARGEST.
template <int SPAN, int LARGEST, int TOKENS>
[[gnu::noinline]] void multiply_block_panel(const PanelColumn* panel, size_t groups,
                                            const void* const* operands, Rows out, int rows) {
  constexpr int SPANS = ROUNDING_GROUP / SPAN, QUADS = SPAN / 4;
  constexpr int RUN = smaller(QUADS, most_products(LARGEST));  // quads to a sum in 16 bits
  constexpr int CHUNK_GROUPS = CHUNK_COLUMNS / ROUNDING_GROUP;
  Floats sums[TOKENS][PANEL_VECTORS] = {};
  for (size_t g = 0; g < groups; ++g) {
    auto group = [&](int t) -> auto& { return static_cast<const SummedGroup*>(operands[t])[g]; };
    const PanelColumn* chunk = panel + g / CHUNK_GROUPS * (sizeof(UnpackedChunk<SPAN>) / 4);
    const size_t number = g % CHUNK_GROUPS * SPANS;
    const PanelColumn* quads = chunk + number * QUADS;
    const PanelColumn* scales = chunk + CHUNK_COLUMNS / 4 + number + number / 8 * 8;
#pragma GCC unroll 2
    for (int span = 0; span < SPANS; ++span, quads += QUADS, ++scales) {
      ProductsUpTo<LARGEST> products[TOKENS][PANEL_VECTORS] = {};
#pragma GCC unroll 8
      for (int quad = 0; quad < QUADS; ++quad) {
#pragma GCC unroll 6
        for (int t = 0; t < TOKENS; ++t) {
          const Words levels = splat_word(group(t).levels + span * SPAN + 4 * quad);
          for (int h = 0; h < PANEL_VECTORS; ++h) {
            products[t][h].add(quads[quad][h], levels);
            products[t][h].settle((quad + 1) % RUN == 0);
          }
        }
      }
#pragma GCC unroll 6
      for (int t = 0; t < TOKENS; ++t) {
        const float sum = SPANS == 1 ? group(t).sum : group(t).half_sums[span];
        for (int h = 0; h < PANEL_VECTORS; ++h) {
          if constexpr (needs_sums(LARGEST)) sums[t][h] += Floats(scales[8][h]) * sum;
          sums[t][h] += to_floats(products[t][h].total()) * (Floats(scales[0][h]) * group(t).step);
        }
      }
    }
  }
#pragma GCC unroll 6
  for (int t = 0; t < TOKENS; ++t) store_panel_row(out[t], sums[t], rows);
}

template <int SPAN, int LARGEST>
[[gnu::noinline]] void multiply_unpacked(const BlockRows& rows, UnpackRows<SPAN> unpack,
                                         const void* const* operands, Rows out) {
  const size_t groups = rows.columns / ROUNDING_GROUP;
  for_panels(rows, unpack, out,
             [&](const PanelColumn* panel, auto tokens, int token, Rows to, int count) {
               multiply_block_panel<SPAN, LARGEST, tokens.value>(panel, groups, operands + token,
                                                                 to, count);
             });
}

template <class C>
void multiply_blocks_many(const BlockRows& rows, const void* const* operands, Rows out) {
  // The largest number that `Products` treats like this codec's.
  constexpr int ALIKE =
      C::LARGEST < 128 ? 128 / smaller(C::SPAN / 4, most_products(C::LARGEST)) - 1 : 255;
  multiply_unpacked<C::SPAN, ALIKE>(rows, unpack_rows<C>, operands, out);
}

}  // namespace
}  // namespace localmla
