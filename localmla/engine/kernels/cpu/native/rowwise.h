// Operations that take each token's row alone.
#pragma once

#include "machine.h"

namespace localmla {

struct PostNorms {
  Norm total;
  std::vector<Norm> parts;  // one for each output, or none
  float scale;
};

void normalize(Machine& machine, Rows x, int width, Norm norm, Rows out);

// `residual = scale * (residual + total(y))`, where `y` is the sum of the outputs, each normed.
void add_normed(Machine& machine, Rows residual, const std::vector<Rows>& outputs, int width,
                const PostNorms& norms);

// `logits = limit * tanh(logits / limit)`.
void cap(Machine& machine, Rows logits, int width, float limit);

}  // namespace localmla
