// A layer's gated MLP, or its mixture of experts.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "engine.h"

namespace quantui {
namespace {

// One MLP and the tokens that it takes, whose rows lie end to end.
struct Work {
  const Mlp* mlp;
  const float* inputs;
  int tokens;
  float* outputs;
};

// Each step is one piece of work for all the MLPs together, since a single expert is too small to share out.
void run_mlps(Engine& engine, const std::vector<Work>& works, Merge merge) {
  // Rows a power of two apart would all compete for the same few cache lines.
  const auto stride = [](const Work& work) { return int64_t{panel_count(work.mlp->up) | 1} * kPanelRows; };
  const int count = works.size();
  int64_t size = 0;
  for (const Work& work : works) size += work.tokens * stride(work);
  float* inner = engine.inner.room(size);
  std::vector<Inputs> outer_inputs(count), inner_inputs(count);
  std::vector<Product> ups(count), downs(count);
  for (int i = 0; i < count; i++) {
    const auto& [mlp, inputs, tokens, outputs] = works[i];
    outer_inputs[i] = inputs_for({&mlp->gate, &mlp->up}, inputs, mlp->up.columns, tokens);
    ups[i] = {&mlp->up, &outer_inputs[i], {inner, stride(works[i]), Merge::kReplace}, &mlp->gate};
    inner_inputs[i] = inputs_for({&mlp->down}, inner, stride(works[i]), tokens);
    downs[i] = {&mlp->down, &inner_inputs[i], {outputs, mlp->down.rows, merge}};
    inner += tokens * stride(works[i]);
  }
  round_inputs(engine, outer_inputs.data(), count);
  multiply(engine, ups.data(), count);
  round_inputs(engine, inner_inputs.data(), count);
  multiply(engine, downs.data(), count);
}

struct Route {
  int expert;
  float share;
};

// One token's experts, best first. `scores` is used up.
void choose_experts(const Network& network, float* scores, int experts, Route* routes) {
  const float peak = *std::max_element(scores, scores + experts);
  float total = 0, chosen = 0;
  for (int i = 0; i < experts; i++) total += scores[i] = std::exp(scores[i] - peak);
  for (int i = 0; i < network.experts_per_token; i++) {
    float* best = std::max_element(scores, scores + experts);
    routes[i] = {int(best - scores), *best};
    chosen += *best;
    *best = -1;
  }
  for (int i = 0; i < network.experts_per_token; i++) routes[i].share /= network.normalize_shares ? chosen : total;
}

// [token][route]. A shared expert is every token's last route, and is numbered after the others.
std::vector<Route> route(Engine& engine, const Network& network, const Layer& layer, const float* normed, int tokens) {
  const int experts = layer.router.rows, each = network.experts_per_token + (layer.mlp.up.rows > 0);
  std::vector<Route> routes(tokens * each, {experts, 1});
  float* scores = engine.routes.room(int64_t{tokens} * experts);
  linear(engine, layer.router, normed, tokens, scores);
  engine.pool.run(tokens, 8, [&](int begin, int end) {
    for (int t = begin; t < end; t++) choose_experts(network, scores + t * experts, experts, &routes[t * each]);
  });
  if (layer.shared_gate.rows) {
    linear(engine, layer.shared_gate, normed, tokens, scores);
    for (int t = 0; t < tokens; t++) routes[t * each + each - 1].share = 1 / (1 + std::exp(-scores[t]));
  }
  return routes;
}

const Mlp* loaded_expert(const Network& network, const Layer& layer, int expert) {
  const Mlp* mlp = &layer.experts[expert];
  if (!mlp->down.rows) network.load_expert(&layer - network.layers, expert);
  if (!mlp->down.rows) throw std::runtime_error("An expert could not be loaded.");
  return mlp;
}

void mix_experts(Engine& engine, const Network& network, const Layer& layer, const float* normed, int tokens,
                 float* stream) {
  const std::vector<Route> routes = route(engine, network, layer, normed, tokens);
  const int64_t hidden = network.hidden;
  const int experts = layer.router.rows, each = routes.size() / tokens;
  // Each expert's tokens are gathered into adjacent rows, which its outputs then replace.
  std::vector<int> starts(experts + 2), rows(routes.size());
  for (const Route& route : routes) starts[route.expert + 1]++;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  float* routed = engine.routed.room(routes.size() * hidden);
  std::vector<Work> works;
  for (int expert = 0; expert <= experts; expert++) {
    float* own = routed + starts[expert] * hidden;
    const int count = starts[expert + 1] - starts[expert];
    if (count)
      works.push_back({expert < experts ? loaded_expert(network, layer, expert) : &layer.mlp, own, count, own});
  }
  for (size_t i = 0; i < routes.size(); i++) rows[i] = starts[routes[i].expert]++;
  engine.pool.run(routes.size(), 32, [&](int begin, int end) {
    for (int i = begin; i < end; i++) std::copy_n(normed + i / each * hidden, hidden, routed + rows[i] * hidden);
  });
  run_mlps(engine, works, Merge::kReplace);
  engine.pool.run(tokens, 4, [&](int begin, int end) {
    for (int i = begin * each; i < end * each; i++) {
      const float *output = routed + rows[i] * hidden, share = routes[i].share;
      float* sum = stream + i / each * hidden;
      for (int column = 0; column < hidden; column++) sum[column] += share * output[column];
    }
  });
}

}  // namespace

void feed_forward(Engine& engine, const Network& network, const Layer& layer, const float* normed, int tokens,
                  float* stream) {
  if (layer.router.rows) return mix_experts(engine, network, layer, normed, tokens, stream);
  run_mlps(engine, {{&layer.mlp, normed, tokens, stream}}, Merge::kAdd);
}

}  // namespace quantui
