#include "recurrent.h"

#include <cmath>

#include "gates.h"
#include "scratch.h"

namespace localmla {
namespace {

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// One call of `gated_delta`. A thread takes its heads through all spans in order, so that a span
// that continues another waits for nobody.
class DeltaRule {
 public:
  DeltaRule(const Leaves& leaves, Rows projected, const DeltaHeads& heads, StateCache cache,
            const StateBatch& batch)
      : leaves_(leaves),
        projected_(projected),
        heads_(heads),
        cache_(cache),
        spans_(batch.spans()),
        keys_(heads.key_heads * heads.key_width),
        values_(heads.value_heads * heads.value_width),
        channels_(2 * keys_ + values_),
        convolved_(scratch_.take<float>(size_t(projected.count) * channels_)) {}

  // `head` counts through the queries, the keys and the values.
  void convolve(int head) const {
    const int value_head = head - 2 * heads_.key_heads;
    if (value_head >= 0) return convolve(value_channel(value_head), heads_.value_width, 0);
    const float length = head < heads_.key_heads ? 1 / std::sqrt(float(heads_.key_width)) : 1;
    convolve(head * heads_.key_width, heads_.key_width, length);
  }

  void recur(int first_head, int count, Rows out) const {
    for (const StateSpan& span : spans_) {
      for (int head = first_head, last = first_head + count - 1; head <= last; ++head)
        recur(span, head, smaller(head + 1, last), span.of(out, head * heads_.value_width));
    }
  }

 private:
  int value_channel(int head) const { return 2 * keys_ + head * heads_.value_width; }

  // Each head's rows lie together.
  Rows convolved(int channel, int width) const {
    return {convolved_ + size_t(channel) * projected_.count, projected_.count, width};
  }

  float* memory(size_t slot, int head) const {
    return cache_.memories + (slot * values_ + head * heads_.value_width) * heads_.key_width;
  }

  void convolve(int channel, int width, float length) const {
    for (const StateSpan& span : spans_) {
      ConvolutionTask task =
          span.convolution(projected_, heads_.taps, cache_.histories, channel, width);
      task.outputs = span.of(convolved(channel, width));
      task.silu = true;
      task.length = length;
      leaves_.convolve(task);
    }
  }

  void recur(const StateSpan& span, int head, int next_head, Rows out) const {
    const int key_width = heads_.key_width, width = heads_.value_width;
    const int sharing = heads_.value_heads / heads_.key_heads;
    const int query = (heads_.tiled_values ? head % heads_.key_heads : head / sharing) * key_width;
    Scratch scratch;
    float *decays = scratch.take<float>(span.count), *rates = scratch.take<float>(span.count);
    const Rows scalars = span.of(projected_, channels_ + values_ + head);
    for (int token = 0; token < span.count; ++token) {
      const float b = scalars[token][0], a = scalars[token][heads_.value_heads];
      rates[token] = 1 / (1 + std::exp(-b));
      decays[token] = std::exp(heads_.decay[head] * softplus(a + heads_.step_bias[head]));
    }
    const Rows outputs{scratch.take<float>(size_t(span.count) * width), span.count, width};
    leaves_.recur({key_width, width, memory(span.read, head), memory(span.write, head),
                   memory(span.read, next_head), span.of(convolved(query, key_width)),
                   span.of(convolved(keys_ + query, key_width)),
                   span.of(convolved(value_channel(head), width)), decays, rates, outputs});
    const Rows gates = span.of(projected_, channels_ + head * width);
    for (int token = 0; token < span.count; ++token) {
      const int soon = smaller(token + TOKENS_AHEAD, span.count - 1);
      for (int i = 0; i < width; i += LINE_FLOATS) {
        __builtin_prefetch(gates[soon] + i);
        __builtin_prefetch(out[soon] + i);
      }
      leaves_.normalize(outputs[token], width, heads_.norm, outputs[token]);
      leaves_.activate(Activation::silu, gates[token], outputs[token], width, out[token]);
    }
  }

  const Leaves& leaves_;
  const Rows projected_;
  const DeltaHeads& heads_;
  const StateCache cache_;
  const std::vector<StateSpan> spans_;
  const int keys_, values_, channels_;  // the columns of all heads
  Scratch scratch_;
  float* const convolved_;
};

}  // namespace

void gated_delta(Machine& machine, Rows projected, const DeltaHeads& heads, StateCache cache,
                 const StateBatch& batch, Rows out) {
  const DeltaRule rule(machine.leaves, projected, heads, cache, batch);
  machine.for_each(2 * heads.key_heads + heads.value_heads, [&](int head) { rule.convolve(head); });
  machine.split(heads.value_heads, 1, heads.value_heads,
                [&](int first, int count) { rule.recur(first, count, out); });
}

}  // namespace localmla
