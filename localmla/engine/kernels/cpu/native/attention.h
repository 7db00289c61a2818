// MLA and GQA over the paged cache.
#pragma once

#include <optional>

#include "sparse.h"

namespace localmla {

struct LatentHeads {
  int heads, nope_width, value_width;
  Rope rope;
  float scale;
  Norm latent_norm;
  Matrix kv_up;  // [heads * (nope + value), rank], or only the values' rows if the keys are apart
  std::optional<Matrix> transposed_keys;  // [heads * rank, nope]
};

struct GroupedHeads {
  int heads, window;
  Rope rope;  // rotates the first channels of a head
  float scale;
  Norm query_norm, key_norm;
  bool norms_span_all_heads;  // or else each head is normed alone
  const float* bias;          // of queries, keys and values; null if there is none
  Norm value_norm;
  float* sinks;         // for each head, one more logit that has no value; or null
  bool output_gate;     // each query is followed by a gate for its result
  bool keys_as_values;  // the input has no values of its own
};

void latent_attention(Machine& machine, Rows queries, Rows latents, const LatentHeads& heads,
                      const Cache& cache, const Batch& batch, Selection selection, Rows out);
void grouped_attention(Machine& machine, Rows qkv, const GroupedHeads& heads, const Cache& cache,
                       const Batch& batch, Selection selection, Rows out);

}  // namespace localmla
