// Stored numbers to floats.
#pragma once

#include "../scratch.h"
#include "blocks.h"
#include "codecs.h"

namespace localmla {
namespace {

SHARED_INLINE float from_bfloat16(uint16_t bits) {
  const uint32_t word = uint32_t(bits) << 16;
  return load<float>(&word);
}

// `out = scale * levels`, for `count` codes of a FloatCodec.
template <Element ELEMENT>
void widen_row(const uint8_t* from, int count, float* out, float scale = 1) {
  using C = Codec<ELEMENT>;
  scale *= C::GAIN;
  int i = 0;
  for (; i + LANES <= count; i += LANES, from += LANES * C::BITS / 8) {
    store(out + i, C::widen(from, LANES) * scale);
  }
  if (i < count) store(out + i, C::widen(from, count - i) * scale, count - i);
}

// The scales of `count` rows from `row` on, as floats: where they lie, or else copied to `room`.
// With more than one row, the matrix must have no bands.
SHARED_INLINE const float* widen_scales(const Matrix& matrix, int row, int count, float* room) {
  const uint8_t* scales = matrix.scales_of(row);
  if (matrix.scale_element == Element::float32) return reinterpret_cast<const float*>(scales);
  const int total = count * matrix.row_groups();
  for (int i = 0; i < total; i += 32) fetch(scales + 2 * i + PREFETCH_BYTES);
  switch (matrix.scale_element) {
    case Element::bfloat16: widen_row<Element::bfloat16>(scales, total, room); break;
    case Element::float16: widen_row<Element::float16>(scales, total, room); break;
    default: __builtin_trap();
  }
  return room;
}

template <class C>
void expand_quantized(const Matrix& matrix, int row, float* __restrict out) {
  const uint8_t* __restrict codes = matrix.codes + row * matrix.row_bytes();
  Scratch scratch;
  const float* scales = widen_scales(matrix, row, 1, scratch.take<float>(matrix.row_groups()));
  const uint8_t* zeros = matrix.zeros ? matrix.zeros + matrix.groups_before(row) : nullptr;
  const int shift = __builtin_ctz(matrix.group);
  for (int first = 0; first < matrix.columns; first += 32, out += 32, codes += 4 * C::BITS) {
    const float scale = scales[first >> shift];
    if constexpr (C::KIND == Kind::integer) {
      const int zero = zeros ? zeros[first >> shift] : C::OFFSET;
      for (int i = 0; i < 32 / C::PLANES; ++i) {
        for (int plane = 0; plane < C::PLANES; ++plane) {
          const uint8_t code = C::unpack(uint32_t(codes[i]), plane);
          out[i * C::PLANES + plane] = (code - zero) * scale;
        }
      }
    } else {
      widen_row<C::ELEMENT>(codes, 32, out, scale);
    }
  }
}

// The scale of each run in a row of a TrellisCodec. `out` has room for whole vectors.
inline void widen_run_scales(const Matrix& matrix, int row, float* out) {
  const uint8_t* scales = matrix.scales_of(row);
  for (int left = 2 * matrix.row_groups(); left > 0; left -= RUN_SCALE_BYTES) {
    uint8_t last[RUN_SCALE_BYTES] = {};
    if (left < RUN_SCALE_BYTES) __builtin_memcpy(last, scales, left);
    store(out, run_scales(left < RUN_SCALE_BYTES ? last : scales));
    out += LANES, scales += RUN_SCALE_BYTES;
  }
}

template <class C>
void expand_runs(const Matrix& matrix, int row, float* out) {
  const int runs = matrix.columns / ROUNDING_GROUP;
  const uint8_t* codes = matrix.codes + row * matrix.row_bytes();
  Scratch scratch;
  float* scales = scratch.take<float>(round_up(runs, LANES));
  widen_run_scales(matrix, row, scales);
  for (int first = 0; first < runs; first += LANES) {
    const int count = smaller(LANES, runs - first);
    Words quads[RUN_QUADS];
    C::unpack([&](int word) { return load<Words>(codes + 4 * (word * runs + first), 4 * count); },
              [&](int quad, Words numbers) { quads[quad] = numbers; });
    for (int lane = 0; lane < count; ++lane) {
      for (int column = 0; column < ROUNDING_GROUP; ++column) {
        const int number = quads[column / 8 + column % 2 * 4][lane] >> column % 8 / 2 * 8 & 255;
        *out++ = (number - C::OFFSET) * scales[first + lane];
      }
    }
  }
}

void expand(const Matrix& matrix, int row, float* out) {
  if (has_blocks(matrix.element))
    return BLOCK_LEAVES::expand_blocks(matrix.slice(row, 1), {out, 1, 0});
  with_codec(matrix.element, [&](auto codec) {
    using C = decltype(codec);
    if constexpr (C::KIND == Kind::plain) {
      widen_row<C::ELEMENT>(matrix.codes + row * matrix.row_bytes(), matrix.columns, out);
    } else if constexpr (C::KIND == Kind::trellis) {
      expand_runs<C>(matrix, row, out);
    } else {
      expand_quantized<C>(matrix, row, out);
    }
  });
}

}  // namespace
}  // namespace localmla
