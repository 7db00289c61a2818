// Layers that keep a state of fixed size: the gated delta rule, and Mamba-2.
#pragma once

#include "machine.h"
#include "state_spans.h"

namespace localmla {

struct StateCache {
  float* histories;  // [slots, taps - 1, channels]: the convolution's last inputs
  float* memories;   // [slots, value heads, key, value]
};

struct DeltaHeads {
  int key_heads, value_heads, key_width, value_width;
  bool tiled_values;  // value head `j` has key head `j % key_heads`, and not that of its neighbours
  Rows taps;
  const float *decay, *step_bias;
  Norm norm;
  bool sigmoid_gate;  // in place of SiLU
  float floor;        // unless it is 0, each channel of a key has an `a`, a step's bias and a decay
};

// A row of `projected` starts with `[q | k | v]`.
void gated_delta(Machine& machine, Rows projected, Rows z, Rows b, Rows a, const DeltaHeads& heads,
                 StateCache cache, const StateBatch& batch, Rows out);

struct MambaHeads {
  int heads, groups, head_width, state_width;
  Rows taps;
  float* tap_bias;
  const float *decay, *step_bias, *skip;
  Norm norm;  // as wide as all heads, but taken over each group's
};

// A row of `projected` is `[z | x | B | C | dt]`.
void mamba(Machine& machine, Rows projected, const MambaHeads& heads, StateCache cache,
           const StateBatch& batch, Rows out);

}  // namespace localmla
