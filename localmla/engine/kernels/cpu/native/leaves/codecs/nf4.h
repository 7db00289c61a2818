// nf4: a code picks one of 16 levels. The high nibble of a byte is the earlier column.
#pragma once

#include "base.h"

namespace localmla {
namespace {

template <>
struct Codec<Element::nf4> : FloatCodec<Element::nf4, Kind::scaled> {
  static constexpr float LEVELS[16] = {-1.0f,         -0.696192801f, -0.525073051f,  -0.394917488f,
                                       -0.284441382f, -0.18477343f,  -0.0910500363f, 0.0f,
                                       0.0795802996f, 0.160930201f,  0.246112302f,   0.337915242f,
                                       0.440709829f,  0.562617004f,  0.722956836f,   1.0f};

  // A row is whole blocks of 32, so no vector is ever cut short.
  SHARED_INLINE static Floats widen(const uint8_t* from, int) {
    Words words = load<uint32_t>(from, smaller(LANES / 2, 4)) + Words{};
    if constexpr (LANES > 8) words = LANE < 8 ? words : splat_word(from + 4);
    return look_up(LEVELS, words >> Words((LANE & 7) ^ 1) * 4);
  }
};

}  // namespace
}  // namespace localmla
