// Gated MLPs, and mixtures of them.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "pass.h"

namespace quantui {
namespace {

constexpr float kUnchosen = -__builtin_inff();

// One MLP and the tokens that it takes.
struct Work {
  const Mlp* mlp;
  const float* inputs;
  int64_t stride;
  int tokens;
  Outputs outputs;
};

// Rows a power of two apart would all compete for the same few cache lines.
int64_t odd_stride(int width) { return int64_t{divide_up(width, kPanelRows) | 1} * kPanelRows; }

// Each step is one piece of work for all the MLPs together, since a single expert is too small to share out.
void run_mlps(Engine& engine, const std::vector<Work>& works, const Activation& activation) {
  const int count = works.size();
  const int64_t stride = odd_stride(works[0].mlp->up.rows);
  int tokens = 0;
  for (const Work& work : works) tokens += work.tokens;
  float* inner = engine.inner.room(tokens * stride);
  SharedInputs outer_inputs(count), inner_inputs(count);
  std::vector<Product> ups(count), downs(count);
  for (int i = 0; i < count; i++) {
    const Work& work = works[i];
    const auto& [gate, up, down] = *work.mlp;
    const Inputs* outer = outer_inputs.add(inputs_for({&gate, &up}, work.inputs, work.stride, work.tokens));
    ups[i] = {&up, outer, {inner, stride, &activation}, &gate};
    downs[i] = {&down, inner_inputs.add(inputs_for({&down}, inner, stride, work.tokens)), work.outputs};
    inner += work.tokens * stride;
  }
  outer_inputs.round(engine);
  multiply(engine, ups.data(), count);
  inner_inputs.round(engine);
  multiply(engine, downs.data(), count);
}

// The index of the highest, which is then struck out.
int take_best(float* scores, int count) {
  float* best = std::max_element(scores, scores + count);
  *best = kUnchosen;
  return best - scores;
}

void keep_best_groups(const Route& settings, float* scores, int experts) {
  const int size = experts / settings.groups;
  float sums[kMaxExperts], best[2];
  for (int group = 0; group < settings.groups; group++) {
    best[0] = best[1] = kUnchosen;
    for (const float* score = scores + group * size; score < scores + (group + 1) * size; score++) {
      best[1] = std::max(best[1], std::min(best[0], *score));
      best[0] = std::max(best[0], *score);
    }
    sums[group] = best[0] + best[1];
  }
  for (int i = 0; i < settings.kept_groups; i++) take_best(sums, settings.groups);
  for (int group = 0; group < settings.groups; group++) {
    if (sums[group] != kUnchosen) std::fill_n(scores + group * size, size, kUnchosen);
  }
}

const Mlp* loaded(const Experts& experts, int number) {
  const Mlp* mlp = &experts.mlps[number];
  if (!mlp->down.rows) experts.load(number);
  if (!mlp->down.rows) throw std::runtime_error("An expert could not be loaded.");
  return mlp;
}

}  // namespace

void route(const Route& settings, const float* logits, int experts, int chosen, float* routes) {
  const float peak = *std::max_element(logits, logits + experts);
  const auto score = [&](int i) {
    return settings.sigmoid ? 1 / (1 + std::exp(-logits[i])) : std::exp(logits[i] - peak);
  };
  float ranks[kMaxExperts], *shares = routes + chosen, total = settings.epsilon;
  const bool by_score = settings.bias || settings.kept_groups < settings.groups;
  for (int i = 0; i < experts; i++) ranks[i] = by_score ? score(i) + (settings.bias ? settings.bias[i] : 0) : logits[i];
  if (settings.kept_groups < settings.groups) keep_best_groups(settings, ranks, experts);
  for (int i = 0; i < chosen; i++) total += shares[i] = score(routes[i] = take_best(ranks, experts));
  if (!settings.normalized) {
    total = settings.sigmoid ? 1 : 0;
    for (int i = 0; i < experts && !settings.sigmoid; i++) total += score(i);
  }
  for (int i = 0; i < chosen; i++) {
    shares[i] *= settings.factor / total * (settings.gains ? settings.gains[int(routes[i])] : 1);
  }
}

void run_mlp(const Pass& pass, const Operation& operation) {
  const Experts& settings = settings_of<Experts>(operation);
  const Rows &from = operation.inputs[0], &to = operation.output;
  run_mlps(pass.engine, {{settings.mlps, pass.row(from, 0), from.stride, pass.count(), {pass.row(to, 0), to.stride}}},
           settings.activation);
}

void run_experts(const Pass& pass, const Operation& operation) {
  const Experts& experts = settings_of<Experts>(operation);
  const Rows &from = operation.inputs[0], &routes = operation.inputs[1];
  const int hidden = from.width, tokens = pass.count(), each = routes.width / 2, count = tokens * each;
  const int64_t stride = odd_stride(hidden);
  const auto expert_of = [&](int route) { return int(pass.row(routes, route / each)[route % each]); };
  // Each expert's tokens are gathered into adjacent rows, which its outputs then replace. One token is read in place.
  std::vector<int> starts(experts.count + 1), rows(count);
  for (int i = 0; i < count; i++) starts[expert_of(i) + 1]++;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  float* routed = pass.engine.routed.room(count * stride);
  std::vector<Work> works;
  for (int number = 0; number < experts.count; number++) {
    float* own = routed + starts[number] * stride;
    if (const int size = starts[number + 1] - starts[number]) {
      const bool alone = tokens == 1;
      works.push_back(
          {loaded(experts, number), alone ? pass.row(from, 0) : own, alone ? 0 : stride, size, {own, stride}});
    }
  }
  for (int i = 0; i < count; i++) rows[i] = starts[expert_of(i)]++;
  pass.engine.pool.run(tokens > 1 ? count : 0, 32, [&](int begin, int end) {
    for (int i = begin; i < end; i++) std::copy_n(pass.row(from, i / each), hidden, routed + rows[i] * stride);
  });
  run_mlps(pass.engine, works, experts.activation);
  pass.engine.pool.run(tokens, 4, [&](int begin, int end) {
    for (int token = begin; token < end; token++) {
      float* sums = pass.row(operation.output, token);
      std::fill_n(sums, hidden, 0);
      for (int i = 0; i < each; i++) {
        const float *output = routed + rows[token * each + i] * stride, share = pass.row(routes, token)[each + i];
        for (int column = 0; column < hidden; column++) sums[column] += share * output[column];
      }
    }
  });
}

}  // namespace quantui
