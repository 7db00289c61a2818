// Vectors of eight numbers, whatever the width of this build's own: the scales of 256 columns.
#pragma once

#include "simd.h"

namespace localmla {
namespace {

using EightFloats [[gnu::vector_size(32)]] = float;
using EightInts [[gnu::vector_size(32)]] = int32_t;
using EightWords [[gnu::vector_size(32)]] = uint32_t;
using EightHalves [[gnu::vector_size(16)]] = uint16_t;

constexpr EightWords EIGHT = {0, 1, 2, 3, 4, 5, 6, 7};

// The words count as signed.
SHARED_INLINE EightFloats to_floats(EightWords words) {
  return __builtin_convertvector(EightInts(words), EightFloats);
}

SHARED_INLINE EightWords eight_times(const uint8_t* word) {
  return load<uint32_t>(word) + EightWords{};
}

// Eight bytes, signed or not, or unsigned shorts.
template <class Number>
SHARED_INLINE EightWords eight_of(const uint8_t* from) {
#if defined(__AVX2__)  // GCC would convert each half of the vector apart
  if constexpr (sizeof(Number) == 2) return EightWords(_mm256_cvtepu16_epi32(load<__m128i>(from)));
  const __m128i bytes = _mm_loadu_si64(from);
  return EightWords(Number(-1) < 0 ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  EightWords words;
  for (int i = 0; i < 8; ++i) words[i] = load<Number>(from + i * sizeof(Number));
  return words;
#endif
}

// Eight fields of `BITS` bits, the lowest first.
template <int BITS>
SHARED_INLINE EightWords eight_fields(const uint8_t* from) {
  using Number =
      std::conditional_t<BITS == 4, uint32_t, std::conditional_t<BITS == 2, uint16_t, uint8_t>>;
  using Numbers [[gnu::vector_size(32)]] = Number;
  return EightWords(load<Number>(from) + Numbers{}) >> EIGHT * BITS & ((1 << BITS) - 1);
}

// Every other one of sixteen words.
template <int FIRST>
SHARED_INLINE EightWords alternate_words(const uint8_t* from) {
  const EightWords a = load<EightWords>(from), b = load<EightWords>(from + 32);
#if defined(__AVX2__)
  const __m256 mixed = _mm256_shuffle_ps(__m256(a), __m256(b), FIRST ? 0xdd : 0x88);
  return EightWords(_mm256_permute4x64_epi64(__m256i(mixed), 0xd8));
#else
  return EightWords{a[FIRST], a[FIRST + 2], a[FIRST + 4], a[FIRST + 6],
                    b[FIRST], b[FIRST + 2], b[FIRST + 4], b[FIRST + 6]};
#endif
}

SHARED_INLINE EightFloats from_eight_halves(EightHalves halves) {
#if defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(halves));
#else
  const auto* lanes = reinterpret_cast<const LaneHalves*>(&halves);
  const Floats both[2] = {from_halves(lanes[0]), from_halves(lanes[1])};
  return load<EightFloats>(both);
#endif
}

// One fp16, in all eight places.
SHARED_INLINE EightFloats half_at(const uint8_t* from) {
  return from_eight_halves(load<uint16_t>(from) + EightHalves{});
}

// Each place gets the sum of one vector.
SHARED_INLINE EightFloats sums_of(const EightFloats (&vectors)[8]) {
#if defined(__AVX2__)
  auto pairs = [](EightFloats a, EightFloats b) {
    return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
  };
  auto four = [&](int i) {
    return pairs(pairs(vectors[i], vectors[i + 1]), pairs(vectors[i + 2], vectors[i + 3]));
  };
  return _mm256_blend_ps(four(0), four(4), 0xf0) + _mm256_permute2f128_ps(four(0), four(4), 0x21);
#else
  const auto* halves = reinterpret_cast<const Floats*>(vectors);
  Floats sums[2];
  for (int i = 0; i < 2; ++i) {
    Floats four[LANES];
    for (int j = 0; j < LANES; ++j) four[j] = halves[8 * i + 2 * j] + halves[8 * i + 2 * j + 1];
    sums[i] = sums_of(four);
  }
  return load<EightFloats>(sums);
#endif
}

// Stores the sums of `count` vectors. There must be room to read on to a multiple of eight.
[[gnu::noinline]] inline void store_sums(float* out, const EightFloats* vectors, int count) {
  for (int first = 0; first < count; first += 8) {
    const EightFloats sums = sums_of(reinterpret_cast<const EightFloats(&)[8]>(vectors[first]));
    if (first + 8 <= count) {
      __builtin_memcpy(out + first, &sums, sizeof sums);
    } else {
      for (int i = first; i < count; ++i) out[i] = sums[i - first];
    }
  }
}

}  // namespace
}  // namespace localmla
