#pragma once

#include <initializer_list>
#include <vector>

#include "path.h"
#include "pool.h"

namespace quantui {

// A path, its threads and its working memory. Weights and caches belong to the caller.
struct Engine {
  Engine(const Path& path, int threads) : path(path), pool(threads) {}

  const Path& path;
  Pool pool;
  std::vector<uint8_t> blocks;
  std::vector<float> stream, normed, queries, keys, values, mixed, gates, ups, turns;
};

// pack.cpp. `words` holds each row's codes as a little-endian bit stream; `scales` and `zeros` are [rows][groups].
void pack_codes(Engine&, const Matrix&, const uint8_t* words, int bits, const float* scales, const uint8_t* zeros);
// Copies the table into a float matrix of its own type, or rounds it into a symmetric integer one.
void pack_floats(Engine&, const Matrix&, const Table&);

// linear.cpp
struct Product {
  const Matrix& matrix;
  Outputs outputs;
};
// Rounds the activations as `readers` need them. The result lasts until the next call.
Inputs prepare(Engine&, const float* values, int tokens, std::initializer_list<const Matrix*> readers);
// The fewest panels worth handing to a thread.
int panel_grain(const Matrix&, int tokens);
// Any number of matrices that read the same activations, as one piece of work.
void multiply(Engine&, const Inputs&, std::initializer_list<Product>);
void linear(Engine&, const Matrix&, const float* values, int tokens, const Outputs&);

// head.cpp
void score(Engine&, const Network&, const float* states, int tokens, float* logits);

// decoder.cpp. Runs `tokens` from `position` on, and writes the logits of the last `outputs` of them.
void decode(Engine&, const Network&, const Cache&, int position, const int* tokens, int count, float* logits,
            int outputs);

// selftest.cpp. The first kernel that disagrees with plain code, or null.
const char* failing_kernel(const Path&);

}  // namespace quantui
