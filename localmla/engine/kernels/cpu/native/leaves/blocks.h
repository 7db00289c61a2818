// The leaves for ggml's block types. They are a unit of their own, which compiles beside the rest.
#pragma once

#include "../types.h"

namespace localmla::BLOCK_LEAVES {

void multiply_blocks(const Matrix& matrix, const void* const* operands, Rows out);
void expand_blocks(const Matrix& matrix, int row, float* out);

}  // namespace localmla::BLOCK_LEAVES
