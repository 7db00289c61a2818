#include "rope.h"

#include <cstddef>

namespace localmla {
namespace {

// Pairs lie STEP apart, and their two channels `gap`. With a constant step, the loop is vectorized.
template <int STEP>
void rotate_pairs(const float* __restrict x, const float* cos, int pairs, int gap, float scale,
                  float* __restrict out) {
  const float* sin = cos + pairs;
  for (int i = 0; i < pairs; ++i) {
    const float a = x[i * STEP] * scale, b = x[i * STEP + gap] * scale;
    out[i * STEP] = a * cos[i] - b * sin[i];
    out[i * STEP + gap] = b * cos[i] + a * sin[i];
  }
}

}  // namespace

void rotate(const float* x, const Rope& rope, int position, float scale, float* out) {
  const float* angles = rope.table + size_t(position) * rope.width;
  const int pairs = rope.width / 2;
  if (rope.interleaved) return rotate_pairs<2>(x, angles, pairs, 1, scale, out);
  rotate_pairs<1>(x, angles, pairs, pairs, scale, out);
}

}  // namespace localmla
