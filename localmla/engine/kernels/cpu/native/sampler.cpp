#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "scratch.h"

namespace localmla {
namespace {

constexpr int32_t NOT_FINITE = -2;
constexpr float BANNED = -1e30f;

void penalize(float* logits, int count, const SamplingParams& params, const int32_t* seen) {
  if (params.repetition == 1 && params.presence == 0 && params.frequency == 0) return;
  for (int i = 0; i < count; ++i) {
    if (!seen[i]) continue;
    logits[i] = logits[i] > 0 ? logits[i] / params.repetition : logits[i] * params.repetition;
    logits[i] -= params.frequency * (seen[i] >> 1) + params.presence * (seen[i] > 1);
  }
}

void ban(float* logits, int count, const uint32_t* allowed) {
  for (int first = 0; first < count; first += 32) {
    const uint32_t bits = allowed[first / 32];
    for (int i = first; ~bits && i < smaller(first + 32, count); ++i) {
      logits[i] = bits >> i % 32 & 1 ? logits[i] : BANNED;
    }
  }
}

// The least weight that top-k and top-p keep.
float least_kept(const float* weights, int count, const SamplingParams& params) {
  const int top_k = int(params.top_k);
  const bool ranks = 0 < top_k && top_k < count;
  if (!ranks && params.top_p >= 1) return 0;
  Scratch scratch;
  float *kept = scratch.take<float>(count), *end, least = 0;
  if (ranks) {
    end = std::partial_sort_copy(weights, weights + count, kept, kept + top_k, std::greater());
    least = end[-1];
  }
  if (params.top_p >= 1) return least;
  double total = 0;
  for (int i = 0; i < count; ++i) total += weights[i] >= least ? weights[i] : 0;
  // All weights below this add up to less than top-p leaves out, so they need no sorting.
  const float bar = std::max(least, float(0.5 * (1 - params.top_p) * total / count));
  end = std::copy_if(weights, weights + count, kept, [&](float weight) { return weight >= bar; });
  std::sort(kept, end, std::greater());
  double sum = *kept;
  while (sum < params.top_p * total && kept + 1 < end) sum += *++kept;
  return *kept;
}

int32_t draw(const Leaves& leaves, const float* raw, int count, const SamplingParams& params,
             const int32_t* seen, const float* bias, const uint32_t* allowed) {
  if (!std::all_of(raw, raw + count, [](float x) { return std::isfinite(x); })) return NOT_FINITE;
  Scratch scratch;
  float* logits = scratch.take<float>(count);
  std::copy_n(raw, count, logits);
  penalize(logits, count, params, seen);
  leaves.add_scaled(bias, count, 1, logits);
  ban(logits, count, allowed);
  int token = int(std::max_element(logits, logits + count) - logits);
  if (params.temperature == 0) return token;
  float* weights = logits;
  leaves.exponentiate(weights, count, logits[token], std::min(1 / params.temperature, 1e30f));
  const float least = std::max({least_kept(weights, count, params), params.min_p, 1e-38f});
  double total = 0, sum = 0;
  for (int i = 0; i < count; ++i) total += weights[i] >= least ? weights[i] : 0;
  for (int i = 0; i < count && sum <= params.draw * total; ++i) {
    if (weights[i] >= least) sum += weights[token = i];
  }
  return token;
}

}  // namespace

void sample(Machine& machine, Rows logits, int vocabulary, const SamplingParams* params, const int32_t* slots,
            int32_t* seen, const float* bias, const uint32_t* allowed, int32_t* tokens) {
  machine.pool.run(logits.count, [&](int row) {
    const size_t slot = slots[row];
    int32_t* counts = seen + slot * vocabulary;
    tokens[row] = draw(machine.leaves, logits[row], vocabulary, params[row], counts,
                       bias + slot * vocabulary, allowed + slot * ceil_div(vocabulary, 32));
    if (tokens[row] != NOT_FINITE) counts[tokens[row]] += 2;
  });
}

}  // namespace localmla
