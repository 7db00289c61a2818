// MLA and GQA over the paged cache.
#pragma once

#include "machine.h"

namespace localmla {

struct Batch {
  std::vector<int> span_sizes;  // a span is consecutive tokens of one sequence
  const int32_t *positions, *slots;
  const int32_t* block_table;
  int table_width;
  const float* rotations;  // [positions, cos and sin, rope width / 2]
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
                      const Cache& cache, const Batch& batch, Rows out);
void grouped_attention(Machine& machine, Rows qkv, const GroupedHeads& heads, const Cache& cache,
                       const Batch& batch, Rows out);

}  // namespace localmla
