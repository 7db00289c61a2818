// fp8: a code is an e4m3 float.
#pragma once

#include "base.h"

namespace localmla {
namespace {

template <>
struct Codec<Element::fp8> : FloatCodec<Element::fp8, Kind::scaled> {
  // Moved into an fp16, the bits of e4m3 give a number this much too small, subnormals included.
  static constexpr float GAIN = 256;

  SHARED_INLINE static Floats widen(const uint8_t* from, int count) {
    return from_halves(extend_signs(load<LaneBytes>(from, count)) << 7 & 0xbf80);
  }
};

}  // namespace
}  // namespace localmla
