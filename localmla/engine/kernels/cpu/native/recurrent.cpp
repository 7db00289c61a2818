#include "recurrent.h"

#include <algorithm>
#include <cmath>

#include "scratch.h"

namespace localmla {
namespace {

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// A batch's inputs through the convolution and SiLU, with each head's rows together. A thread takes
// its heads through all spans in order, so that a span that continues another waits for nobody.
class Convolved {
 public:
  Convolved(Rows inputs, Rows taps, float* bias, StateCache cache, const StateBatch& batch)
      : spans(batch.spans()),
        inputs_(inputs),
        taps_(taps),
        bias_(bias),
        histories_(cache.histories),
        outputs_(scratch_.take<float>(inputs.count * taps.stride)) {}

  // Rows are scaled to `length`, unless it is 0.
  void make_head(const Leaves& leaves, int channel, int width, float length = 0) const {
    for (const StateSpan& span : spans) {
      ConvolutionTask task = span.convolution(inputs_, taps_, histories_, channel, width);
      task.outputs = head(span, channel, width);
      if (bias_) task.starts = {bias_ + channel, span.count, 0};
      task.silu = true;
      task.length = length;
      leaves.convolve(task);
    }
  }

  Rows head(const StateSpan& span, int channel, int width) const {
    return span.of({outputs_ + size_t(channel) * inputs_.count, inputs_.count, width});
  }

  const std::vector<StateSpan> spans;

