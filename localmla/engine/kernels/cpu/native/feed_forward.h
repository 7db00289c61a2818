// Gated MLPs: a layer's dense one and its routed experts, in one pass over the threads.
#pragma once

#include <optional>

#include "bands.h"

namespace localmla {

// MLPs of one shape. The matrices' pointers are offsets from an MLP's address.
struct Mlps {
  Matrix gate_up, down;
  const int64_t* addresses;  // 0 for one that is held elsewhere
  int count;
};

Matrix placed(Matrix matrix, int64_t address);

struct FeedForward {
  Norm norm;
  Activation activation;
  float scale;
  std::optional<Mlps> dense, experts;
};

// A lone token's pick may be shared with a GPU. Its upper half then says how many groups of the
// expert's hidden columns, from the first on, are the GPU's.
SHARED_INLINE int expert_of(int32_t pick) { return pick < 0 ? pick : pick & 0xffff; }
SHARED_INLINE int columns_elsewhere(int32_t pick) { return (pick >> 16) * ROUNDING_GROUP; }

struct Routing {
  int32_t* experts;  // [tokens, top_k]; -1 for none
  float* weights;
  int top_k;
};

// `out += block(x)`. They may be the same rows.
void add_feed_forward(Machine& machine, Rows out, Rows x, const FeedForward& block,
                      Routing routing);

// The same, with each warm band left to its thread, unless that is late.
void add_warm_feed_forward(Machine& machine, Rows out, Rows x, const FeedForward& block,
                           Routing routing, const std::vector<WarmBand>& warm);

}  // namespace localmla
