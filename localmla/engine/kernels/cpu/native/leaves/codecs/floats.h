// Unquantized weights. Scales and cached rows are read through these codecs too.
#pragma once

#include "base.h"

namespace localmla {
namespace {

template <>
struct Codec<Element::bfloat16> : FloatCodec<Element::bfloat16, Kind::plain> {
  SHARED_INLINE static Floats widen(const uint8_t* from, int count) {
    return Floats(__builtin_convertvector(load<LaneHalves>(from, 2 * count), Words) << 16);
  }
};

template <>
struct Codec<Element::float16> : FloatCodec<Element::float16, Kind::plain> {
  SHARED_INLINE static Floats widen(const uint8_t* from, int count) {
    return from_halves(load<LaneHalves>(from, 2 * count));
  }
};

template <>
struct Codec<Element::float32> : FloatCodec<Element::float32, Kind::plain> {
  SHARED_INLINE static Floats widen(const uint8_t* from, int count) {
    return load<Floats>(from, 4 * count);
  }
};

}  // namespace
}  // namespace localmla
