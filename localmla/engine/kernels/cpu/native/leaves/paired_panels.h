// Many tokens times the types with `paired_groups`, on plain AVX2. Their scales are whole multiples
// of a block's unit, so a whole group is summed in 16 bits, and then scaled in one step.
#pragma once

#include "block_panels.h"
#include "pairing.h"

namespace localmla {
namespace {

template <class C>
void multiply_paired_many(const BlockRows& rows, const void* const* operands, Rows out);

#if defined(PAIRS_HALVES)
// A group has a minimum for each half, or none: then its numbers are levels plus PAIRED_OFFSET.
template <int MINIMUMS_EACH>
struct PairedChunk {
  Words numbers[CHUNK_VECTORS];
  Shorts multiples;                             // of the unit, for each half of each group
  Floats unit_and_minimums[1 + MINIMUMS_EACH];  // the minimums are in units too
};

template <class C>
constexpr int MINIMUMS_OF = C::OFFSET == MINIMUMS ? 2 : 0;

template <int MINIMUMS_EACH>
using UnpackPaired = void (*)(const BlockRows& rows, int first, int count,
                              PairedChunk<MINIMUMS_EACH>* out);

template <class C>
[[gnu::flatten]] void unpack_paired(const BlockRows& rows, int first, int count,
                                    PairedChunk<MINIMUMS_OF<C>>* __restrict out) {
  constexpr int EIGHTS = ROUNDING_GROUP / C::SPAN;
  constexpr uint8_t LIFT = MINIMUMS_OF<C> ? 0 : PAIRED_OFFSET - C::OFFSET;
  static_assert(C::OFFSET != MINIMUMS || C::SPAN == 16, "`multiply_block_panel` is quicker");
  RowReader<C> reader(rows, first);
  for (int row = 0; row < count; ++row) {
    reader.read_row([&](int, const C& codec) {
      unrolled<CHUNK_VECTORS>([&](int i) {
        out->numbers[i] = paired(Words(offset_levels(codec, i * VECTOR_BYTES) + LIFT));
      });
      const Floats unit = codec.unit() == 0 ? splat(1) : codec.unit(), per_unit = 1 / unit;
      __m256i multiples[EIGHTS];
      unrolled<EIGHTS>([&](int i) {
        const Scales eight = codec.scales_of(8 * i);
        multiples[i] = _mm256_cvtps_epi32(eight.scales * per_unit);
        if constexpr (MINIMUMS_OF<C> > 0) out->unit_and_minimums[1 + i] = eight.minimums * per_unit;
      });
      if constexpr (EIGHTS == 1) {
        out->multiples = Shorts((Words(multiples[0]) & 0xffff) | Words(multiples[0]) << 16);
      } else {
        out->multiples =
            Shorts(_mm256_permute4x64_epi64(_mm256_packs_epi32(multiples[0], multiples[1]), 0xd8));
      }
      out++->unit_and_minimums[0] = unit * float(C::DIVISOR);
    });
  }
}

// Adds to two sums in this very order, which Zen 3 runs 5% faster than the compiler's.
SHARED_INLINE void add_both(Words& first, Words& second, const PanelColumn& quad, Words levels) {
  Words a, b, sum0 = first, sum1 = second;
  asm("vpmaddubsw %6, %4, %2; vpmaddubsw %6, %5, %3; vpaddw %2, %0, %0; vpaddw %3, %1, %1"
      : "+x"(sum0), "+x"(sum1), "=&x"(a), "=x"(b)
      : "x"(quad[0]), "x"(quad[1]), "x"(levels));
  first = sum0, second = sum1;
}

SHARED_INLINE Words multiply_bytes(Words numbers, Words levels) {
  return Words(_mm256_maddubs_epi16(__m256i(numbers), __m256i(levels)));
}
SHARED_INLINE Ints multiply_shorts(Words a, Words b) {
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

// Calls `visit(i)` for each `i` below COUNT. Unlike in a loop, `i` is a constant early enough for
// the arrays that it indexes to stay in registers.
template <int COUNT, class Visit>
SHARED_INLINE void each(const Visit& visit) {
  if constexpr (COUNT > 1) each<COUNT - 1>(visit);
  visit(COUNT - 1);
}

// One group of a panel: where its columns are, and each token's activations.
template <int MINIMUMS_EACH, int TOKENS>
struct PairedTile {
  static constexpr int QUADS = ROUNDING_GROUP / 4;
  const PanelColumn *quads, *multiples;
  const PairedGroup* x[TOKENS];
  Floats (*sums)[PANEL_VECTORS];  // for each token, in units

  SHARED_INLINE Words levels(int t, int quad) const { return splat_word(x[t]->levels + 4 * quad); }

  // Starts a chunk's sums with what its minimums add, which is quicker than group by group.
  SHARED_INLINE void start(const PanelColumn* minimums) const {
    Floats own[TOKENS][PANEL_VECTORS];
    each<TOKENS>([&](int t) { own[t][0] = own[t][1] = Floats{}; });
#pragma GCC unroll 2
    for (int g = 0; g < CHUNK_COLUMNS / ROUNDING_GROUP && MINIMUMS_EACH; ++g) {
      for (int i = 0; i < MINIMUMS_EACH; ++i, ++minimums) {
        each<TOKENS>([&](int t) {
          const float sum = x[t][g].half_sums[i];
          each<PANEL_VECTORS>([&](int h) { own[t][h] += Floats(minimums[0][h]) * sum; });
        });
      }
    }
    each<TOKENS>([&](int t) { sums[t][0] = own[t][0], sums[t][1] = own[t][1]; });
  }

  SHARED_INLINE void add(int t, Ints first, Ints second) const {
    const float step = x[t]->step;
    sums[t][0] += to_floats(first) * step;
    sums[t][1] += to_floats(second) * step;
  }

  // Sums each half in 16 bits.
  SHARED_INLINE void add_narrow() const {
    Words halves[TOKENS][PANEL_VECTORS];
    each<TOKENS>([&](int t) {
      each<PANEL_VECTORS>([&](int h) {
        halves[t][h] =
            MINIMUMS_EACH ? multiply_bytes(quads[0][h], levels(t, 0)) : splat_word(x[t]->starts);
      });
    });
    each<QUADS>([&](int quad) {
      if (MINIMUMS_EACH && quad == 0) return;
      each<TOKENS>(
          [&](int t) { add_both(halves[t][0], halves[t][1], quads[quad], levels(t, quad)); });
    });
    const Words first = multiples[0][0], second = multiples[0][1];
    each<TOKENS>([&](int t) {
      add(t, multiply_shorts(halves[t][0], first), multiply_shorts(halves[t][1], second));
    });
  }

  // Widens each product, which is a third slower.
  SHARED_INLINE void add_wide() const {
    Ints products[TOKENS][PANEL_VECTORS];
    auto each_product = [&](const auto& visit) {
      each<TOKENS>(
          [&](int t) { each<PANEL_VECTORS>([&](int h) { visit(products[t][h], t, h); }); });
    };
    each_product([&](Ints& product, int t, int h) {
      const Ints offsets = multiply_shorts(splat_word(x[t]->level_sums), multiples[0][h]);
      product = MINIMUMS_EACH ? Ints{} : offsets * -PAIRED_OFFSET;
    });
    each<QUADS>([&](int quad) {
      each_product([&](Ints& product, int t, int h) {
        Ints sum = product + multiply_shorts(multiply_bytes(quads[quad][h], levels(t, quad)),
                                             multiples[0][h]);
        asm("" : "+x"(sum));  // as in `Products::settle`
        product = sum;
      });
    });
    each<TOKENS>([&](int t) { add(t, products[t][0], products[t][1]); });
  }
};

// When a half's products are summed in 16 bits.
enum class Narrow { always, unless_large, never };

// `panel` is rows of PairedChunks on their side.
template <int MINIMUMS_EACH, Narrow NARROW, int TOKENS>
[[gnu::flatten, gnu::noinline]] void multiply_paired_panel(const PanelColumn* panel, int chunks,
                                                           const void* const* operands, Rows out,
                                                           int rows) {
  constexpr int MULTIPLES = CHUNK_COLUMNS / 4, UNIT = MULTIPLES + LANES;
  Floats sums[TOKENS][PANEL_VECTORS], in_units[TOKENS][PANEL_VECTORS];
  each<TOKENS>([&](int t) { sums[t][0] = sums[t][1] = Floats{}; });
  PairedTile<MINIMUMS_EACH, TOKENS> tile;
  each<TOKENS>([&](int t) { tile.x[t] = static_cast<const PairedGroup*>(operands[t]); });
  auto* in_memory = in_units;
  asm("" : "+r"(in_memory));  // the registers are needed for products
  tile.sums = in_memory;
  for (; chunks--; panel += sizeof(PairedChunk<MINIMUMS_EACH>) / 4) {
    tile.quads = panel, tile.multiples = panel + MULTIPLES;
    tile.start(panel + UNIT + LANES);
#pragma GCC unroll 1
    while (tile.multiples < panel + UNIT) {
      bool large = NARROW == Narrow::never;
      if constexpr (NARROW == Narrow::unless_large)
        each<TOKENS>([&](int t) { large |= tile.x[t]->large; });
      if (__builtin_expect(large, 0)) {
        asm volatile("" ::: "memory");  // or GCC starts both ways before it knows which to take
        tile.add_wide();
      } else {
        tile.add_narrow();
      }
      tile.quads += tile.QUADS, ++tile.multiples;
      each<TOKENS>([&](int t) { ++tile.x[t]; });
    }
    each<TOKENS>([&](int t) {
      each<PANEL_VECTORS>([&](int h) { sums[t][h] += tile.sums[t][h] * Floats(panel[UNIT][h]); });
    });
  }
  each<TOKENS>([&](int t) { store_panel_row(out[t], sums[t], rows); });
}

template <int MINIMUMS_EACH, Narrow NARROW>
[[gnu::noinline]] void multiply_paired(const BlockRows& rows, UnpackPaired<MINIMUMS_EACH> unpack,
                                       const void* const* operands, Rows out) {
  for_panels(rows, unpack, out,
             [&](const PanelColumn* panel, auto tokens, int token, Rows to, int count) {
               multiply_paired_panel<MINIMUMS_EACH, NARROW, tokens.value>(
                   panel, rows.chunks, operands + token, to, count);
             });
}

template <class C>
void multiply_paired_many(const BlockRows& rows, const void* const* operands, Rows out) {
  constexpr int SIZE = larger(C::OFFSET, C::LARGEST - C::OFFSET);  // of the largest level
  constexpr Narrow NARROW = SIZE * 16 * 127 <= INT16_MAX ? Narrow::always
                            : SIZE <= PAIRED_LEVEL       ? Narrow::unless_large
                                                         : Narrow::never;
  multiply_paired<MINIMUMS_OF<C>, NARROW>(rows, unpack_paired<C>, operands, out);
}
#endif

}  // namespace
}  // namespace localmla
