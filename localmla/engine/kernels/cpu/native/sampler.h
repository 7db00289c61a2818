// Draws the next token, by the rules of `sampling_weights` in `kernels/reference/sampling.py`.
#pragma once

#include "machine.h"

namespace localmla {

struct SamplingParams {
  float temperature, top_k, top_p, min_p, repetition, presence, frequency, draw;
};

void sample(Machine& machine, Rows logits, int vocabulary, const SamplingParams* params, const int32_t* slots,
            int32_t* seen, const float* bias, const uint32_t* allowed, int32_t* tokens);

}  // namespace localmla
