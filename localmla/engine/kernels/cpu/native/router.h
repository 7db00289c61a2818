// Picks each token's experts.
#pragma once

#include "feed_forward.h"

namespace localmla {

struct Router {
  Matrix matrix;
  // Each may be null. They are added to the scores for the choice alone, added to the product, and
  // multiplied into the final weights.
  const float *bias, *logit_bias, *expert_scales;
  int64_t* usage;
  bool sigmoid;
  int groups, kept_groups;
  bool normalize;
  float scale;
  bool root_softplus;
  const int32_t*
      picks;  // [vocabulary, top_k], or null. An expert that is listed twice weighs double
};

// `tokens` are for the router's `picks`, and may be null.
void route(Machine& machine, Rows x, Norm norm, const Router& router, const int32_t* tokens,
           Routing out);

}  // namespace localmla
