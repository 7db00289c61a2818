// What a codec supplies. Each element specializes `Codec`, mostly on a base from here.
#pragma once

#include "../simd.h"

namespace localmla {
namespace {

template <Element ELEMENT>
struct Codec;

enum class Kind { integer, trellis, scaled, plain };

// Codes that unpack to small integers, which the one integer product multiplies. A codec adds
//
//   template <class Bytes> static Bytes unpack(Bytes codes, int plane);
//
// which works on a word or a vector of words. Each byte of the result is the level, plus OFFSET, of
// the `plane`-th code in the same byte of `codes`. The results must fit UNPACKED bits.
template <Element NAME, int UNPACKED>
struct IntegerCodec {
  static_assert(UNPACKED == 4 || UNPACKED == 8, "`Products` has instructions for these widths");
  static constexpr Element ELEMENT = NAME;
  static constexpr Kind KIND = Kind::integer;
  static constexpr int BITS = bits_of(ELEMENT), PLANES = 8 / BITS;
  static constexpr int UNPACKED_BITS = UNPACKED, OFFSET = 1 << (UNPACKED - 1);
  static constexpr int LARGEST = 2 * OFFSET - 1;
  static_assert(operand_of(ELEMENT) == (PLANES == 2 ? Operand::split_groups : Operand::groups));
};

// Codes that widen to floats: `scaled` if groups of them have a scale, else `plain`. A codec adds
//
//   static Floats widen(const uint8_t* from, int count);
//
// which gives up to LANES of the `count` levels at `from`, each divided by GAIN.
template <Element NAME, Kind FLOAT_KIND>
struct FloatCodec {
  static constexpr Element ELEMENT = NAME;
  static constexpr Kind KIND = FLOAT_KIND;
  static constexpr int BITS = bits_of(ELEMENT);
  static constexpr float GAIN = 1;
  static_assert(operand_of(ELEMENT) == Operand::floats);
};

}  // namespace
}  // namespace localmla
