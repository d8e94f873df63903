// The data that Python describes to the engine (mirrored in quantui/runtime/library.py), and its layout in memory.
//
// Files built for a vector path include this header, so every function in it is static: of an ordinary inline function
// the linker keeps one copy, perhaps the one with AVX-512 in it.
#pragma once

#include <cstdint>

namespace quantui {

enum class Element : int { kInt4, kInt8, kFloat16, kBfloat16, kFloat32 };

// A matrix is cut into panels of 16 rows, the last one padded with zeros. A vector lane is always a row, so
// activations are broadcast and nothing is summed across lanes.
//
// A float panel is [column][16 rows].
//
// An integer panel is a run of groups, each holding its codes, then 16 scales, then 16 zero points if there are any.
// 8-bit codes lie as [4 columns][16 rows][4 bytes]. 4-bit codes lie as [8 columns][16 rows][4 bytes], with the first
// four columns in the low nibbles. Other widths take the next of these two.
constexpr int kPanelRows = 16;
constexpr int kMaxGroup = 128;

struct Matrix {
  uint8_t* data;
  const float* bias;  // May be null.
  Element element;
  int rows, columns, group;
  bool has_zeros;    // Otherwise every zero point is the middle code.
  bool wide_scales;  // float32 instead of float16.
};

// Floats in plain row order.
struct Table {
  const uint8_t* data;
  Element element;
};

struct Layer {
  Matrix q, k, v, o, gate, up, down;
  const float *attention_norm, *mlp_norm;
  const float *q_norm, *k_norm;  // May be null.
  int window;                    // 0 attends to everything.
};

struct Network {
  const Layer* layers;
  int blocks, hidden, heads, kv_heads, head_dim;
  float norm_epsilon, rope_scale;
  const float *rope_frequencies, *final_norm;
  Table embeddings;
  Table exact_head;  // Null unless `head` is a rounded copy of it.
  Matrix head;
};

// One sequence's keys and values, as [layer][key head][page], zeroed before first use.
//
// A page holds 64 positions as float16 panels: the keys with a position per lane, then the values with a channel per
// lane, then a float32 scale for each key and each value. The scales keep any finite vector within float16's range.
struct Cache {
  uint8_t* data;
  int capacity;
};

constexpr int kPagePositions = 64;
constexpr int kMaxHeadDim = 256;

struct PageLayout {
  int values, key_scales, value_scales, bytes;
};

static inline int lesser(int a, int b) { return a < b ? a : b; }
static inline int divide_up(int a, int b) { return (a + b - 1) / b; }

static inline bool is_integer(const Matrix& m) { return m.element == Element::kInt4 || m.element == Element::kInt8; }
static inline int code_bits(const Matrix& m) { return m.element == Element::kInt4 ? 4 : 8; }
static inline int float_bytes(Element element) { return element == Element::kFloat32 ? 4 : 2; }
static inline int panel_count(const Matrix& m) { return divide_up(m.rows, kPanelRows); }
static inline int scales_offset(const Matrix& m) { return kPanelRows * m.group * code_bits(m) / 8; }
static inline int zeros_offset(const Matrix& m) { return scales_offset(m) + kPanelRows * (m.wide_scales ? 4 : 2); }
static inline int group_bytes(const Matrix& m) { return zeros_offset(m) + (m.has_zeros ? kPanelRows : 0); }

static inline int64_t panel_bytes(const Matrix& m) {
  return is_integer(m) ? int64_t{m.columns / m.group} * group_bytes(m)
                       : int64_t{m.columns} * kPanelRows * float_bytes(m.element);
}

static inline int64_t matrix_bytes(const Matrix& m) { return (panel_count(m) * panel_bytes(m) + 63) / 64 * 64; }

static inline PageLayout page_layout(int head_dim) {
  const int values = 2 * kPagePositions * head_dim;
  const int scales = values + 2 * kPagePositions * kPanelRows * divide_up(head_dim, kPanelRows);
  return {values, scales, scales + 4 * kPagePositions, scales + 8 * kPagePositions};
}

static inline int64_t head_cache_bytes(int head_dim, int capacity) {
  return int64_t{divide_up(capacity, kPagePositions)} * page_layout(head_dim).bytes;
}

}  // namespace quantui
