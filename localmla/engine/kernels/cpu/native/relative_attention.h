// Attention with no rope, but a learned bias for each distance.
#pragma once

#include "attention_tasks.h"

namespace localmla {

struct RelativeHeads {
  int heads, window;
  float scale;
  float longest_key, longest_relative;  // queries are shortened like keys
  // From position `log_floor` on, a query and its relative vector grow with the logarithm.
  float log_gain;
  int log_floor;
  const float *query_gains, *relative_gains;
  Rows distances;  // [extent, relative width]
  Norm value_norm;
};

// A row of `queries` is `[queries | gates | relatives | sinks]`.
void relative_attention(Machine& machine, Rows queries, Rows keys, Rows values,
                        const RelativeHeads& heads, const Cache& cache, const Batch& batch,
                        Rows out);

}  // namespace localmla
