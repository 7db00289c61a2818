// Rotary position embeddings.
#pragma once

namespace localmla {

struct Rope {
  const float* table;  // [positions, cos and sin, width / 2]
  int width;
  bool interleaved;
};

// Rotates and scales `rope.width` channels. `out` lies apart from `x`.
void rotate(const float* x, const Rope& rope, int position, float scale, float* out);

}  // namespace localmla
