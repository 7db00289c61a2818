// Stored numbers to floats.
#pragma once

#include "../scratch.h"
#include "simd.h"

namespace localmla {
namespace {

constexpr float NF4_LEVELS[16] = {-1.0f,         -0.696192801f, -0.525073051f,  -0.394917488f,
                                  -0.284441382f, -0.18477343f,  -0.0910500363f, 0.0f,
                                  0.0795802996f, 0.160930201f,  0.246112302f,   0.337915242f,
                                  0.440709829f,  0.562617004f,  0.722956836f,   1.0f};

// Read as fp16, the bits of e4m3 are this much too small. That holds for subnormals too.
constexpr float FP8_GAIN = 256;

SHARED_INLINE float from_bfloat16(uint16_t bits) {
  const uint32_t word = uint32_t(bits) << 16;
  return load<float>(&word);
}

// Up to LANES of the `count` numbers at `from`. Those in fp8 lack their FP8_GAIN.
template <Element ELEMENT>
SHARED_INLINE Floats widen(const uint8_t* from, int count) {
  if constexpr (ELEMENT == Element::float32) {
    return load<Floats>(from, 4 * count);
  } else if constexpr (ELEMENT == Element::bfloat16) {
    return Floats(__builtin_convertvector(load<LaneHalves>(from, 2 * count), Words) << 16);
  } else if constexpr (ELEMENT == Element::float16) {
    return from_halves(load<LaneHalves>(from, 2 * count));
  } else if constexpr (ELEMENT == Element::fp8) {
    return from_halves(extend_signs(load<LaneBytes>(from, count)) << 7 & 0xbf80);
  } else {
    static_assert(ELEMENT == Element::nf4);
    Words words = load<uint32_t>(from, smaller(LANES / 2, 4)) + Words{};
    if constexpr (LANES > 8) words = LANE < 8 ? words : splat_word(from + 4);
    return look_up(NF4_LEVELS, words >> Words((LANE & 7) ^ 1) * 4);
  }
}

template <Element ELEMENT>
void widen_row(const uint8_t* from, int count, float* out, float scale = 1) {
  if (ELEMENT == Element::fp8) scale *= FP8_GAIN;
  int i = 0;
  for (; i + LANES <= count; i += LANES, from += LANES * bits_of(ELEMENT) / 8) {
    store(out + i, widen<ELEMENT>(from, LANES) * scale);
  }
  if (i < count) store(out + i, widen<ELEMENT>(from, count - i) * scale, count - i);
}

void widen_floats(Element element, const uint8_t* from, int count, float* out) {
  switch (element) {
    case Element::bfloat16: return widen_row<Element::bfloat16>(from, count, out);
    case Element::float16: return widen_row<Element::float16>(from, count, out);
    default: return widen_row<Element::float32>(from, count, out);
  }
}

// Those of a row and the `count - 1` after it, which have scales of their own.
SHARED_INLINE const float* widen_scales(const Matrix& matrix, int row, int count, float* room) {
  const uint8_t* scales = matrix.scales_of(row);
  if (matrix.scale_element == Element::float32) return reinterpret_cast<const float*>(scales);
  for (int i = 0; i < count * matrix.row_groups(); i += 32) fetch(scales + 2 * i + PREFETCH_BYTES);
  widen_floats(matrix.scale_element, scales, count * matrix.row_groups(), room);
  return room;
}

void expand(const Matrix& matrix, int row, float* __restrict out) {
  const uint8_t* __restrict codes = matrix.codes + row * matrix.row_bytes();
  if (!matrix.group) return widen_floats(matrix.element, codes, matrix.columns, out);
  Scratch scratch;
  const float* scales = widen_scales(matrix, row, 1, scratch.take<float>(matrix.row_groups()));
  const uint8_t* zeros = matrix.zeros ? matrix.zeros + matrix.groups_before(row) : nullptr;
  const int shift = __builtin_ctz(matrix.group), bits = bits_of(matrix.element);
  for (int first = 0; first < matrix.columns; first += 32, out += 32, codes += 4 * bits) {
    const float scale = scales[first >> shift];
    const int zero = zeros ? zeros[first >> shift] : 1 << (bits - 1);
    if (matrix.element == Element::int8) {
      for (int i = 0; i < 32; ++i) out[i] = (codes[i] - zero) * scale;
    } else if (matrix.element == Element::int4) {
      for (int i = 0; i < 32; ++i) out[i] = ((codes[i / 2] >> i % 2 * 4 & 15) - zero) * scale;
    } else if (matrix.element == Element::fp8) {
      widen_row<Element::fp8>(codes, 32, out, scale);
    } else {
      widen_row<Element::nf4>(codes, 32, out, scale);
    }
  }
}

}  // namespace
}  // namespace localmla
