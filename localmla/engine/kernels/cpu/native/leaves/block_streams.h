// A few tokens times the rows of any BlockCodec `C`, at the speed of memory.
#pragma once

#include "../leaves.h"
#include "block_rows.h"

namespace localmla {
namespace {

// The activations that meet a chunk, with a step and a sum for each span of the weights.
struct ChunkOperand {
  Words levels[CHUNK_VECTORS];
  EightFloats steps[2], sums[2];
};

// For each chunk, the operands of all tokens. Where weights have an offset, a sum is what that
// takes from its span's product. Zeros fill up the last chunk.
[[gnu::noinline]] const ChunkOperand* chunk_operands(const void* const* operands, int tokens,
                                                     int columns, int span, int offset,
                                                     Scratch& scratch) {
  constexpr unsigned GROUPS = CHUNK_COLUMNS / ROUNDING_GROUP;
  const float factor = offset == MINIMUMS ? 1 : -offset;
  auto* chunks = scratch.zeros<ChunkOperand>(tokens * ceil_div(columns, CHUNK_COLUMNS));
  for (int t = 0; t < tokens; ++t) {
    for (int g = 0; g < columns / ROUNDING_GROUP; ++g) {
      const SummedGroup& group = static_cast<const SummedGroup*>(operands[t])[g];
      ChunkOperand& to = chunks[g / GROUPS * tokens + t];
      const int place = g % GROUPS;
      __builtin_memcpy(reinterpret_cast<int8_t*>(to.levels) + place * ROUNDING_GROUP, group.levels,
                       ROUNDING_GROUP);
      float *steps = reinterpret_cast<float*>(to.steps), *sums = reinterpret_cast<float*>(to.sums);
      if (span == ROUNDING_GROUP) {
        steps[place] = group.step, sums[place] = factor * group.sum;
      } else {
        steps[2 * place] = steps[2 * place + 1] = group.step;
        for (int half : {0, 1}) sums[2 * place + half] = factor * group.half_sums[half];
      }
    }
  }
  return chunks;
}

// `add_neighbours` is applied to `product(i)` for COUNT vectors from `first` on, until one is left.
template <int LARGEST, int COUNT, class Product>
SHARED_INLINE auto merged_products(const Product& product, int first) {
  if constexpr (COUNT == 1) {
    return product(first);
  } else {
    auto a = merged_products<LARGEST, COUNT / 2>(product, first);
    const auto b = merged_products<LARGEST, COUNT / 2>(product, first + COUNT / 2);
    a.template merge<(COUNT <= most_products(LARGEST))>(b);
    return a;
  }
}

// The products of a chunk, summed for each span. Spans from column `end` on may be left out.
template <class C, class Numbers>
SHARED_INLINE void span_products(const C& codec, const Numbers& numbers, const Words* levels,
                                 int end, EightInts* out) {
  constexpr int LARGEST = C::SIGNED ? C::OFFSET * C::DIVISOR - 1 : C::LARGEST;
  auto product = [&](int i) {
    Bytes own = Bytes(levels[i]);
    if constexpr (C::SIGNED) own = negate_where_set(codec.minus_signs(i * VECTOR_BYTES), own);
    ProductsUpTo<LARGEST> products{};
    products.add(Words(numbers(i)), Words(own));
    return products;
  };
  Ints fours[CHUNK_VECTORS / 4];
  unrolled<CHUNK_VECTORS / 4>([&](int i) {
    const bool past_the_end = C::BLOCK < CHUNK_COLUMNS && i > 0 && 4 * i * VECTOR_BYTES >= end;
    fours[i] = past_the_end ? Ints{} : merged_products<LARGEST, 4>(product, 4 * i).total();
  });
  sort_into_spans<C::SPAN>(fours, out);
}

// The tokens of SEVERAL share the unpacking, and each goes through the very sums that it would
// alone.
template <class C, bool SEVERAL>
[[gnu::flatten, gnu::noinline]] void stream_blocks(const BlockRows rows,
                                                   const ChunkOperand* operands, const Rows out) {
  constexpr int EIGHTS = CHUNK_COLUMNS / C::SPAN / 8, MOST = SEVERAL ? MOST_STREAMED : 1;
  const int tokens = SEVERAL ? out.count : 1;
  Floats totals[MOST][LANES] = {};
  RowReader<C> reader(rows, 0);
  for (int row = 0; row < rows.count; ++row) {
    EightFloats sums[MOST] = {};
    const ChunkOperand* x = operands;
    reader.read_row([&](int number, const C& codec) {
      Bytes shared[CHUNK_VECTORS];
      if (SEVERAL)
        unrolled<CHUNK_VECTORS>([&](int i) { shared[i] = codec.unpack(i * VECTOR_BYTES); });
      auto numbers = [&](int i) { return SEVERAL ? shared[i] : codec.unpack(i * VECTOR_BYTES); };
      Scales eights[EIGHTS];
      unrolled<EIGHTS>([&](int i) { eights[i] = codec.scales_of(8 * i); });
#pragma GCC unroll 1
      for (int t = 0; t < tokens; ++t, ++x) {
        EightInts products[EIGHTS];
        span_products(codec, numbers, x->levels, rows.columns - number * CHUNK_COLUMNS, products);
        unrolled<EIGHTS>([&](int i) {
          EightFloats product = __builtin_convertvector(products[i], EightFloats) * x->steps[i];
          if constexpr (C::OFFSET == MINIMUMS) {
            sums[t] += eights[i].minimums * x->sums[i];
          } else if constexpr (needs_sums(C::LARGEST) && !C::SIGNED) {
            product += x->sums[i];
          }
          sums[t] += eights[i].scales * product;
        });
      }
    });
    const int place = unsigned(row) % LANES;
#pragma GCC unroll 1
    for (int t = 0; t < tokens; ++t) {
      totals[t][place] = to_lanes(sums[t]);
      if (place == LANES - 1 || row == rows.count - 1)
        store_sums(out[t] + row - place, totals[t], place + 1);
    }
  }
}

template <class C>
void multiply_blocks_few(const BlockRows& rows, const void* const* operands, Rows out) {
  Scratch scratch;
  const auto* x = chunk_operands(operands, out.count, rows.columns, C::SPAN, C::OFFSET, scratch);
  out.count == 1 ? stream_blocks<C, false>(rows, x, out) : stream_blocks<C, true>(rows, x, out);
}

}  // namespace
}  // namespace localmla
