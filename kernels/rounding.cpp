// Plain rounding in one pass, from a checkpoint's floats to packed codes. Reading them takes about as long as the
// arithmetic, so the four lanes that every CPU has are enough.
#include "rounding.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace quantui {
namespace {
namespace nearest {

using Four = float __attribute__((vector_size(16)));
using FourInts = int32_t __attribute__((vector_size(16)));

constexpr int kRunWeights = 2048;                                  // Widened at once, within the first-level cache.
constexpr int kPieceGroups = 512;                                  // The least that a thread takes.
constexpr float kSmallestScale = 0x1p-14f, kLargestScale = 65024;  // As in quantui/core/scheme.py.
constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in a float's low bits.

Four splat(float value) { return Four{value, value, value, value}; }
Four lower(Four a, Four b) { return a < b ? a : b; }
Four higher(Four a, Four b) { return a > b ? a : b; }

Four load(const float* from) {
  Four values;
  memcpy(&values, from, sizeof values);
  return values;
}

// To 7 significant bits, and never zero.
float storable(float scale) {
  float magnitude = std::clamp(std::fabs(scale), kSmallestScale, kLargestScale);
  uint32_t bits;
  memcpy(&bits, &magnitude, sizeof bits);
  bits = (bits + (1u << 16)) & -(1u << 17);
  memcpy(&magnitude, &bits, sizeof bits);
  return std::copysign(magnitude, scale);
}

struct Grid {
  float scale;
  int zero;
};

Grid fit(const float* values, int count, int bits, bool symmetric) {
  Four lows = splat(0), highs = splat(0);
  FourInts damage = {};
  for (int i = 0; i < count; i += 8) {
    const Four first = load(values + i), second = load(values + i + 4);
    lows = lower(lower(first, second), lows);
    highs = higher(higher(first, second), highs);
    damage |= FourInts(first - first) | FourInts(second - second);  // Zero unless one is NaN or infinite.
  }
  if (damage[0] | damage[1] | damage[2] | damage[3]) return {NAN, 0};
  const float low = std::min({lows[0], lows[1], lows[2], lows[3]});
  const float high = std::max({highs[0], highs[1], highs[2], highs[3]});
  const int middle = 1 << (bits - 1);
  const float top = 2 * middle - 1;
  if (symmetric) return {storable((high > -low ? high : low) / -middle), middle};
  const float scale = storable((high - low) / top);
  return {scale, int(std::min(-low / scale, top) + kRounder - kRounder)};
}

void encode(const float* values, int count, int bits, Grid grid, int32_t* codes) {
  const Four scale = splat(grid.scale), least = splat(-grid.zero), most = splat((1 << bits) - 1 - grid.zero);
  for (int i = 0; i < count; i += 4) {
    const Four held = lower(higher(load(values + i) / scale, least), most);
    const FourInts some = FourInts(held + splat(kRounder)) + grid.zero;
    memcpy(codes + i, &some, sizeof some);
  }
}

// From each code's low byte. Eight codes fill exactly `Bits` bytes.
template <int Bits>
void pack(const int32_t* codes, int count, uint8_t* words) {
  uint8_t bytes[kRunWeights];
  for (int i = 0; i < count; i++) bytes[i] = uint8_t(codes[i]);
  if constexpr (8 % Bits == 0) {
    for (int i = 0; i < count / 8 * Bits; i++) {
      uint8_t byte = 0;
      for (int place = 0; place < 8 / Bits; place++) byte |= bytes[i * (8 / Bits) + place] << place * Bits;
      words[i] = byte;
    }
  } else {
    for (int i = 0; i < count / 8; i++) {
      uint64_t stream = 0;
      for (int place = 0; place < 8; place++) stream |= uint64_t{bytes[8 * i + place]} << place * Bits;
      memcpy(words + i * Bits, &stream, Bits);
    }
  }
}

void round_groups(const Path& path, const Rounding& matrix, int64_t begin, int64_t end) {
  alignas(64) float values[kRunWeights];
  alignas(64) int32_t codes[kRunWeights];
  Grid grids[kRunWeights / kStripColumns];
  const int size = matrix.group, step = kRunWeights / size;
  for (int64_t first = begin; first < end; first += step) {
    const int groups = int(std::min<int64_t>(step, end - first)), count = groups * size;
    path.widen(matrix.element, matrix.weights + first * size * float_bytes(matrix.element), count, values);
    for (int g = 0; g < groups; g++) grids[g] = fit(values + g * size, size, matrix.bits, !matrix.zeros);
    for (int g = 0; g < groups; g++) {
      encode(values + g * size, size, matrix.bits, grids[g], codes + g * size);
      matrix.scales[first + g] = grids[g].scale;
      if (matrix.zeros) matrix.zeros[first + g] = uint8_t(grids[g].zero);
    }
    uint8_t* words = matrix.words + first * size / 8 * matrix.bits;
    with_bits(matrix.bits, [&](auto bits) { pack<decltype(bits)::value>(codes, count, words); });
  }
}

}  // namespace nearest
}  // namespace

void round_to_nearest(Engine& engine, const Rounding* matrices, int count) {
  using nearest::kPieceGroups, nearest::round_groups;
  std::vector<int> starts{0};  // Each matrix's first piece.
  for (int i = 0; i < count; i++) {
    starts.push_back(starts.back() + int((matrices[i].groups + kPieceGroups - 1) / kPieceGroups));
  }
  engine.pool.run(starts.back(), 1, [&](int begin, int end) {
    for (int piece = begin; piece < end; piece++) {
      const auto number = std::upper_bound(starts.begin(), starts.end(), piece) - starts.begin() - 1;
      const int64_t first = int64_t{piece - starts[number]} * kPieceGroups;
      round_groups(engine.path, matrices[number], first, std::min(first + kPieceGroups, matrices[number].groups));
    }
  });
}

}  // namespace quantui
