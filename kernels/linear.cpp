// Shares matrix products among the threads.
#include <algorithm>

#include "engine.h"

namespace quantui {

Inputs prepare(Engine& engine, const float* values, int tokens, std::initializer_list<const Matrix*> readers) {
  Inputs inputs = {values, tokens, (*readers.begin())->columns, 0, nullptr};
  for (const Matrix* reader : readers) {
    if (is_integer(*reader) && inputs.block_columns != 32) inputs.block_columns = std::min(reader->group, 64);
  }
  if (!inputs.block_columns) return inputs;
  const size_t bytes = size_t(tokens) * (inputs.columns / 32) * sizeof(Block<32>);
  if (engine.blocks.size() < bytes) engine.blocks.resize(bytes);
  inputs.blocks = engine.blocks.data();
  engine.pool.run(tokens, 10, [&](int begin, int end) {
    for (int token = begin; token < end; token++) engine.path.quantize(inputs, token);
  });
  return inputs;
}

int panel_grain(const Matrix& matrix, int tokens) {
  if (!is_integer(matrix)) return 4;
  constexpr int kStreamBytes = 32 << 10;  // Shorter streams end before prefetching pays.
  return tokens > 8 ? 1 : std::max<int>(1, kStreamBytes / panel_bytes(matrix));
}

void multiply(Engine& engine, const Inputs& inputs, std::initializer_list<Product> products) {
  int panels = 0;
  for (const Product& product : products) panels += panel_count(product.matrix);
  engine.pool.run(panels, panel_grain(products.begin()->matrix, inputs.tokens), [&](int begin, int end) {
    for (const auto& [matrix, outputs] : products) {
      const int count = panel_count(matrix);
      if (begin < count && end > 0)
        engine.path.multiply(matrix, inputs, outputs, std::max(begin, 0), lesser(end, count));
      begin -= count;
      end -= count;
    }
  });
}

void linear(Engine& engine, const Matrix& matrix, const float* values, int tokens, const Outputs& outputs) {
  multiply(engine, prepare(engine, values, tokens, {&matrix}), {{matrix, outputs}});
}

}  // namespace quantui
