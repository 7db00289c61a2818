// Picks the product that suits the weights and the number of tokens.
#pragma once

#include "float_products.h"
#include "packed_products.h"

namespace localmla {
namespace {

constexpr int FEWEST_FOR_PANELS = 4;

void multiply_one(const Matrix& matrix, const void* operand, float* out) {
  const auto* groups = static_cast<const RoundedGroup*>(operand);
  const auto* floats = static_cast<const float*>(operand);
  switch (matrix.element) {
    case Element::int4: return multiply_packed_one<4>(matrix, groups, out);
    case Element::int8: return multiply_packed_one<8>(matrix, groups, out);
    case Element::fp8: return multiply_scaled_one<Element::fp8>(matrix, floats, out);
    case Element::nf4: return multiply_scaled_one<Element::nf4>(matrix, floats, out);
    case Element::bfloat16: return multiply_plain_one<Element::bfloat16>(matrix, floats, out);
    case Element::float16: return multiply_plain_one<Element::float16>(matrix, floats, out);
    case Element::float32: return multiply_plain_one<Element::float32>(matrix, floats, out);
  }
}

void multiply(const Matrix& matrix, const void* const* operands, Rows out) {
  if (out.count < FEWEST_FOR_PANELS) {
    for (int i = 0; i < out.count; ++i) multiply_one(matrix, operands[i], out[i]);
  } else if (matrix.element == Element::int4) {
    multiply_packed_many<4>(matrix, operands, out);
  } else if (matrix.element == Element::int8) {
    multiply_packed_many<8>(matrix, operands, out);
  } else {
    multiply_plain_many(matrix, operands, out);
  }
  if (matrix.zeros) shift_by_zeros(matrix, operands, out);
}

}  // namespace
}  // namespace localmla
