// Picks the product that suits the weights and the number of tokens.
#pragma once

#include "float_products.h"
#include "integer_products.h"
#include "trellis_products.h"

namespace localmla {
namespace {

void multiply(const Matrix& matrix, const void* const* operands, Rows out) {
  if (has_blocks(matrix.element)) return BLOCK_LEAVES::multiply_blocks(matrix, operands, out);
  with_codec(matrix.element, [&](auto codec) {
    using C = decltype(codec);
    if constexpr (C::KIND == Kind::integer) {
      multiply_integers<C>(matrix, operands, out);
    } else if constexpr (C::KIND == Kind::trellis) {
      multiply_runs<C>(matrix, operands, out);
    } else if (out.count > MOST_STREAMED) {
      multiply_expanded(matrix, operands, out);
    } else {
      for (int i = 0; i < out.count; ++i) {
        const auto* x = static_cast<const float*>(operands[i]);
        if constexpr (C::KIND == Kind::plain) {
          multiply_plain_one<C>(matrix, x, out[i]);
        } else {
          multiply_scaled_one<C>(matrix, x, out[i]);
        }
      }
    }
  });
}

}  // namespace
}  // namespace localmla
