// Residuals of several streams, which lie side by side in a row, and the n-grams that join them.
#pragma once

#include "machine.h"

namespace localmla {

struct Streams {
  int count, width;
};

void repeat(Machine& machine, Rows x, Streams streams, Rows out);

// `norm` is as wide as all streams, but taken over each one's.
void normalize_streams(Machine& machine, Rows x, Norm norm, Streams streams, Rows out);

// Of `x / streams`: SiLU of the first columns, and twice the sigmoid of the others. Each output is
// as wide as its stride.
void activate_low_rank(Machine& machine, Rows x, int streams, Rows low, Rows weights);

void mean_of_gated(Machine& machine, Rows x, Rows gates, Streams streams, Rows out);

struct SinkhornMix {
  Norm norm;
  Matrix matrix;
  const float* bias;
  int iterations;
  float eps;
};

// `weights` is as wide as its stride: it takes what the matrix has beyond a row for each stream.
void weigh_streams(Machine& machine, Rows x, const SinkhornMix& mix, Streams streams, Rows out,
                   Rows weights);

// If `weights` has a stride of more than the streams, the rest is a table that first mixes them.
void join_streams(Machine& machine, Rows x, const std::vector<Rows>& outputs, Rows weights,
                  Streams streams);

struct NgramNorms {
  Norm key, query, value;
};

// A row of `projected` is a key for each stream, and then the value.
void gate_ngrams(Machine& machine, Rows x, Rows projected, const NgramNorms& norms, Streams streams,
                 Rows out);

void add_silu(Machine& machine, Rows x, Rows added, int width);

}  // namespace localmla
