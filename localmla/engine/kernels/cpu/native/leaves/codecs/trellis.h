// int3 and int2, as `formats/trellis.py` lays them out. A lane unpacks one run of 32 weights.
#pragma once

#include "../bytes.h"
#include "base.h"

namespace localmla {
namespace {

constexpr int RUN_QUADS = ROUNDING_GROUP / 4;
constexpr int8_t INT3_LEVELS[] = {-28, -21, -16, -12, -9, -6, -4, -1, 1, 4, 6, 9, 12, 16, 21, 28};
constexpr int8_t INT2_LEVELS[] = {-7, -4, -2, -1, 1, 2, 4, 7};

// Whether `pick_by_nibble<true>` may be used. Of the processors with AVX-512 VNNI, only Cascade
// Lake and Cooper Lake lack VBMI. One instruction of it does not repay another build of the leaves.
#if defined(__AVX512VNNI__)
constexpr bool MAY_HAVE_VBMI = true;
inline bool has_vbmi() { return __builtin_cpu_supports("avx512vbmi"); }
#else
constexpr bool MAY_HAVE_VBMI = false;
inline bool has_vbmi() { return false; }
#endif

// Each byte picks by its low nibble from a table that repeats every 16 bytes.
template <bool VBMI>
SHARED_INLINE Words pick_by_nibble(Bytes table, Words places) {
#if defined(__AVX512VNNI__)
  if constexpr (VBMI) {
    Words picked;
    asm("vpermb %1, %2, %0" : "=v"(picked) : "v"(table), "v"(places));
    return picked;
  }
#endif
  return Words(pick(table, Bytes(places & 0x0f0f0f0f)));
}

template <Element NAME, const int8_t* LEVELS, int NUMBER_OF_ZERO>
struct TrellisCodec {
  static constexpr Element ELEMENT = NAME;
  static constexpr Kind KIND = Kind::trellis;
  static constexpr int WORDS = bits_of(ELEMENT), COUNT = 2 << WORDS;  // of a run; of levels
  static constexpr int OFFSET = NUMBER_OF_ZERO, LARGEST = OFFSET + LEVELS[COUNT - 1];
  static_assert(operand_of(ELEMENT) == Operand::split_groups);

  // Calls `visit(quad, numbers)` for runs whose words are `word(0)` and on. A number is a level
  // plus OFFSET, and meets the same byte of the `quad`-th word of a RoundedGroup.
  template <bool VBMI = false, class Word, class Visit>
  SHARED_INLINE static void unpack(const Word& word, const Visit& visit) {
    const Words path = word(0), first = word(1), second = word(WORDS - 1);
    unpack_eight<0, VBMI>(path, first, visit), unpack_eight<1, VBMI>(path, second, visit);
    unpack_eight<2, VBMI>(path, first, visit), unpack_eight<3, VBMI>(path, second, visit);
  }

 private:
  // The columns from `8 * K` on.
  template <int K, bool VBMI, class Visit>
  SHARED_INLINE static void unpack_eight(Words path, Words quarters, const Visit& visit) {
    constexpr Bytes TABLE = table<K>(std::make_integer_sequence<int, VECTOR_BYTES>{});
    Words even, odd;  // each byte starts with the nibble of such a column
    if constexpr (WORDS == 3) {
      const Words pairs = path ^ (K % 2 ? path >> 2 & 0x55555555 : path << 2 & 0xaaaaaaaa);
      even = blend(pairs, quarters, K < 2 ? 0xcccccccc : 0x33333333), odd = even >> 4;
    } else {  // a quarter lies beside its three path bits, so the table can find the parity
      const Words both = blend(path, quarters, 0x11111111u << (K ^ 2));
      constexpr int LEFT = K == 0, RIGHT = K == 3;
      even = both << LEFT >> RIGHT, odd = both >> (4 - LEFT + RIGHT);
    }
    visit(K, pick_by_nibble<VBMI>(TABLE, even));
    visit(K + RUN_QUADS / 2, pick_by_nibble<VBMI>(TABLE, odd));
  }

  SHARED_INLINE static Words blend(Words others, Words chosen, uint32_t mask) {
#if defined(__AVX512VNNI__)  // GCC would take two instructions
    return Words(
        _mm512_ternarylogic_epi32(__m512i(others), __m512i(chosen), _mm512_set1_epi32(mask), 0xd8));
#else  // int2 blends the same two words four times, so their difference is shared
    return WORDS == 3 ? (others & ~mask) | (chosen & mask) : others ^ ((others ^ chosen) & mask);
#endif
  }

  // For int3, as `nibble_levels` in Python.
  static constexpr int level_number(int nibble, int k) {
    if (WORDS == 3) {
      const int quarter = k < 2 ? nibble / 4 : nibble % 4, pair = k < 2 ? nibble % 4 : nibble / 4;
      return 4 * quarter + (k % 2 ? pair / 2 + pair % 2 * 2 : pair);
    }
    const int quarter = k < 2 ? nibble / 8 : nibble % 2, path = k < 2 ? nibble % 8 : nibble / 2;
    return 4 * quarter + 2 * ((path ^ path >> 2) & 1) + (path >> 1 & 1);
  }

  template <int K, int... I>
  static constexpr Bytes table(std::integer_sequence<int, I...>) {
    return Bytes{uint8_t(LEVELS[level_number(I % 16, K)] + OFFSET)...};
  }
};

template <>
struct Codec<Element::int3> : TrellisCodec<Element::int3, INT3_LEVELS, 32> {};

template <>
struct Codec<Element::int2> : TrellisCodec<Element::int2, INT2_LEVELS, 8> {};

constexpr int RUN_SCALE_BYTES = LANES / 2;  // for a vector of runs

// The scales of LANES runs. They are finite, whatever the bytes.
SHARED_INLINE Floats run_scales(const uint8_t* scales) {
  constexpr Words PLACES = Words(LANE / 4) * 0x02020202 + 0x01000000;
  const Words stored =
      LANES == 4 ? load<uint16_t>(scales) + Words{} : repeat<larger(4, RUN_SCALE_BYTES)>(scales);
  const Words own = Words(pick(Bytes(stored), Bytes(PLACES)));
  // With an fp16's bits where a float has its own, the base is 2^112 times too small. The multiple
  // is 4 plus two bits, and makes up for that and for the unit of 2^-8.
  const Words base = Words(Ints(own) >> 3) & 0x8fe00000;
  const Words multiple = (own << Words(21 - LANE % 4 * 2) & 0x600000) | (127 + 2 + 112 - 8) << 23;
  return Floats(base) * Floats(multiple);
}

}  // namespace
}  // namespace localmla
