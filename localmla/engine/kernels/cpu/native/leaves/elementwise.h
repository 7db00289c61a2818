// Loops over one row: norms and rounding.
#pragma once

#include "pairing.h"
#include "widening.h"

namespace localmla {
namespace {

SHARED_INLINE float dot(const float* a, const float* b, int count) {
  Floats sums{};
  int i = 0;
  for (; i + LANES <= count; i += LANES) sums += load<Floats>(a + i) * load<Floats>(b + i);
  float sum = sum_of(sums);
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

void normalize(const float* x, int count, Norm norm, float* out) {
  const float factor = 1 / __builtin_sqrtf(dot(x, x, count) / count + norm.eps);
  for (int i = 0; i < count; ++i) out[i] = x[i] * factor * norm.weight[i];
}

void exponentiate(float* x, int count, float top, float factor) {
  for (int i = 0; i < count; i += LANES) {
    store(x + i, exponential((load_floats(x + i, count - i) - top) * factor), count - i);
  }
}

void add_scaled(const float* __restrict x, int count, float factor, float* __restrict out) {
  for (int i = 0; i < count; ++i) out[i] += factor * x[i];
}

// Rounds a group to `levels`, and returns their step. `sums` gets those of each half, lane by lane.
SHARED_INLINE float round_levels(const float* x, int8_t* levels, Ints (&sums)[2]) {
  Ints sizes{};  // compared as bits, so that a NaN wins and shows in the step
  for (int i = 0; i < ROUNDING_GROUP; i += LANES) {
    sizes = highest(sizes, load<Ints>(x + i) & 0x7fffffff);
  }
  const int32_t largest_bits = highest_of(sizes);
  const float largest = load<float>(&largest_bits);
  const float step = (largest < 1e-30f ? 1e-30f : largest) / 127;
  Ints rounded[ROUNDING_GROUP / LANES];
  for (int i = 0; i < ROUNDING_GROUP; i += LANES) {
    rounded[i / LANES] = Ints(Words(load<Floats>(x + i) / step + ROUNDER) << 24) >> 24;
    sums[2 * i / ROUNDING_GROUP] += rounded[i / LANES];
  }
  store_levels(levels, rounded);
  return step;
}

void round_group(const float* x, SummedGroup& group) {
  Ints sums[2] = {};
  group.step = round_levels(x, group.levels, sums);
  const int first = sum_of(sums[0]), second = sum_of(sums[1]);
  group.sum = (first + second) * group.step;
  group.half_sums[0] = first * group.step;
  group.half_sums[1] = second * group.step;
}

void round_group(const float* x, bool split_columns, RoundedGroup& group) {
  int8_t levels[ROUNDING_GROUP];
  Ints sums[2] = {};
  group.step = round_levels(x, levels, sums);
  group.sum = sum_of(sums[0] + sums[1]);
  if (split_columns) {
    for (int i = 0; i < ROUNDING_GROUP / 2; ++i) {
      group.levels[i] = levels[2 * i];
      group.levels[ROUNDING_GROUP / 2 + i] = levels[2 * i + 1];
    }
  } else {
    __builtin_memcpy(group.levels, levels, ROUNDING_GROUP);
  }
}

void prepare(Element element, const float* x, int first, int count, void* operand) {
  if (operand_of(element) == Operand::floats) {
    __builtin_memcpy(static_cast<float*>(operand) + first, x, count * sizeof(float));
    return;
  }
  if (is_paired(element)) {
    PairedGroup* group = static_cast<PairedGroup*>(operand) + first / ROUNDING_GROUP;
    for (int i = 0; i < count; i += ROUNDING_GROUP, ++group) {
      round_group(x + i, *group);
      pair_up(*group);
    }
    return;
  }
  if (has_blocks(element)) {
    SummedGroup* group = static_cast<SummedGroup*>(operand) + first / ROUNDING_GROUP;
    for (int i = 0; i < count; i += ROUNDING_GROUP) round_group(x + i, *group++);
    return;
  }
  RoundedGroup* group = static_cast<RoundedGroup*>(operand) + first / ROUNDING_GROUP;
  for (int i = 0; i < count; i += ROUNDING_GROUP) {
    round_group(x + i, operand_of(element) == Operand::split_groups, *group++);
  }
}

}  // namespace
}  // namespace localmla
