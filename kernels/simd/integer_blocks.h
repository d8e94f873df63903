// The activations' side of an integer product, rounded to int8.
//
// Activation blocks lie as [tile of tokens][block][token], which is the order in which a tile reads them.

template <int Columns>
void quantize_token(const Inputs& inputs, int token) {
  static constexpr float kFirstPairs[kLanes] = {1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0};
  const int blocks = inputs.columns / Columns, tile = token - token % kIntegerTile;
  const int width = lesser(kIntegerTile, inputs.tokens - tile);
  Block<Columns>* first = static_cast<Block<Columns>*>(inputs.blocks) + int64_t{tile} * blocks + (token - tile);
  for (int b = 0; b < blocks; b++) {
    const float* values = inputs.values + token * inputs.stride + b * Columns;
    Block<Columns>& block = first[b * width];
    const float scale = largest_magnitude(values, Columns) / 127;
    const Floats factor = splat(inverse(scale));
    Floats rounded[Columns / kLanes], sums = splat(0);
    for (int i = 0; i < Columns / kLanes; i++) {
      rounded[i] = multiply_add(load(values + i * kLanes), factor, splat(kRounder)) - splat(kRounder);
      store_int8(block.codes + i * kLanes, rounded[i]);
      sums = sums + rounded[i];
    }
    const float total = lane_sum(sums), pairs = lane_sum(sums * load(kFirstPairs));
    const bool finite = total == total;  // If not, the scale carries that to the outputs.
    const auto start = [=](float all, float first_pairs) {
      return finite ? block_start(int(first_pairs), int(all - first_pairs)) : 0;
    };
    block.start = start(total, pairs);
    block.scale = finite ? scale : total;
    block.total = total * scale;
    if constexpr (Columns == 32) {
      const float half = lane_sum(rounded[0]), half_pairs = lane_sum(rounded[0] * load(kFirstPairs));
      block.half_starts[0] = start(4 * half, 4 * half_pairs);
      block.half_starts[1] = start(4 * (total - half), 4 * (pairs - half_pairs));
      block.first_total = half * scale;
    }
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

// `=` may copy in pieces, through the stack.
QUANTUI_INLINE void assign(Floats& to, Floats value) { store(reinterpret_cast<float*>(&to), value); }

// Readies the sums for one of a block's `Parts`.
template <int Parts, int Bits, int Columns>
QUANTUI_INLINE void begin_part(Sums<Bits>& sums, const Block<Columns>& block, int part) {
  if constexpr (Parts == 1) sums.begin(block.start, Bits - 4);
  if constexpr (Parts == 2) sums.begin(block.half_starts[part], Bits - 6);
}

// Every kernel adds a part to a total through these two, in this order, so that all give the same bits.
template <int Bits, int Columns>
QUANTUI_INLINE Floats scaled(Floats total, const Sums<Bits>& sums, Floats scales, const Block<Columns>& block) {
  return multiply_add(sums.finish(), scales * splat(block.scale), total);
}

template <int Parts, int Columns>
QUANTUI_INLINE Floats shifted(Floats total, Floats shifts, const Block<Columns>& block, int part) {
  if constexpr (Parts == 2) {
    return multiply_add(shifts, splat(part ? block.total - block.first_total : block.first_total), total);
  } else {
    return multiply_add(shifts, splat(block.total), total);
  }
}
