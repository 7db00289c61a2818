#include "streams.h"

#include <algorithm>
#include <cmath>

#include "gates.h"
#include "linear.h"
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

// Divides each line of a square table by its sum. A line's cells lie `step` apart.
void balance(float* table, int count, int step, float eps) {
  for (int line = 0; line < count; ++line) {
    float *cells = table + line * (step == 1 ? count : 1), sum = 0;
    for (int i = 0; i < count; ++i) sum += cells[i * step];
    for (int i = 0; i < count; ++i) cells[i * step] /= sum + eps;
  }
}

void sinkhorn(const float* logits, int count, const SinkhornMix& mix, float* table) {
  for (int first = 0; first < count * count; first += count) {
    const float top = *std::max_element(logits + first, logits + first + count);
    for (int i = first; i < first + count; ++i) table[i] = std::exp(logits[i] - top);
  }
  balance(table, count, 1, 0);
  for (int i = 0; i < count * count; ++i) table[i] += mix.eps;
  for (int round = 0; round < mix.iterations; ++round) {
    if (round) balance(table, count, 1, mix.eps);
    balance(table, count, count, mix.eps);
  }
}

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

void weigh_streams(Machine& machine, Rows x, const SinkhornMix& mix, Streams streams, Rows out,
                   Rows weights) {
  const auto count = streams.count, width = streams.width, rows = mix.matrix.rows;
  Scratch scratch;
  const Rows logits{scratch.take<float>(size_t(x.count) * rows), x.count, rows};
  project(machine, x, mix.matrix, mix.norm, logits);
  machine.for_each(x.count, [&](int token) {
    float* own = logits[token];
    machine.leaves.add_scaled(mix.bias, rows, 1, own);
    std::fill_n(out[token], width, 0.0f);
    for (int i = 0; i < count; ++i)
      machine.leaves.add_scaled(x[token] + i * width, width, sigmoid(own[i]) + mix.eps, out[token]);
    if (rows == count) return;
    for (int i = 0; i < count; ++i) weights[token][i] = 2 * sigmoid(own[count + i]);
    sinkhorn(own + 2 * count, count, mix, weights[token] + count);
  });
}

void join_streams(Machine& machine, Rows x, const std::vector<Rows>& outputs, Rows weights,
                  Streams streams) {
  const Leaves& leaves = machine.leaves;
  const int count = streams.count, width = streams.width, cells = int(weights.stride) - count;
  machine.for_each(x.count, [&](int token) {
    Scratch scratch;
    float *own = x[token], *before = scratch.take<float>(count * width);
    if (cells) std::copy_n(own, count * width, before), std::fill_n(own, count * width, 0.0f);
    for (int cell = 0; cell < cells; ++cell)
      leaves.add_scaled(before + cell / count * width, width, weights[token][count + cell],
                        own + cell % count * width);
    for (int stream = 0; stream < count; ++stream) {
      for (const Rows& output : outputs)
        leaves.add_scaled(output[token], width, weights[token][stream], own + stream * width);
    }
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
