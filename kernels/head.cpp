// The output head. A rounded copy scores every token, and the exact rows then rescore the likeliest.
#include <algorithm>

#include "engine.h"

namespace quantui {
namespace {

// A confident prediction has few tokens within the margin of its best, so it pays for few rows.
constexpr int kMostRescored = 160;
constexpr float kMargin = 11;
constexpr int kScanned = 32;  // Logits dismissed at once, in a loop that the compiler vectorizes.

struct Leaders {
  int count, indices[2 * kMostRescored];
};

// Writes the indices of the tokens worth rescoring, and returns how many there are.
int leading(const float* logits, int vocab, int (&indices)[2 * kMostRescored]) {
  int count = 0;
  float floor = -__builtin_inff();
  const auto prune = [&] {
    count = std::remove_if(indices, indices + count, [&](int token) { return logits[token] < floor; }) - indices;
    if (count <= kMostRescored) return;
    std::nth_element(indices, indices + kMostRescored - 1, indices + count,
                     [&](int a, int b) { return logits[a] > logits[b]; });
    floor = logits[indices[kMostRescored - 1]];
    count = kMostRescored;
  };
  for (int first = 0; first < vocab; first += kScanned) {
    const int end = lesser(vocab, first + kScanned);
    int above = 0;
    for (int token = first; token < end; token++) above += logits[token] > floor;
    for (int token = first; above && token < end; token++) {
      if (!(logits[token] > floor)) continue;
      floor = std::max(floor, logits[token] - kMargin);
      indices[count++] = token;
      if (count == 2 * kMostRescored) prune();
    }
  }
  prune();
  return count;
}

}  // namespace

void rescore(Engine& engine, const Head& head, const float* state, const int* tokens, int count, float* logits) {
  const int64_t hidden = head.matrix.columns;
  engine.pool.run(count, 8, [&](int begin, int end) {
    for (int i = begin; i < end; i++) logits[i] = table_dot(engine.path, head.exact, tokens[i] * hidden, hidden, state);
  });
}

void score(Engine& engine, const Head& head, const float* states, int tokens, float* logits) {
  if (!head.centre) return linear(engine, head.matrix, states, tokens, logits);
  const int64_t vocab = head.matrix.rows, hidden = head.matrix.columns;
  float* narrowed = engine.mixed.room(tokens * hidden);
  for (int64_t first = 0; first < tokens * hidden; first += hidden) {
    for (int i = 0; i < hidden; i++) narrowed[first + i] = states[first + i] / head.spread[i];
  }
  linear(engine, head.matrix, narrowed, tokens, logits);

  std::vector<Leaders> leaders(tokens);
  engine.pool.run(tokens, 1, [&](int begin, int end) {
    for (int token = begin; token < end; token++) {
      const float common = engine.path.dot(Element::kFloat32, head.centre, hidden, states + token * hidden);
      float* row = logits + token * vocab;
      for (int i = 0; i < vocab; i++) row[i] += common;
      leaders[token].count = leading(row, vocab, leaders[token].indices);
    }
  });
  for (int token = 0; token < tokens; token++, logits += vocab, states += hidden) {
    const auto& [count, indices] = leaders[token];
    float exact[kMostRescored];
    rescore(engine, head, states, indices, count, exact);
    for (int i = 0; i < count; i++) logits[indices[i]] = exact[i];
  }
}

}  // namespace quantui
