// The tasks of the leaves that gate: activations, and the parts of a recurrent layer.
#pragma once

#include "types.h"

namespace localmla {

enum class Activation {
  silu,
  gelu,
  gelu_tanh,
  relu,
  clamped_swiglu,
  softcapped_swiglu,
  relu_squared,
  sigmoid,
  limited_swiglu
};

constexpr float UNIT_EPS = 1e-6f;  // keeps a division by a length finite

constexpr int LINE_FLOATS = 16;  // in a line of the cache
// One head's part of successive rows lies too far apart for the processor to fetch it ahead.
constexpr int TOKENS_AHEAD = 4;

// Some channels of a span through a causal convolution.
struct ConvolutionTask {
  int width;
  Rows inputs;
  Rows taps;    // the last is that of the current token
  Rows before;  // the inputs before the span, one fewer than the taps
  Rows after;   // gets the same for the next span
  Rows outputs{};
  Rows starts{};       // if it has data, the convolution is added to it
  Rows tap_changes{};  // if it has data, a token's number for each tap adds to it in all channels
  bool silu = false;
  float length = 0;  // if it is not 0, each row is scaled to this length, after its SiLU
};

// One head's state `S`, `[key, value]`, through a span. For each token:
// `S = decay * S`, then `S += key * rate * value`, and the output is `query @ S`.
struct RecurrenceTask {
  int key_width, value_width;
  const float* before;
  float* after;
  const float* upcoming;  // a state to fetch meanwhile
  Rows queries{}, keys{}, values{};
  float *decays = nullptr, *rates = nullptr;
  Rows outputs{};
  bool corrects = false;  // the delta rule, which takes `key @ S` off the value first
  // If each row of `S` has a decay of its own: those, and the keys times them. `decays` are then 1.
  Rows row_decays{}, decayed_keys{};
};

}  // namespace localmla
