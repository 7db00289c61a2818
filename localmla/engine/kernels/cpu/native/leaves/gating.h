// The leaves that gate. They are a unit of their own, which compiles in a second.
#pragma once

#include "../leaves.h"

namespace localmla::GATING_LEAVES {

void activate(Activation activation, const float* x, const float* up, int count, float* out);
void cap(float* x, int count, float limit);
void convolve(const ConvolutionTask& task);
void recur(const RecurrenceTask& task);

}  // namespace localmla::GATING_LEAVES
