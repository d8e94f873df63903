// The output head. A rounded copy scores every token, and the exact rows then rescore the likeliest.
#include <algorithm>

#include "engine.h"

namespace quantui {
namespace {

// A confident prediction has few tokens within the margin of its best, so it pays for few rows.
constexpr int kMostRescored = 1024;
constexpr float kMargin = 14;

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
  for (int token = 0; token < vocab; token++) {
    if (!(logits[token] > floor)) continue;
    floor = std::max(floor, logits[token] - kMargin);
    indices[count++] = token;
    if (count == 2 * kMostRescored) prune();
  }
  prune();
  return count;
}

}  // namespace

void score(Engine& engine, const Network& network, const float* states, int tokens, float* logits) {
  linear(engine, network.head, states, tokens, {logits, false});
  const Table& exact = network.exact_head;
  if (!exact.data) return;
  const int64_t vocab = network.head.rows, hidden = network.hidden, row_bytes = hidden * float_bytes(exact.element);
  for (int token = 0; token < tokens; token++, logits += vocab, states += hidden) {
    int indices[2 * kMostRescored];
    engine.pool.run(leading(logits, vocab, indices), 16, [&](int begin, int end) {
      for (int i = begin; i < end; i++) {
        const uint8_t* next = exact.data + indices[lesser(i + 1, end - 1)] * row_bytes;
        for (int64_t at = 0; at < row_bytes; at += 64) __builtin_prefetch(next + at);
        logits[indices[i]] = engine.path.dot(exact, indices[i] * hidden, hidden, states);
      }
    });
  }
}

}  // namespace quantui
