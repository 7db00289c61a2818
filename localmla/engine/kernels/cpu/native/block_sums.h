// The residual of a model that keeps its blocks' sums apart, and lets each sublayer choose a mix.
#pragma once

#include "machine.h"

namespace localmla {

// Each query attends to a token's sums, each through a norm with no weights, and gets one of
// `outs`.
void mix_sums(Machine& machine, const std::vector<Rows>& sums, Rows queries, int width,
              const std::vector<Rows>& outs);

struct MessageGate {
  Matrix down;  // [rank, 2 * hidden], of the input and the message, each through a norm
  Matrix up;    // [2 * hidden, rank]: how much of the input is forgotten, then of the message taken
  float eps;
};

void gate_message(Machine& machine, Rows x, Rows messages, const MessageGate& gate, Rows out);

}  // namespace localmla
