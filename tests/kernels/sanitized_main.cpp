// Decodes with awkward shapes. Every buffer has its exact size, so that a sanitizer sees any step outside one.
#include <cmath>
#include <cstdio>
#include <deque>

#include "engine.h"

using namespace quantui;

static bool decodes(Element element, int hidden, int head_dim, int intermediate) {
  constexpr int kVocab = 2101, kHeads = 4, kContext = 70;
  Engine engine(kAvx2Path, 3);
  std::deque<std::vector<float>> tables;
  std::deque<std::vector<uint8_t>> packed;
  const auto floats = [&](int count) {
    std::vector<float>& values = tables.emplace_back(count);
    for (int i = 0; i < count; i++) values[i] = std::sin(float(i) * i) / 4;
    return values.data();
  };
  const auto table = [&](int count) { return Table{reinterpret_cast<uint8_t*>(floats(count)), Element::kFloat32}; };
  const auto matrix = [&](int rows, int columns) {
    Matrix made = {nullptr, floats(rows), element, rows, columns, columns % 64 ? 32 : 64, rows % 3 == 0, rows % 2 == 1};
    made.data = packed.emplace_back(matrix_bytes(made)).data();
    pack_floats(engine, made, table(rows * columns));
    return made;
  };
  const int queries = kHeads * head_dim;
  const Layer layer = {matrix(queries, hidden),
                       matrix(head_dim, hidden),
                       matrix(head_dim, hidden),
                       matrix(hidden, queries),
                       matrix(intermediate, hidden),
                       matrix(intermediate, hidden),
                       matrix(hidden, intermediate),
                       floats(hidden),
                       floats(hidden),
                       floats(head_dim),
                       floats(head_dim),
                       9};
  const Layer layers[] = {layer, layer};
  const Network network = {layers,
                           2,
                           hidden,
                           kHeads,
                           1,
                           head_dim,
                           1e-5f,
                           1,
                           floats(head_dim / 2),
                           floats(hidden),
                           table(kVocab * hidden),
                           table(kVocab * hidden),
                           matrix(kVocab, hidden)};
  std::vector<uint8_t> pages(2 * head_cache_bytes(head_dim, kContext));
  int position = 0;
  for (const auto [count, outputs] : {std::pair{1, 1}, {47, 0}, {21, 7}, {1, 1}}) {
    const std::vector<int> tokens(count, kVocab - 1);
    std::vector<float> logits(outputs * kVocab, NAN);
    decode(engine, network, {pages.data(), kContext}, position, tokens.data(), count, logits.data(), outputs);
    position += count;
    for (float logit : logits) {
      if (!std::isfinite(logit)) return false;
    }
  }
  return true;
}

int main() {
  const bool passed = !failing_kernel(kAvx2Path) && decodes(Element::kInt4, 96, 24, 1088) &&
                      decodes(Element::kInt8, 64, kMaxHeadDim, 160) && decodes(Element::kFloat32, 37, 10, 53);
  puts(passed ? "passed" : "failed");
}
