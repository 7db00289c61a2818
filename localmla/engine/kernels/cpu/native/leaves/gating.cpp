// Compiled once for each instruction set, with GATING_LEAVES defined as a namespace of its own.
#include "gating.h"

#include "recurrence.h"

namespace localmla::GATING_LEAVES {
namespace {

// As in Python.
constexpr float SWIGLU_LIMIT = 7, SWIGLU_ALPHA = 1.702f, GATE_CAP = 4, UP_CAP = 25;
constexpr float PLAIN_LIMIT = 10;

SHARED_INLINE Floats silu(Floats x) { return x / (1 + exponential(-x)); }

// `limit * tanh(x / limit)`. Near 0 a series keeps the small digits, which the difference loses.
SHARED_INLINE Floats capped(Floats x, float limit) {
  const Floats y = x * (1 / limit), square = y * y;
  const Floats near =
      x * (1 + square * (-1.0f / 3 + square * (2.0f / 15 - square * (17.0f / 315))));
  return square < 0.04f ? near : limit - 2 * limit / (1 + exponential(2 * y));
}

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
    case Activation::softcapped_swiglu:
      x = capped(x, GATE_CAP) / (1 + exponential(-x));
      up = capped(up, UP_CAP);
      break;
    case Activation::limited_swiglu:
      x = silu(x > PLAIN_LIMIT ? splat(PLAIN_LIMIT) : x);
      up = up > PLAIN_LIMIT ? splat(PLAIN_LIMIT) : up;
      up = up < -PLAIN_LIMIT ? splat(-PLAIN_LIMIT) : up;
      break;
    case Activation::relu_squared: x = up = up < 0 ? Floats{} : up; break;
    case Activation::sigmoid: x = 1 / (1 + exponential(-x)); break;
  }
  return x * up;
}

SHARED_INLINE void apply_silu(float* x, int count, float length) {
  Floats squares{};
  for (int i = 0; i < count; i += LANES) {
    const Floats y = silu(load_floats(x + i, count - i));
    store(x + i, y, count - i);
    squares += y * y;
  }
  if (!length) return;
  const float factor = length / __builtin_sqrtf(sum_of(squares) + UNIT_EPS);
  for (int i = 0; i < count; ++i) x[i] *= factor;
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
    store(x + i, capped(logits, limit) + zero_or_nan, count - i);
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
    if (task.starts.data) {
      __builtin_memcpy(out, task.starts[token], width * sizeof(float));
    } else {
      __builtin_memset(out, 0, width * sizeof(float));
    }
    for (int tap = 0; tap < taps.count; ++tap) {
      const float *x = input(token + tap - before.count), *weights = taps[tap];
      const float change = task.tap_changes.data ? task.tap_changes[token][tap] : 0;
      for (int i = 0; i < width; i += LANES) {
        const int left = width - i;
        const Floats product = load_floats(x + i, left) * (load_floats(weights + i, left) + change);
        store(out + i, load_floats(out + i, left) + product, left);
      }
    }
    if (task.silu) apply_silu(out, width, task.length);
  }
  for (int row = 0; row < before.count; ++row) {
    const float* x = input(inputs.count + row - before.count);
    __builtin_memcpy(task.after[row], x, width * sizeof(float));
  }
}

void recur(const RecurrenceTask& task) {
  if (task.outputs.count == 1 && writes_whole_lines(task)) return recur_once(task);
  if (task.row_decays.data) return recur_in_strips<true, true>(task);
  task.corrects ? recur_in_strips<true>(task) : recur_in_strips<false>(task);
}

}  // namespace localmla::GATING_LEAVES
