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

// Eight bytes, shorts or words, signed or not.
template <class Number>
SHARED_INLINE EightWords eight_of(const uint8_t* from) {
  if constexpr (sizeof(Number) == 4) return load<EightWords>(from);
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

// `fours` each hold four vectors after two rounds of `add_neighbours`, so a lane has the sum of 16
// columns, and vector `v` has place `v` in every 128 bits. `out` gets the sums of spans, in order.
template <int SPAN>
SHARED_INLINE void sort_into_spans(const Ints* fours, EightInts* out) {
#if defined(__AVX512VNNI__)
  const Ints sixteenths = SPAN == 16 ? LANE : LANE % 8 * 2 + LANE / 8;
  const __m512i places = __m512i(sixteenths % 4 * 4 + sixteenths / 4);
  const __m512i sorted = _mm512_maskz_permutexvar_epi32(-1, places, __m512i(fours[0]));
  const auto low = EightInts(_mm512_maskz_extracti64x4_epi64(-1, sorted, 0));
  const auto high = EightInts(_mm512_maskz_extracti64x4_epi64(-1, sorted, 1));
  out[0] = SPAN == 16 ? low : low + high;
  if constexpr (SPAN == 16) out[1] = high;
#elif defined(__AVX2__)
  const __m256i a = __m256i(fours[0]), b = __m256i(fours[1]);
  if constexpr (SPAN == 16) {
    const __m256i places = __m256i(LANE % 2 * 4 + LANE / 2);
    out[0] = EightInts(_mm256_permutevar8x32_epi32(a, places));
    out[1] = EightInts(_mm256_permutevar8x32_epi32(b, places));
  } else {
    out[0] = EightInts(_mm256_blend_epi32(a, b, 0xf0)) +
             EightInts(_mm256_permute2x128_si256(a, b, 0x21));
  }
#else
  Ints* halves = reinterpret_cast<Ints*>(out);
  for (int i = 0; i < CHUNK_COLUMNS / SPAN / 4; ++i) {
    halves[i] = SPAN == 16 ? fours[i] : add_neighbours(fours[2 * i], fours[2 * i + 1]);
  }
#endif
}

// Stores the sums of the first `count` vectors.
[[gnu::noinline]] void store_sums(float* out, Floats (&vectors)[LANES], int count) {
  store(out, sums_of(vectors), count);
}

// A vector of this build's width, whose lanes have the same sum.
SHARED_INLINE Floats to_lanes(EightFloats eight) {
#if defined(__AVX512VNNI__)
  return _mm512_maskz_insertf32x8(-1, Floats{}, eight, 0);
#elif defined(__AVX2__)
  return eight;
#else
  return Floats{eight[0], eight[1], eight[2], eight[3]} +
         Floats{eight[4], eight[5], eight[6], eight[7]};
#endif
}

}  // namespace
}  // namespace localmla
