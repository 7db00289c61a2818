#include "streams.h"

#include <algorithm>
#include <cmath>

#include "gates.h"
#include "scratch.h"

namespace localmla {
namespace {

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// Calls `task(token, stream, the stream's first column)`. A lone token is not worth a thread.
template <class Task>
void for_streams(Machine& machine, int tokens, Streams streams, const Task& task) {
  machine.for_each(tokens, [&](int token) {
    for (int stream = 0; stream < streams.count; ++stream)
      task(token, stream, stream * streams.width);
  });
}

Norm from_column(Norm norm, int first) { return {norm.weight + first, norm.eps}; }

}  // namespace

void repeat(Machine& machine, Rows x, Streams streams, Rows out) {
  for_streams(machine, x.count, streams, [&](int token, int, int first) {
    std::copy_n(x[token], streams.width, out[token] + first);
  });
}

void normalize_streams(Machine& machine, Rows x, Norm norm, Streams streams, Rows out) {
  for_streams(machine, x.count, streams, [&](int token, int, int first) {
    machine.leaves.normalize(x[token] + first, streams.width, from_column(norm, first),
                             out[token] + first);
  });
}

void activate_low_rank(Machine& machine, Rows x, int streams, Rows low, Rows weights) {
  machine.for_each(x.count, [&](int token) {
    float* out = low[token];
    for (int i = 0; i < low.stride; ++i) out[i] = x[token][i] / streams;
    machine.leaves.activate(Activation::sigmoid, out, out, low.stride, out);
    for (int i = 0; i < weights.stride; ++i)
      weights[token][i] = 2 * sigmoid(x[token][low.stride + i] / streams);
  });
}

void mean_of_gated(Machine& machine, Rows x, Rows gates, Streams streams, Rows out) {
  const Leaves& leaves = machine.leaves;
  const int width = streams.width;
  for_streams(machine, x.count, streams, [&](int token, int stream, int first) {
    Scratch scratch;
    float* gated = scratch.take<float>(width);
    leaves.activate(Activation::sigmoid, gates[token] + first, x[token] + first, width, gated);
    if (stream == 0) std::fill_n(out[token], width, 0.0f);
    leaves.add_scaled(gated, width, 1.0f / streams.count, out[token]);
  });
}

void join_streams(Machine& machine, Rows x, const std::vector<Rows>& outputs, Rows weights,
                  Streams streams) {
  for_streams(machine, x.count, streams, [&](int token, int stream, int first) {
    for (const Rows& output : outputs)
      machine.leaves.add_scaled(output[token], streams.width, weights[token][stream],
                                x[token] + first);
  });
}

void gate_ngrams(Machine& machine, Rows x, Rows projected, const NgramNorms& norms, Streams streams,
                 Rows out) {
  const Leaves& leaves = machine.leaves;
  const int width = streams.width;
  for_streams(machine, x.count, streams, [&](int token, int, int first) {
    Scratch scratch;
    float *key = scratch.take<float>(width), *query = scratch.take<float>(width);
    leaves.normalize(projected[token] + first, width, from_column(norms.key, first), key);
    leaves.normalize(x[token] + first, width, from_column(norms.query, first), query);
    const float fit = leaves.dot(key, query, width) / std::sqrt(float(width));
    const float root = std::copysign(std::sqrt(std::max(std::fabs(fit), UNIT_EPS)), fit);
    float* gated = scratch.zeros<float>(width);
    const float* value = projected[token] + streams.count * width;
    leaves.add_scaled(value, width, sigmoid(fit == 0 ? 0 : root), gated);
    leaves.add_scaled(gated, width, 1, x[token] + first);
    leaves.normalize(gated, width, from_column(norms.value, first), out[token] + first);
  });
}

void add_silu(Machine& machine, Rows x, Rows added, int width) {
  machine.for_each(x.count, [&](int token) {
    Scratch scratch;
    float* activated = scratch.take<float>(width);
    machine.leaves.activate(Activation::sigmoid, added[token], added[token], width, activated);
    machine.leaves.add_scaled(activated, width, 1, x[token]);
  });
}

}  // namespace localmla
