#include "block_sums.h"

#include <algorithm>
#include <cmath>

#include "gates.h"
#include "linear.h"

namespace localmla {
namespace {

// What an RMS norm with no weights multiplies by.
float norm_factor(const Leaves& leaves, const float* x, int width, float eps) {
  return 1 / std::sqrt(leaves.dot(x, x, width) / width + eps);
}

}  // namespace

void mix_sums(Machine& machine, const std::vector<Rows>& sums, Rows queries, int width,
              const std::vector<Rows>& outs) {
  const Leaves& leaves = machine.leaves;
  const int count = int(sums.size());
  machine.for_each(sums[0].count, [&](int token) {
    Scratch scratch;
    float *factors = scratch.take<float>(count), *weights = scratch.take<float>(count);
    for (int i = 0; i < count; ++i)
      factors[i] = norm_factor(leaves, sums[i][token], width, UNIT_EPS);
    for (int query = 0; query < queries.count; ++query) {
      for (int i = 0; i < count; ++i)
        weights[i] = leaves.dot(queries[query], sums[i][token], width) * factors[i];
      const float top = *std::max_element(weights, weights + count);
      leaves.exponentiate(weights, count, top, 1 / std::sqrt(float(width)));
      float total = 0, *out = outs[query][token];
      for (int i = 0; i < count; ++i) total += weights[i];
      std::fill_n(out, width, 0.0f);
      for (int i = 0; i < count; ++i)
        leaves.add_scaled(sums[i][token], width, weights[i] / total * factors[i], out);
    }
  });
}

void gate_message(Machine& machine, Rows x, Rows messages, const MessageGate& gate, Rows out) {
  const Leaves& leaves = machine.leaves;
  const int width = gate.up.rows / 2, rank = gate.down.rows;
  Scratch scratch;
  const Rows both{scratch.take<float>(size_t(x.count) * 2 * width), x.count, 2 * width};
  const Rows low{scratch.take<float>(size_t(x.count) * rank), x.count, rank};
  machine.for_each(x.count, [&](int token) {
    float* normed = both[token];
    for (const float* row : {x[token], messages[token]}) {
      const float factor = norm_factor(leaves, row, width, gate.eps);
      for (int i = 0; i < width; ++i) *normed++ = row[i] * factor;
    }
  });
  project(machine, both, gate.down, {}, low);
  project(machine, low, gate.up, {}, both);
  machine.for_each(x.count, [&](int token) {
    leaves.cap(both[token], 2 * width, 1);
    const float *forgotten = both[token], *taken = forgotten + width;
    const float *input = x[token], *message = messages[token];
    float* result = out[token];
    for (int i = 0; i < width; ++i)
      result[i] = (1 - forgotten[i]) * input[i] + taken[i] * message[i];
  });
}

}  // namespace localmla
