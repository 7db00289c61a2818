// IQ4 and fp4: a nibble picks one of the codebook's 16 levels, which for fp4 are doubled.
#pragma once

#include "base.h"

namespace localmla {
namespace {

template <Element ELEMENT, int SPAN, int LARGEST, int OFFSET>
struct Table : Unpacks<ELEMENT, SPAN, LARGEST, OFFSET> {
  const Bytes levels = Bytes(repeat<16>(this->codebook));

  SHARED_INLINE Bytes unpack(int column) const {
    const Bytes places = bit_field<4, SPAN / 2>(this->codes, column);
    // Where `Products` takes this offset out again, the compiler drops both steps.
    if constexpr (OFFSET == 128) return Bytes(Words(pick(levels, places)) ^ 0x80808080);
    return pick(levels + uint8_t(OFFSET), places);
  }
};

template <>
struct BlockCodec<Element::iq4_nl> : Table<Element::iq4_nl, 32, 255, 128> {
  SHARED_INLINE Scales scales_of(int) const { return {halves_of_blocks(0)}; }
};

template <>
struct BlockCodec<Element::iq4_xs> : Table<Element::iq4_xs, 32, 255, 128> {
  SHARED_INLINE Scales scales_of(int) const {
    const EightWords low = eight_fields<4>(scales + 4), high = eight_fields<2>(scales + 2);
    return {half_at(scales) * to_floats((low | high << 4) - 32)};
  }
};

// A scale is a bare exponent. Halved, the two lowest are subnormal.
template <>
struct BlockCodec<Element::mxfp4> : Table<Element::mxfp4, 32, 24, 12> {
  SHARED_INLINE Scales scales_of(int) const {
    const EightWords exponents = eight_of<uint8_t>(scales);
    return {EightFloats(EightInts(exponents) < 2 ? (exponents + 1) << 21 : (exponents - 1) << 23)};
  }
};

// A scale is an e4m3 float, here halved. As in ggml, it has no sign, and 127 stands for zero.
template <>
struct BlockCodec<Element::nvfp4> : Table<Element::nvfp4, 16, 24, 12> {
  SHARED_INLINE Scales scales_of(int first) const {
    const EightWords bytes = eight_of<uint8_t>(scales + first);
    const EightWords sizes = bytes & EightWords(bytes != 127) & 127;
    const EightFloats normal = EightFloats((sizes << 20) + (119 << 23));
    return {EightInts(sizes) < 8 ? to_floats(sizes) * 0x1p-10f : normal};
  }
};

}  // namespace
}  // namespace localmla
