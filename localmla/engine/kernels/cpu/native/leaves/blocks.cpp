// Compiled once for each instruction set, with BLOCK_LEAVES defined as a namespace of its own.
#include "blocks.h"

#include "block_products.h"
#include "codecs/ggml/grids.h"
#include "codecs/ggml/k_quants.h"
#include "codecs/ggml/tables.h"
#include "codecs/ggml/uniform.h"

namespace localmla::BLOCK_LEAVES {
namespace {

struct BlockType {
  void (*multiply)(const BlockRows& rows, const void* const* operands, Rows out);
  UnpackRows unpack;
  int span, offset;
};

template <class C>
constexpr BlockType TYPE_OF = {multiply_rows<C>, unpack_rows<C>, C::SPAN, C::OFFSET};

BlockType type_of(Element element) {
#define BLOCK_CASE(name, ...) \
  case Element::name: return TYPE_OF<BlockCodec<Element::name>>;
  switch (element) {
    FOR_EACH_BLOCK_TYPE(BLOCK_CASE)
    default: __builtin_trap();
  }
#undef BLOCK_CASE
}

float row_factor(const Matrix& matrix, int row) {
  if (!traits_of(matrix.element).row_factor) return 1;
  return load<float>(matrix.scales_of(row + 1) - sizeof(float));
}

}  // namespace

void multiply_blocks(const Matrix& matrix, const void* const* operands, Rows out) {
  Scratch scratch;
  const BlockRows rows(matrix, scratch);
  rows.fetch_first();
  type_of(matrix.element).multiply(rows, operands, out);
  if (!traits_of(matrix.element).row_factor) return;
  float* factors = scratch.take<float>(matrix.rows);
  for (int row = 0; row < matrix.rows; ++row) factors[row] = row_factor(matrix, row);
  for (int t = 0; t < out.count; ++t) {
    for (int row = 0; row < matrix.rows; ++row) out[t][row] *= factors[row];
  }
}

// Only the sum with a minimum and the product with a row's factor round, as in ggml's own decoding.
void expand_blocks(const Matrix& matrix, int row, float* out) {
  const BlockType type = type_of(matrix.element);
  const int columns = matrix.columns, shift = __builtin_ctz(type.span);
  Scratch scratch;
  uint8_t* numbers = scratch.take<uint8_t>(unpacked_bytes(columns, type.span));
  type.unpack(BlockRows(matrix.slice(row, 1), scratch), 0, 1, numbers);
  const auto* scales = reinterpret_cast<const Scales*>(numbers + unpacked_scales_at(columns));
  const float factor = row_factor(matrix, row);
  for (int first = 0; first < columns; first += 16) {
    const unsigned span = first >> shift;
    const float scale = scales[span / 8].scales[span % 8];
    const float minimum = type.offset == MINIMUMS ? scales[span / 8].minimums[span % 8] : 0;
    for (int i = first; i < first + 16; i += LANES) {
      const Floats levels = to_floats(Ints(widen_bytes(numbers + i)) - type.offset);
      store(out + i, (levels * scale + minimum) * factor);
    }
  }
}

}  // namespace localmla::BLOCK_LEAVES
