#include "rowwise.h"

#include "scratch.h"

namespace localmla {

void normalize(Machine& machine, Rows x, int width, Norm norm, Rows out) {
  machine.for_each(x.count,
                   [&](int token) { machine.leaves.normalize(x[token], width, norm, out[token]); });
}

void add_normed(Machine& machine, Rows residual, const std::vector<Rows>& outputs, int width,
                const PostNorms& norms) {
  const Leaves& leaves = machine.leaves;
  machine.for_each(residual.count, [&](int token) {
    Scratch scratch;
    float *sum = scratch.zeros<float>(width), *normed = scratch.take<float>(width);
    for (size_t part = 0; part < outputs.size(); ++part) {
      const float* output = outputs[part][token];
      if (!norms.parts.empty()) leaves.normalize(output, width, norms.parts[part], normed);
      leaves.add_scaled(norms.parts.empty() ? output : normed, width, 1, sum);
    }
    leaves.normalize(sum, width, norms.total, normed);
    float* row = residual[token];
    for (int i = 0; i < width; ++i) row[i] = (row[i] + normed[i]) * norms.scale;
  });
}

void cap(Machine& machine, Rows logits, int width, float limit) {
  constexpr int STEP = 4096;
  machine.split(width, STEP, width, [&](int first, int count) {
    for (int token = 0; token < logits.count; ++token)
      machine.leaves.cap(logits[token] + first, count, limit);
  });
}

}  // namespace localmla
