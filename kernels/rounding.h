#pragma once

#include "engine.h"

namespace quantui {

// Floats to round to uniform integers. Groups lie end to end in every array, so rows do not matter.
struct Rounding {
  const uint8_t* weights;
  uint8_t* words;  // The codes, as a little-endian bit stream.
  float* scales;   // NaN for a group that is not finite.
  uint8_t* zeros;  // Null for a symmetric grid.
  int64_t groups;
  Element element;
  int bits, group;
};

// Any number of matrices as one piece of work. It gives the same bits as quantui/methods/grid.py.
void round_to_nearest(Engine&, const Rounding* matrices, int count);

}  // namespace quantui
