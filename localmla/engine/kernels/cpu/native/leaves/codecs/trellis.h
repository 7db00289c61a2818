// int3 and int2, as `formats/trellis.py` lays them out. A lane unpacks one run of 32 weights.
#pragma once

#include "../bytes.h"
#include "base.h"

namespace localmla {
namespace {

constexpr int RUN_QUADS = ROUNDING_GROUP / 4;
constexpr int8_t INT3_LEVELS[] = {-28, -21, -16, -12, -9, -6, -4, -1, 1, 4, 6, 9, 12, 16, 21, 28};
constexpr int8_t INT2_LEVELS[] = {-7, -4, -2, -1, 1, 2, 4, 7};

template <Element NAME, const int8_t* LEVELS, int NUMBER_OF_ZERO>
struct TrellisCodec {
  static constexpr Element ELEMENT = NAME;
  static constexpr Kind KIND = Kind::trellis;
  static constexpr int WORDS = bits_of(ELEMENT), COUNT = 2 << WORDS;  // of a run; of levels
  static constexpr int OFFSET = NUMBER_OF_ZERO, LARGEST = OFFSET + LEVELS[COUNT - 1];
  static_assert(operand_of(ELEMENT) == Operand::split_groups);

  // Calls `visit(quad, numbers)` for runs whose words are `word(0)` and on. A number is a level
  // plus OFFSET, and meets the same byte of the `quad`-th word of a RoundedGroup.
  template <class Word, class Visit>
  SHARED_INLINE static void unpack(const Word& word, const Visit& visit) {
    const Words path = word(0), first = word(1), second = WORDS == 3 ? word(2) : first >> 1;
    const Words even = path ^ (path << 2 & 0xaaaaaaaa), odd = path ^ (path >> 2 & 0x55555555);
    unpack_nibbles<0>(even, first, visit), unpack_nibbles<1>(odd, second, visit);
    unpack_nibbles<2>(first, even, visit), unpack_nibbles<3>(second, odd, visit);
  }

 private:
  // As `nibble_levels` in Python.
  static constexpr uint8_t number_of(int nibble, int k) {
    const int quarter = k < 2 ? nibble / 4 : nibble % 4, pair = k < 2 ? nibble % 4 : nibble / 4;
    return LEVELS[(4 * quarter + (k % 2 ? pair / 2 + pair % 2 * 2 : pair)) % COUNT] + OFFSET;
  }

  template <int K, int... I>
  static constexpr Bytes table(std::integer_sequence<int, I...>) {
    return Bytes{number_of(I % 16, K)...};
  }

  template <int K, class Visit>
  SHARED_INLINE static void unpack_nibbles(Words low, Words high, const Visit& visit) {
    constexpr Bytes TABLE = table<K>(std::make_integer_sequence<int, VECTOR_BYTES>{});
    const Words nibbles = (low & 0x33333333) | (high & 0xcccccccc);
    visit(K, Words(pick(TABLE, Bytes(nibbles & 0x0f0f0f0f))));
    visit(K + RUN_QUADS / 2, Words(pick(TABLE, Bytes(nibbles >> 4 & 0x0f0f0f0f))));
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
