// What each instruction set provides. A kernel only computes: it allocates nothing, starts no thread and keeps no
// state. A token's result has the same bits whichever tokens are computed with it.
#pragma once

#include "types.h"

namespace quantui {

// `Columns` activations of one token, rounded to int8.
template <int Columns>
struct Block {
  int8_t codes[Columns];
  int32_t start;  // What the path's integer sums begin from, to cancel the weights' middle code.
  float scale;
  float total;  // The sum of the rounded activations, for zero points.
};

struct Inputs {
  const float* values;  // [tokens][columns]
  int tokens, columns;
  int block_columns;  // 32 or 64, dividing the group of every matrix that reads them; 0 if those are all float.
  void* blocks;       // Filled by `quantize`, in the path's own order.
};

struct Outputs {
  float* values;  // [tokens][matrix rows]
  bool add;       // To what is there.
};

// The queries that share one key head. Row r is head r % group of token r / group.
struct Attention {
  const float* queries;
  float* outputs;
  const uint8_t* pages;
  int token_stride, head_dim, group;
  int position;  // Of the first token.
  int window;
};

// One group of columns to round with GPTQ's feedback, on several grids. A lane is one row of the weight.
struct Sweep {
  const float* targets;  // [size][lanes]
  const float* lower;    // [size][size]
  const float* pivots;   // [size]
  const float* scales;   // [grids][lanes]
  const float* zeros;    // [grids][lanes]
  float* steps;          // [lanes][size]: code - zero, on the best grid.
  int64_t* best;         // [lanes]
  int size, lanes, grids, max_code;
};

struct Path {
  void (*quantize)(const Inputs&, int token);
  void (*multiply)(const Matrix&, const Inputs&, const Outputs&, int first_panel, int end_panel);
  void (*remember)(uint8_t* pages, int head_dim, int position, const float* key, const float* value);
  void (*attend)(const Attention&, int first_row, int end_row);
  int attention_rows;  // How many rows `attend` takes through the cache together.
  void (*normalize)(const float* values, const float* weights, int count, float epsilon, float* outputs);
  void (*gate)(float* gates, const float* ups, int count);  // gates = silu(gates) * ups
  void (*widen)(const Table&, int64_t first, int count, float* outputs);
  float (*dot)(const Table&, int64_t first, int count, const float* values);
  // Rounds a group to signed codes, and returns their scale, which float16 holds exactly.
  float (*round_group)(const float* values, int count, int bits, int8_t* codes);
  void (*sweep)(const Sweep&);
};

extern const Path kAvx2Path, kAvx512Path;

}  // namespace quantui
