// Shares matrix products among the threads.
#include <algorithm>
#include <tuple>

#include "engine.h"

namespace quantui {
namespace {

constexpr int kStreamBytes = 32 << 10;  // Shorter streams end before prefetching pays.
constexpr int kMostStreamedTokens = 16;
constexpr int kGatedPanels = 4;

// Shares out the items of `count` lists as one range, and calls `body(list, first, end)` on each piece.
template <class Size, class Body>
void run_lists(Pool& pool, int count, int grain, Size size, Body body) {
  int total = 0;
  for (int list = 0; list < count; list++) total += size(list);
  pool.run(total, grain, [&](int begin, int end) {
    for (int list = 0; end > 0; list++) {
      const int items = size(list);
      if (begin < items) body(list, std::max(begin, 0), lesser(end, items));
      begin -= items;
      end -= items;
    }
  });
}

// The fewest panels worth handing to a thread.
int panel_grain(const Matrix& matrix, int tokens) {
  if (!is_integer(matrix) || tokens <= kFewTokens) return 4;  // These kernels read up to four panels side by side.
  // Tiles take up to two.
  return tokens > kMostStreamedTokens ? 2 : 2 * std::max<int>(1, kStreamBytes / 2 / panel_bytes(matrix));
}

int64_t block_floats(const Inputs& inputs) {
  return inputs.block_columns ? inputs.tokens * (inputs.columns / 32 * sizeof(Block<32>) / sizeof(float)) : 0;
}

void multiply_panels(const Path& path, const Product& product, int first, int end) {
  const auto& [matrix, inputs, outputs, gate] = product;
  if (!gate) return path.multiply(*matrix, *inputs, outputs, first, end);
  // Many tokens' gates must be used while they are still in the cache.
  const int step = inputs->tokens > kMostStreamedTokens ? kGatedPanels : end - first;
  for (; first < end; first += step) {
    path.multiply(*gate, *inputs, {outputs.values, outputs.stride}, first, lesser(end, first + step));
    path.multiply(*matrix, *inputs, outputs, first, lesser(end, first + step));
  }
}

}  // namespace

Inputs inputs_for(std::initializer_list<const Matrix*> readers, const float* values, int64_t stride, int tokens) {
  Inputs inputs = {values, stride, tokens, (*readers.begin())->columns, 0, nullptr};
  for (const Matrix* reader : readers) {
    const bool has_sub_blocks = form_of(reader->block_type).scaling != Scaling::kPlain;
    if (is_integer(*reader) && inputs.block_columns != 32) {
      inputs.block_columns = has_sub_blocks ? 32 : std::min(reader->group, 64);
    }
  }
  return inputs;
}

const Inputs* SharedInputs::add(const Inputs& inputs) {
  const auto reading = [](const Inputs& of) { return std::tuple(of.values, of.tokens, of.columns, of.block_columns); };
  if (all_.empty() || reading(all_.back()) != reading(inputs)) all_.push_back(inputs);
  return &all_.back();
}

void round_inputs(Engine& engine, Inputs* inputs, int count) {
  int64_t size = kBlockPadding / sizeof(float);
  for (int i = 0; i < count; i++) size += block_floats(inputs[i]);
  float* blocks = engine.blocks.room(size);
  for (int i = 0; i < count; blocks += block_floats(inputs[i++])) inputs[i].blocks = blocks;
  run_lists(
      engine.pool, count, 4, [&](int i) { return inputs[i].block_columns ? inputs[i].tokens : 0; },
      [&](int i, int first, int end) {
        for (int token = first; token < end; token++) engine.path.quantize(inputs[i], token);
      });
}

void multiply(Engine& engine, const Product* products, int count) {
  run_lists(
      engine.pool, count, panel_grain(*products->matrix, products->inputs->tokens),
      [&](int i) { return panel_count(*products[i].matrix); },
      [&](int i, int first, int end) { multiply_panels(engine.path, products[i], first, end); });
}

void linear(Engine& engine, const Matrix& matrix, const float* values, int tokens, float* outputs) {
  Inputs inputs = inputs_for({&matrix}, values, matrix.columns, tokens);
  round_inputs(engine, &inputs, 1);
  const Product product = {&matrix, &inputs, {outputs, matrix.rows}};
  multiply(engine, &product, 1);
}

}  // namespace quantui
