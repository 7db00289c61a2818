// Without VNNI, a product of bytes leaves two 16-bit sums in a lane. If a group's halves take turns
// in pairs of columns, each half keeps to one of them, and one instruction gives both their scales.
#pragma once

#include "simd.h"

namespace localmla {
namespace {

// Signed levels of weights are this much too high. It cancels even if a sum wraps round meanwhile.
constexpr int PAIRED_OFFSET = 64;
// Levels up to this size cannot overflow a half's sum, unless its group is `large`.
constexpr int PAIRED_LEVEL = 32;

#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
#define PAIRS_HALVES

SHARED_INLINE constexpr bool is_paired(Element element) {
  return operand_of(element) == Operand::paired_groups;
}

SHARED_INLINE Words paired(Words group) {
  const __m256i places = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15));
  return Words(_mm256_shuffle_epi8(_mm256_permute4x64_epi64(__m256i(group), 0xd8), places));
}

SHARED_INLINE Words unpaired(Words group) {
  const __m256i places = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  return Words(_mm256_permute4x64_epi64(_mm256_shuffle_epi8(__m256i(group), places), 0xd8));
}

// Completes a group that has been rounded as a SummedGroup.
SHARED_INLINE void pair_up(PairedGroup& group) {
  const Words levels = load<Words>(group.levels), reordered = paired(levels);
  auto sums_of_eights = [](__m256i bytes) { return Ints(_mm256_sad_epu8(bytes, __m256i{})); };
  const Ints eights = sums_of_eights(__m256i(levels ^ 0x80808080)) |
                      sums_of_eights(_mm256_abs_epi8(__m256i(levels))) << 16;
  const int halves[] = {eights[0] + eights[2], eights[4] + eights[6]};  // sizes above raised levels
  for (int i = 0; i < 2; ++i) {
    group.level_sums[i] = (halves[i] & 0xffff) - 16 * 128;
    group.starts[i] = -PAIRED_OFFSET * group.level_sums[i];
  }
  group.large = (larger(halves[0], halves[1]) >> 16) * PAIRED_LEVEL > INT16_MAX;
  __builtin_memcpy(group.levels, &reordered, sizeof reordered);
}
#else
SHARED_INLINE constexpr bool is_paired(Element) { return false; }
SHARED_INLINE Words unpaired(Words group) { return group; }
SHARED_INLINE void pair_up(PairedGroup&) {}
#endif

}  // namespace
}  // namespace localmla
