// The K types: a span's scale, and any minimum, is a small integer times an fp16 of the block.
#pragma once

#include "base.h"

namespace localmla {
namespace {

template <>
struct BlockCodec<Element::q2_k> : Unpacks<Element::q2_k, 16, 3, MINIMUMS> {
  SHARED_INLINE Bytes unpack(int column) const { return bit_field<2, 32>(codes, column); }

  SHARED_INLINE Scales scales_of(int first) const {
    const EightWords both = eight_of<uint8_t>(scales + first);
    return {half_at(scales + 16) * to_floats(both & 15),
            -half_at(scales + 18) * to_floats(both >> 4)};
  }
};

template <>
struct BlockCodec<Element::q3_k> : Unpacks<Element::q3_k, 16, 7, 4> {
  SHARED_INLINE Bytes unpack(int column) const {
    return bit_field<2, 32>(codes + 32, column) | bit_field<1, 32, 2>(codes, column);
  }

  SHARED_INLINE Scales scales_of(int first) const {
    const EightWords low = eight_of<uint8_t>(scales) >> first / 2 & 15;
    const EightWords high = eight_times(scales + 8) >> (EIGHT % 4 * 8 + (EIGHT + first) / 4 * 2);
    return {half_at(scales + 12) * to_floats((low | (high & 3) << 4) - 32)};
  }
};

// Scales and minimums have six bits. The first four of each lie in a word of their own. The last
// four have their low bits in the nibbles of a third word, and their high bits above the first
// four.
template <Element ELEMENT, int LARGEST>
struct SixBitScales : Unpacks<ELEMENT, 32, LARGEST, MINIMUMS> {
  SHARED_INLINE Scales scales_of(int) const {
    const uint8_t* scales = Chunk::scales;
    constexpr EightWords LATE = EIGHT / 4, BYTE = EIGHT % 4 * 8;
    auto six_bits = [&](int word, int nibble) {
      const EightWords own = eight_times(scales + word), third = eight_times(scales + 12);
      const EightWords low = (LATE ? third : own) >> (BYTE + LATE * nibble) & (63 - 48 * LATE);
      return to_floats(low | (own >> (BYTE + 2) & 48 * LATE));
    };
    return {half_at(scales) * six_bits(4, 0), -half_at(scales + 2) * six_bits(8, 4)};
  }
};

template <>
struct BlockCodec<Element::q4_k> : SixBitScales<Element::q4_k, 15> {
  SHARED_INLINE Bytes unpack(int column) const { return bit_field<4, 32>(codes, column); }
};

template <>
struct BlockCodec<Element::q5_k> : SixBitScales<Element::q5_k, 31> {
  SHARED_INLINE Bytes unpack(int column) const {
    return bit_field<4, 32>(codes + 32, column) | bit_field<1, 32, 4>(codes, column);
  }
};

template <>
struct BlockCodec<Element::q6_k> : Unpacks<Element::q6_k, 16, 63, 32> {
  SHARED_INLINE Bytes unpack(int column) const {
    return bit_field<4, 64>(codes, column) | bit_field<2, 32, 4>(codes + 128, column);
  }

  SHARED_INLINE Scales scales_of(int first) const {
    return {half_at(scales + 16) * to_floats(eight_of<int8_t>(scales + first))};
  }
};

}  // namespace
}  // namespace localmla
