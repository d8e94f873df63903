// The output head. A rounded copy scores every token, and the exact rows then rescore the likeliest.
#include <algorithm>

#include "engine.h"

namespace quantui {
namespace {

constexpr int kRescored = 128;

// Writes the indices of the highest `kRescored` logits, or of all if there are fewer, and returns how many.
int leading(const float* logits, int vocab, int (&indices)[2 * kRescored]) {
  int count = 0;
  float floor = -__builtin_inff();
  const auto keep_highest = [&] {
    std::nth_element(indices, indices + kRescored - 1, indices + count,
                     [&](int a, int b) { return logits[a] > logits[b]; });
    floor = logits[indices[kRescored - 1]];
    count = kRescored;
  };
  for (int token = 0; token < vocab; token++) {
    if (!(logits[token] > floor)) continue;
    indices[count++] = token;
    if (count == 2 * kRescored) keep_highest();
  }
  if (count > kRescored) keep_highest();
  return count;
}

}  // namespace

void score(Engine& engine, const Network& network, const float* states, int tokens, float* logits) {
  linear(engine, network.head, states, tokens, {logits, false});
  if (!network.exact_head.data) return;
  const int64_t vocab = network.head.rows, hidden = network.hidden;
  engine.pool.run(tokens, 1, [&](int begin, int end) {
    for (int token = begin; token < end; token++) {
      float* row = logits + token * vocab;
      int indices[2 * kRescored];
      for (int i = leading(row, vocab, indices); i-- > 0;) {
        row[indices[i]] = engine.path.dot(network.exact_head, indices[i] * hidden, hidden, states + token * hidden);
      }
    }
  });
}

}  // namespace quantui
