// A short causal convolution of each channel by itself.
#pragma once

#include "machine.h"
#include "state_spans.h"

namespace localmla {

struct ShortConvolution {
  Rows taps;  // [taps, channels]
  int heads;  // if not 0, an input's channels are followed by `[heads, taps]`, which add to the
              // taps
};

// `out = onto + convolution(x)`, where `onto` may have no data. `histories` is `[slots, taps - 1,
// channels]`.
void convolve(Machine& machine, Rows x, ShortConvolution convolution, float* histories,
              const StateBatch& batch, Rows onto, Rows out);

}  // namespace localmla
