// MLA and GQA for consecutive tokens of one sequence.
#pragma once

#include "machine.h"

namespace localmla {

struct Span {
  const int32_t* pages;
  const float* rotations;  // [positions, cos and sin, rope width / 2]
  int start;               // the first token's position
};

struct LatentHeads {
  int heads, nope_width, value_width;
  bool interleaved;
  float scale;
  Norm latent_norm;
  Matrix kv_up;
};

struct GroupedHeads {
  int heads, window;
  float scale;
  Norm query_norm, key_norm;
};

void latent_attention(Machine& machine, Rows queries, Rows latents, const LatentHeads& heads,
                      const Cache& cache, Span span, Rows out);
void grouped_attention(Machine& machine, Rows qkv, const GroupedHeads& heads, const Cache& cache,
                       Span span, Rows out);

}  // namespace localmla
