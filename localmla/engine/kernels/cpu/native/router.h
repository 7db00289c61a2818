// Picks each token's experts.
#pragma once

#include "feed_forward.h"

namespace localmla {

struct Router {
  Matrix matrix;
  const float* bias;  // or null
  int64_t* usage;
  bool sigmoid;
  int groups, kept_groups;
  bool normalize;
  float scale;
};

void route(Machine& machine, Rows x, Norm norm, const Router& router, Routing out);

}  // namespace localmla
