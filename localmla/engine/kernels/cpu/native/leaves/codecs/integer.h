// int4 and int8: a code is its level plus 2^(bits - 1).
#pragma once

#include "base.h"

namespace localmla {
namespace {

// The low nibble of a byte is the earlier column.
template <>
struct Codec<Element::int4> : IntegerCodec<Element::int4, 4> {
  template <class Bytes>
  SHARED_INLINE static Bytes unpack(Bytes codes, int plane) {
    return codes >> 4 * plane & 0x0f0f0f0f;
  }
};

template <>
struct Codec<Element::int8> : IntegerCodec<Element::int8, 8> {
  template <class Bytes>
  SHARED_INLINE static Bytes unpack(Bytes codes, int) {
    return codes;
  }
};

}  // namespace
}  // namespace localmla
