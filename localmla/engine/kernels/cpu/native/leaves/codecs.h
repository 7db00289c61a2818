// The switch from an element at run time to its codec. `blocks.cpp` has that of ggml's types.
#pragma once

#include "codecs/floats.h"
#include "codecs/fp8.h"
#include "codecs/integer.h"
#include "codecs/nf4.h"
#include "codecs/trellis.h"

namespace localmla {
namespace {

// Calls `visit(Codec<element>{})`.
template <class Visit>
SHARED_INLINE void with_codec(Element element, const Visit& visit) {
#define ELEMENT_CASE(name, bits, operand) \
  case Element::name: return visit(Codec<Element::name>{});
  switch (element) {
    FOR_EACH_ELEMENT(ELEMENT_CASE)
    default: __builtin_trap();
  }
#undef ELEMENT_CASE
}

}  // namespace
}  // namespace localmla