 private:
  const Rows inputs_, taps_;
  float *const bias_, *const histories_;
  Scratch scratch_;
  float* const outputs_;
};

// Calls `run(span, head, task)` on all threads, each head's spans in order. The task has its state,
// and room for its decays, rates and outputs.
template <class Run>
void for_memories(Machine& machine, const std::vector<StateSpan>& spans, float* memories, int heads,
                  int key_width, int value_width, const Run& run) {
  auto memory = [&](size_t slot, int head) {
    return memories + (slot * heads + head) * key_width * value_width;
  };
  machine.split(heads, 1, heads, [&](int first, int count) {
    for (const StateSpan& span : spans) {
      for (int head = first, last = first + count - 1; head <= last; ++head) {
        Scratch scratch;
        RecurrenceTask task{key_width, value_width, memory(span.read, head),
                            memory(span.write, head), memory(span.read, smaller(head + 1, last))};
        task.decays = scratch.take<float>(span.count);
        task.rates = scratch.take<float>(span.count);
        task.outputs = {scratch.take<float>(size_t(span.count) * value_width), span.count,
                        value_width};
        run(span, head, task);
      }
    }
  });
}

// `out = activation(gates) * output` for each token's output, once `finish(token)` has had it.
template <class Finish>
void gate_outputs(const Leaves& leaves, const RecurrenceTask& task, Activation activation,
                  Rows gates, Rows out, const Finish& finish) {
  for (int token = 0; token < out.count; ++token) {
    const int soon = smaller(token + TOKENS_AHEAD, out.count - 1);
    for (int i = 0; i < task.value_width; i += LINE_FLOATS) {
      __builtin_prefetch(gates[soon] + i);
      __builtin_prefetch(out[soon] + i);
    }
    finish(token);
    leaves.activate(activation, gates[token], task.outputs[token], task.value_width, out[token]);
  }
}

void decay_by_row(const Leaves& leaves, const DeltaHeads& heads, int head, Rows a, Scratch& scratch,
                  RecurrenceTask& task) {
  const int width = heads.key_width;
  task.row_decays = {scratch.take<float>(size_t(a.count) * width), a.count, width};
  task.decayed_keys = {scratch.take<float>(size_t(a.count) * width), a.count, width};
  float *floors = scratch.take<float>(width), *steps = scratch.take<float>(width);
  std::fill_n(floors, width, heads.floor);
  const float *bias = heads.step_bias + head * width, rate = -heads.decay[head];
  for (int token = 0; token < a.count; ++token) {
    const float *given = a[token], *key = task.keys[token];
    float *decays = task.row_decays[token], *decayed = task.decayed_keys[token];
    for (int i = 0; i < width; ++i) steps[i] = rate * (given[i] + bias[i]);
    leaves.activate(Activation::sigmoid, steps, floors, width, decays);
    leaves.exponentiate(decays, width, 0, 1);
    for (int i = 0; i < width; ++i) decayed[i] = decays[i] * key[i];
  }
}

}  // namespace

void gated_delta(Machine& machine, Rows projected, Rows z, Rows b, Rows a, const DeltaHeads& heads,
                 StateCache cache, const StateBatch& batch, Rows out) {
  const Leaves& leaves = machine.leaves;
  const int key_width = heads.key_width, width = heads.value_width;
  const int first_key = heads.key_heads * key_width, first_value = 2 * first_key;
  const Convolved convolved(projected, heads.taps, nullptr, cache, batch);
  machine.for_each(2 * heads.key_heads + heads.value_heads, [&](int head) {
    if (const int value_head = head - 2 * heads.key_heads; value_head >= 0)
      return convolved.make_head(leaves, first_value + value_head * width, width);
    const float length = head < heads.key_heads ? 1 / std::sqrt(float(key_width)) : 1;
    convolved.make_head(leaves, head * key_width, key_width, length);
  });
  auto run = [&](const StateSpan& span, int head, RecurrenceTask& task) {
    const int sharing = heads.value_heads / heads.key_heads;
    const int query = (heads.tiled_values ? head % heads.key_heads : head / sharing) * key_width;
    task.queries = convolved.head(span, query, key_width);
    task.keys = convolved.head(span, first_key + query, key_width);
    task.values = convolved.head(span, first_value + head * width, width);
    task.corrects = true;
    Scratch scratch;
    if (heads.floor) decay_by_row(leaves, heads, head, span.of(a, head * key_width), scratch, task);
    const Rows strengths = span.of(b, head), steps = span.of(a, head);
    for (int token = 0; token < span.count; ++token) {
      task.rates[token] = 1 / (1 + std::exp(-*strengths[token]));
      const float step = heads.floor ? 0 : softplus(*steps[token] + heads.step_bias[head]);
      task.decays[token] = std::exp(heads.decay[head] * step);
    }
    leaves.recur(task);
    const Rows gates = span.of(z, head * width);
    const Activation activation = heads.sigmoid_gate ? Activation::sigmoid : Activation::silu;
    gate_outputs(leaves, task, activation, gates, span.of(out, head * width), [&](int token) {
      leaves.normalize(task.outputs[token], width, heads.norm, task.outputs[token]);
    });
  };
  for_memories(machine, convolved.spans, cache.memories, heads.value_heads, key_width, width, run);
}

void mamba(Machine& machine, Rows projected, const MambaHeads& heads, StateCache cache,
           const StateBatch& batch, Rows out) {
  const Leaves& leaves = machine.leaves;
  const int key_width = heads.state_width, width = heads.head_width, values = heads.heads * width;
  const int sharing = heads.heads / heads.groups, keys = heads.groups * key_width;
  const Rows inputs{projected.data + values, projected.count, projected.stride};
  const Convolved convolved(inputs, heads.taps, heads.tap_bias, cache, batch);
  machine.for_each(heads.heads + 2 * heads.groups, [&](int head) {
    if (head < heads.heads) return convolved.make_head(leaves, head * width, width);
    convolved.make_head(leaves, values + (head - heads.heads) * key_width, key_width);
  });
  auto run = [&](const StateSpan& span, int head, RecurrenceTask& task) {
    const int key = values + head / sharing * key_width;
    task.queries = convolved.head(span, keys + key, key_width);
    task.keys = convolved.head(span, key, key_width);
    task.values = convolved.head(span, head * width, width);
    const Rows steps = span.of(inputs, heads.taps.stride + head);
    for (int token = 0; token < span.count; ++token) {
      task.rates[token] = softplus(*steps[token] + heads.step_bias[head]);
      task.decays[token] = std::exp(heads.decay[head] * task.rates[token]);
    }
    leaves.recur(task);
    const Rows gates = span.of(projected, head * width);
    gate_outputs(leaves, task, Activation::silu, gates, span.of(out, head * width), [&](int token) {
      leaves.add_scaled(task.values[token], width, heads.skip[head], task.outputs[token]);
    });
  };
  for_memories(machine, convolved.spans, cache.memories, heads.heads, key_width, width, run);
  machine.for_each(out.count, [&](int token) {
    for (int first = 0; first < values; first += sharing * width) {
      const Norm norm{heads.norm.weight + first, heads.norm.eps};
      leaves.normalize(out[token] + first, sharing * width, norm, out[token] + first);
    }
  });
}

}  // namespace localmla
