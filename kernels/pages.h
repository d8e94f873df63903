// How keys and values lie in the cache. Like types.h, it has only static functions.
//
// A page holds 64 positions of one key head, as panels of float16 or of bytes: the keys with a position per lane, then
// the values with a channel per lane, then a float32 scale for each key and each value. The scales keep any finite
// vector within the element's range. A latent page has one vector for each position, laid out as values are: all of it
// is the key, and its start is the value.
#pragma once

#include "types.h"

namespace quantui {

constexpr int kPagePositions = 64;
constexpr int kMaxHeadDim = 576;

struct PageFormat {
  int key_dim, value_dim;
  bool latent, in_bytes;
};

struct PageLayout {
  int column;  // Bytes in one column of a panel.
  int values, value_panel, key_scales, value_scales, bytes;
};

static inline PageLayout page_layout(const PageFormat& format) {
  const int column = kPanelRows * (format.in_bytes ? 1 : 2), panel = kPagePositions * column;
  if (format.latent) {
    // A position is read across all its panels, which a power of two apart would evict each other.
    const int scales = (panel + 64) * divide_up(format.key_dim, kPanelRows);
    return {column, 0, panel + 64, scales, scales, scales + 4 * kPagePositions};
  }
  const int values = kPagePositions / kPanelRows * format.key_dim * column;
  const int scales = values + panel * divide_up(format.value_dim, kPanelRows);
  return {column, values, panel, scales, scales + 4 * kPagePositions, scales + 8 * kPagePositions};
}

// A Hadamard rotation, which is its own inverse. It spreads a key's few large channels over the others, so that bytes
// keep more of the rest.
static inline void spread_channels(const PageFormat& format, float* channels, int count) {
  const int sizes = format.key_dim | format.value_dim | 128, size = sizes & -sizes;
  for (int half = 1; half < size; half *= 2) {
    for (float* pair = channels; pair < channels + count; pair += 2 * half) {
      for (int i = 0; i < half; i++) {
        const float first = pair[i], second = pair[half + i];
        pair[i] = first + second;
        pair[half + i] = first - second;
      }
    }
  }
  const float factor = 1 / __builtin_sqrtf(size);
  for (int i = 0; i < count; i++) channels[i] *= factor;
}

}  // namespace quantui
