// Picks the product that suits the weights and the number of tokens.
#pragma once

#include "float_products.h"
#include "packed_products.h"

namespace localmla {
namespace {

void multiply_floats_one(const Matrix& matrix, const float* x, float* out) {
  switch (matrix.element) {
    case Element::fp8: return multiply_scaled_one<Element::fp8>(matrix, x, out);
    case Element::nf4: return multiply_scaled_one<Element::nf4>(matrix, x, out);
    case Element::bfloat16: return multiply_plain_one<Element::bfloat16>(matrix, x, out);
    case Element::float16: return multiply_plain_one<Element::float16>(matrix, x, out);
    default: return multiply_plain_one<Element::float32>(matrix, x, out);
  }
}

void multiply(const Matrix& matrix, const void* const* operands, Rows out) {
  if (matrix.element == Element::int4) {
    multiply_packed<4>(matrix, operands, out);
  } else if (matrix.element == Element::int8) {
    multiply_packed<8>(matrix, operands, out);
  } else if (out.count > MOST_STREAMED) {
    multiply_plain_many(matrix, operands, out);
  } else {
    for (int i = 0; i < out.count; ++i) {
      multiply_floats_one(matrix, static_cast<const float*>(operands[i]), out[i]);
    }
  }
  if (matrix.zeros) shift_by_zeros(matrix, operands, out);
}

}  // namespace
}  // namespace localmla
