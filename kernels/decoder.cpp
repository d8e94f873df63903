// Runs a network's operations in order.
#include <algorithm>
#include <cstring>

#include "pass.h"

namespace quantui {
namespace {

void list_tokens(Pass& pass, const std::vector<int>& ends) {
  pass.tokens.clear();
  for (size_t s = 0; s < ends.size(); s++) {
    const Segment& segment = pass.segments[s];
    for (int i = 0; i < segment.count; i++) {
      pass.tokens.push_back({&segment, segment.position + i, ends[s] - segment.count + i});
    }
  }
}

void keep_outputs(Pass& pass, const Network& network, const std::vector<int>& ends) {
  for (Segment& segment : pass.segments) {
    segment.position += segment.count - segment.outputs;
    if (segment.placed) segment.placed += segment.count - segment.outputs;
    segment.count = segment.outputs;
  }
  list_tokens(pass, ends);
  for (const Rows* rows = network.carried; rows < network.carried + network.carried_count; rows++) {
    for (int token = 0; token < pass.count(); token++) {
      memmove(pass.row(*rows, token), pass.row(*rows, pass.tokens[token].index), rows->width * sizeof(float));
    }
  }
}

// A token goes through all of these while its rows are in the cache.
const Operation* run_by_token(const Pass& pass, const Operation* first, const Operation* end) {
  end = std::find_if(first, end, [](const Operation& each) { return each.kind >= Kind::kLinear; });
  pass.engine.pool.run(pass.count(), 4, [&](int begin, int last) {
    for (int token = begin; token < last; token++) {
      for (const Operation* each = first; each < end; each++) run_on_token(pass, *each, token);
    }
  });
  return end;
}

const Operation* run_linears(const Pass& pass, const Operation* first) {
  int count = 1;
  while (settings_of<Linear>(first[count - 1]).with_next) count++;
  SharedInputs inputs(count);
  std::vector<Product> products(count);
  for (int i = 0; i < count; i++) {
    const Matrix& matrix = settings_of<Linear>(first[i]).matrix;
    const Rows &from = first[i].inputs[0], &to = first[i].output;
    const Inputs* own = inputs.add(inputs_for({&matrix}, pass.row(from, 0), from.stride, pass.count()));
    products[i] = {&matrix, own, {pass.row(to, 0), to.stride}};
  }
  inputs.round(pass.engine);
  multiply(pass.engine, products.data(), count);
  return first + count;
}

void run(const Pass& pass, const Operation* next, const Operation* end) {
  while (next < end && pass.count()) {
    switch (next->kind) {
      case Kind::kLinear:
        next = run_linears(pass, next);
        break;
      case Kind::kMlp:
        run_mlp(pass, *next++);
        break;
      case Kind::kExperts:
        run_experts(pass, *next++);
        break;
      case Kind::kAttend:
        attend(pass, *next++);
        break;
      case Kind::kConvolve:
        convolve(pass, *next++);
        break;
      case Kind::kRecur:
        recur(pass, *next++);
        break;
      default:
        next = run_by_token(pass, next, end);
    }
  }
}

}  // namespace

void decode(Engine& engine, const Network& network, const Segment* segments, int count, const int* tokens,
            const float* given, float* states) {
  Pass pass = {engine, tokens, given, {segments, segments + count}, {}, nullptr, 0};
  std::vector<int> ends;
  for (const Segment& segment : pass.segments) ends.push_back(pass.room += segment.count);
  pass.workspace = engine.workspace.room(int64_t{network.workspace} * pass.room);
  list_tokens(pass, ends);
  const Operation *first = network.operations, *end = first + network.count;
  run(pass, first, first + network.narrowing);
  keep_outputs(pass, network, ends);
  run(pass, first + network.narrowing, end);
  const Rows& last = end[-1].output;
  for (int token = 0; token < pass.count(); token++) {
    std::copy_n(pass.row(last, token), last.width, states + int64_t{token} * last.width);
  }
}

}  // namespace quantui
