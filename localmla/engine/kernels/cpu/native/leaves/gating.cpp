// Compiled once for each instruction set, with GATING_LEAVES defined as a namespace of its own.
#include "gating.h"

#include "recurrence.h"

namespace localmla::GATING_LEAVES {
namespace {

// As in Python.
constexpr float UNIT_EPS = 1e-6f, SWIGLU_LIMIT = 7, SWIGLU_ALPHA = 1.702f;

SHARED_INLINE Floats silu(Floats x) { return x / (1 + exponential(-x)); }

SHARED_INLINE Floats gated(Activation activation, Floats x, Floats up) {
  switch (activation) {
    case Activation::silu: x = silu(x); break;
    case Activation::gelu:
      for (int j = 0; j < LANES; ++j) x[j] *= 0.5f + 0.5f * __builtin_erff(x[j] * 0.70710678f);
      break;
    case Activation::gelu_tanh:
      x /= 1 + exponential(-1.59576912f * (x + 0.044715f * x * x * x));
      break;
    case Activation::relu: x = x < 0 ? Floats{} : x; break;
    case Activation::clamped_swiglu:
      x = x > SWIGLU_LIMIT ? splat(SWIGLU_LIMIT) : x;
      x /= 1 + exponential(-SWIGLU_ALPHA * x);
      up = up > SWIGLU_LIMIT ? splat(SWIGLU_LIMIT) : up;
      up = (up < -SWIGLU_LIMIT ? splat(-SWIGLU_LIMIT) : up) + 1;
      break;
    case Activation::sigmoid: x = 1 / (1 + exponential(-x)); break;
  }
  return x * up;
}

}  // namespace

void activate(Activation activation, const float* x, const float* up, int count, float* out) {
  for (int i = 0; i < count; i += LANES) {
    const int left = count - i;
    store(out + i, gated(activation, load_floats(x + i, left), load_floats(up + i, left)), left);
  }
}

void cap(float* x, int count, float limit) {
  for (int i = 0; i < count; i += LANES) {
    const Floats logits = load_floats(x + i, count - i), zero_or_nan = logits * 0;
    const Floats tangents = 1 - 2 / (1 + exponential(logits * (2 / limit)));
    store(x + i, limit * tangents + zero_or_nan, count - i);
  }
}

void convolve(const ConvolutionTask& task) {
  const Rows inputs = task.inputs, taps = task.taps, before = task.before;
  const int width = task.width;
  auto input = [&](int token) { return token < 0 ? before[before.count + token] : inputs[token]; };
  for (int token = 0; token < inputs.count; ++token) {
    const float* soon = inputs[smaller(token + TOKENS_AHEAD, inputs.count - 1)];
    for (int i = 0; i < width; i += LINE_FLOATS) fetch(soon + i);
    float* __restrict out = task.outputs[token];
    __builtin_memset(out, 0, width * sizeof(float));
    for (int tap = 0; tap < taps.count; ++tap) {
      const float *x = input(token + tap - before.count), *weights = taps[tap];
      for (int i = 0; i < width; i += LANES) {
        const int left = width - i;
        const Floats product = load_floats(x + i, left) * load_floats(weights + i, left);
        store(out + i, load_floats(out + i, left) + product, left);
      }
    }
    Floats squares{};
    for (int i = 0; i < width; i += LANES) {
      const Floats y = silu(load_floats(out + i, width - i));
      store(out + i, y, width - i);
      squares += y * y;
    }
    if (!task.length) continue;
    const float factor = task.length / __builtin_sqrtf(sum_of(squares) + UNIT_EPS);
    for (int i = 0; i < width; ++i) out[i] *= factor;
  }
  for (int row = 0; row < before.count; ++row) {
    const float* x = input(inputs.count + row - before.count);
    __builtin_memcpy(task.after[row], x, width * sizeof(float));
  }
}

void recur(const RecurrenceTask& task) {
  if (task.outputs.count == 1 && writes_whole_lines(task)) return recur_once(task);
  Scratch scratch;
  Strip strip(task, scratch);
  for (int first = 0; first < task.value_width; first += Strip::WIDTH) strip.run(first);
}

}  // namespace localmla::GATING_LEAVES
