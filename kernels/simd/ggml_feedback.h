// GPTQ's feedback inside a panel of a GGUF type, which both encoders share. Columns are rounded from last to first.

constexpr int kMaxSubBlock = 32;
constexpr float kLargestHalf = 65504;

// NaN gives `lowest`, so the result is always safe to make an integer of.
QUANTUI_INLINE float clamped(float value, float lowest, float highest) {
  return value > lowest ? (value < highest ? value : highest) : lowest;
}

QUANTUI_INLINE float nearest_integer(float value, int lowest, int highest) {
  return (clamped(value, lowest, highest) + kRounder) - kRounder;
}

QUANTUI_INLINE Floats as_half(Floats values) {
  uint8_t halves[2 * kLanes];
  store_float16(halves, min(max(values, splat(-kLargestHalf)), splat(kLargestHalf)));
  return load_float16(halves);
}

// In float16, and no smaller: among the subnormals, the nearest could fall far short.
QUANTUI_INLINE float super_scale(float wanted) {
  return wanted > 0 ? lane_max(as_half(splat(clamped(wanted + 0x1p-25f, 0x1p-24f, kLargestHalf)))) : 0;
}

// The values of `count` columns from `first` that would cancel what earlier errors have `carried` to them.
QUANTUI_INLINE void compensate(const GgmlPanel& panel, int first, int count, const float* weights, const float* carried,
                               float* wanted) {
  float shift[kMaxSubBlock];
  memcpy(shift, carried, count * sizeof(float));
  for (int i = count - 1; i >= 0; i--) {
    const float *shares = panel.lower + (first + i) * panel.size + first, own = shift[i];
    wanted[i] = weights[i] + own;
    for (int j = 0; j < i; j++) shift[j] -= shares[j] * own;
  }
}

// Calls `round(first, wanted)` for each sub-block of a row. It must fill in that sub-block's `values`.
template <class Round>
QUANTUI_INLINE void each_sub_block(const GgmlPanel& panel, int sub_block, int64_t row, Round round) {
  const float *weights = panel.weights + row * panel.size, *values = panel.values + row * panel.size;
  float carried[kMaxPanel] = {}, wanted[kMaxSubBlock], errors[kMaxSubBlock];
  for (int first = panel.size - sub_block; first >= 0; first -= sub_block) {
    compensate(panel, first, sub_block, weights + first, carried + first, wanted);
    round(first, wanted);
    for (int i = 0; i < sub_block; i++) errors[i] = weights[first + i] - values[first + i];
    for (int column = 0; column < first; column += kLanes) {
      const float* shares = panel.lower + first * panel.size + column;
      Floats even = load(carried + column), odd = splat(0);
      for (int i = 0; i < sub_block; i += 2) {
        even = multiply_add(splat(errors[i]), load(shares + i * panel.size), even);
        odd = multiply_add(splat(errors[i + 1]), load(shares + (i + 1) * panel.size), odd);
      }
      store(carried + column, even + odd);
    }
  }
}
