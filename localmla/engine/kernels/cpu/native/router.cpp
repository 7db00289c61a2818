#include "router.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "linear.h"

namespace localmla {
namespace {

// Returns the index of the highest score, and strikes that score out.
int take_best(float* merits, int count) {
  float* best = std::max_element(merits, merits + count);
  *best = -INFINITY;
  return int(best - merits);
}

void to_scores(const Leaves& leaves, float* logits, int count, const Router& router) {
  if (router.root_softplus) {
    for (float* x = logits; x < logits + count; ++x)
      *x = std::sqrt(*x > 20 ? *x : std::log1p(std::exp(*x)));
    return;
  }
  if (router.sigmoid) {
    leaves.exponentiate(logits, count, 0, -1);
    for (int i = 0; i < count; ++i) logits[i] = 1 / (1 + logits[i]);
    return;
  }
  leaves.exponentiate(logits, count, *std::max_element(logits, logits + count), 1);
  const float total = std::accumulate(logits, logits + count, 0.0f);
  for (int i = 0; i < count; ++i) logits[i] /= total;
}

void keep_best_groups(const Router& router, float* merits) {
  const int size = router.matrix.rows / router.groups;
  Scratch scratch;
  float* group_merits = scratch.take<float>(router.groups);
  for (int group = 0; group < router.groups; ++group) {
    float best = -INFINITY, second = -INFINITY;
    for (int i = group * size; i < (group + 1) * size; ++i) {
      second = std::max(second, std::min(best, merits[i]));
      best = std::max(best, merits[i]);
    }
    group_merits[group] = router.bias ? best + second : best;
  }
  for (int kept = 0; kept < router.kept_groups; ++kept) take_best(group_merits, router.groups);
  for (int group = 0; group < router.groups; ++group) {
    if (group_merits[group] > -INFINITY) std::fill_n(merits + group * size, size, -INFINITY);
  }
}

}  // namespace

void route(Machine& machine, Rows x, Norm norm, const Router& router, const int32_t* tokens,
           Routing out) {
  const int experts = router.matrix.rows;
  Scratch scratch;
  const Rows scores{scratch.take<float>(x.count * experts), x.count, experts};
  project(machine, x, router.matrix, norm, scores);
  machine.for_each(x.count, [&](int token) {
    Scratch task_scratch;
    float* merits = task_scratch.take<float>(experts);
    if (router.logit_bias) machine.leaves.add_scaled(router.logit_bias, experts, 1, scores[token]);
    to_scores(machine.leaves, scores[token], experts, router);
    for (int i = 0; i < experts; ++i)
      merits[i] = scores[token][i] + (router.bias ? router.bias[i] : 0);
    if (router.picks && tokens) {
      const int32_t* listed = router.picks + size_t(tokens[token]) * out.top_k;
      for (int i = 0; i < experts; ++i)
        scores[token][i] *= merits[i] = float(std::count(listed, listed + out.top_k, i));
    }
    if (router.groups > 1) keep_best_groups(router, merits);
    int32_t* picks = out.experts + token * out.top_k;
    float total = 1e-20f;
    for (int k = 0; k < out.top_k; ++k) {
      picks[k] = take_best(merits, experts);
      total += scores[token][picks[k]];
    }
    const float factor = router.normalize ? router.scale / total : router.scale;
    for (int k = 0; k < out.top_k; ++k) {
      const float own = router.expert_scales ? router.expert_scales[picks[k]] : 1;
      out.weights[token * out.top_k + k] = scores[token][picks[k]] * factor * own;
    }
  });
  for (int pick = 0; pick < x.count * out.top_k; ++pick) ++router.usage[out.experts[pick]];
}

}  // namespace localmla
