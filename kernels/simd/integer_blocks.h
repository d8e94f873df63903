// The two sides of an integer product: activations rounded to int8, and codes read from their strips.
//
// Activation blocks lie as [tile of tokens][block][token], which is the order in which a tile reads them.

template <int Columns>
void quantize_token(const Inputs& inputs, int token) {
  static constexpr float kFirstHalves[kLanes] = {1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0};
  const int blocks = inputs.columns / Columns, tile = token - token % kIntegerTile;
  const int width = lesser(kIntegerTile, inputs.tokens - tile);
  Block<Columns>* first = static_cast<Block<Columns>*>(inputs.blocks) + int64_t{tile} * blocks + (token - tile);
  for (int b = 0; b < blocks; b++) {
    const float* values = inputs.values + token * inputs.stride + b * Columns;
    Block<Columns>& block = first[b * width];
    const float scale = largest_magnitude(values, Columns) / 127;
    const Floats factor = splat(inverse(scale));
    Floats sums = splat(0);
    for (int i = 0; i < Columns; i += kLanes) {
      const Floats rounded = multiply_add(load(values + i), factor, splat(kRounder)) - splat(kRounder);
      store_int8(block.codes + i, rounded);
      sums = sums + rounded;
    }
    const float total = lane_sum(sums), first_halves = lane_sum(sums * load(kFirstHalves));
    const bool finite = total == total;  // If not, the scale carries that to the outputs.
    block.start = finite ? block_start(int(first_halves), int(total - first_halves)) : 0;
    block.scale = finite ? scale : total;
    block.total = total * scale;
  }
}

void quantize(const Inputs& inputs, int token) {
  (inputs.block_columns == 32 ? quantize_token<32> : quantize_token<64>)(inputs, token);
}

QUANTUI_INLINE int32_t four_activations(const int8_t* codes, int step) {
  int32_t four;
  memcpy(&four, codes + 4 * step, sizeof four);
  return four;
}

// Codes are raised to the top of a nibble or a byte, so that two kinds of sum serve every width.
constexpr int raised_bits(int bits) { return bits <= 4 ? 4 : 8; }

// One step's `Width` bits of each code in a plane, moved up to bit `To`.
template <int Width, int To>
QUANTUI_INLINE Bytes plane_bits(const uint8_t* plane, int step) {
  const Bytes bytes = load_bytes(plane + step * Width / 8 * sizeof(Bytes));
  return Width == 8 ? bytes : move_bits(bytes, To - step * Width % 8, ((1 << Width) - 1) << To);
}

// The raised codes of four columns. `step` counts from the start of `strips`.
template <int Bits>
QUANTUI_INLINE Bytes four_codes(const uint8_t* strips, int step) {
  constexpr int kFirst = first_plane_bits(Bits), kSteps = kStripColumns / 4;
  const uint8_t* strip = strips + step / kSteps * Bits * sizeof(Bytes);
  const Bytes upper = plane_bits<kFirst, raised_bits(Bits) - kFirst>(strip, step % kSteps);
  if constexpr (Bits == kFirst) return upper;
  return upper | plane_bits<Bits - kFirst, raised_bits(Bits) - Bits>(strip + kFirst * sizeof(Bytes), step % kSteps);
}

// What one step of a raised code is worth.
template <int Bits>
QUANTUI_INLINE Floats group_scales(const Matrix& matrix, const uint8_t* group) {
  const uint8_t* stored = group + scales_offset(matrix);
  const Floats scales = matrix.wide_scales ? load_as<Element::kFloat32>(stored) : load_float16(stored);
  return Bits == raised_bits(Bits) ? scales : scales * splat(1.f / (1 << (raised_bits(Bits) - Bits)));
}

// Sums are taken about the middle code. This, times the sum of the activations, moves them to the true zero point.
template <int Bits>
QUANTUI_INLINE Floats group_shifts(const Matrix& matrix, const uint8_t* group, Floats scales) {
  const Floats zeros = load_uint8(group + zeros_offset(matrix));
  return multiply_add(zeros, splat(-(1 << (raised_bits(Bits) - Bits))), splat(1 << (raised_bits(Bits) - 1))) * scales;
}
