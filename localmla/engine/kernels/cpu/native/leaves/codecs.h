// All codecs, and the one switch from an element at run time to its codec.
#pragma once

#include "codecs/floats.h"
#include "codecs/fp8.h"
#include "codecs/integer.h"
#include "codecs/nf4.h"

namespace localmla {
namespace {

// Calls `visit(Codec<element>{})`.
template <class Visit>
SHARED_INLINE void with_codec(Element element, const Visit& visit) {
#define ELEMENT_CASE(name, bits, operand) \
  case Element::name: return visit(Codec<Element::name>{});
  switch (element) { FOR_EACH_ELEMENT(ELEMENT_CASE) }
#undef ELEMENT_CASE
  __builtin_trap();  // Python can pass no other value
}

}  // namespace
}  // namespace localmla
