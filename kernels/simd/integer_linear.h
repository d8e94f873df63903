// int8 activations times 4- or 8-bit panels.
//
// Activation blocks lie as [tile of tokens][block][token], which is the order in which a tile reads them.

constexpr int kStreamLookahead = 2048;  // Bytes.
constexpr int kSlabColumns = 1024;      // Of one panel, unpacked: half of a level 1 cache.
constexpr int kBatchTokens = 180;       // That share an unpacked slab. A whole number of tiles on every path.
static_assert(kBatchTokens % kIntegerTile == 0 && kSlabColumns % kMaxGroup == 0);

template <int Columns>
void quantize_token(const Inputs& inputs, int token) {
  static constexpr float kFirstHalves[kLanes] = {1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0};
  const int blocks = inputs.columns / Columns, tile = token - token % kIntegerTile;
  const int width = lesser(kIntegerTile, inputs.tokens - tile);
  Block<Columns>* first = static_cast<Block<Columns>*>(inputs.blocks) + int64_t{tile} * blocks + (token - tile);
  for (int b = 0; b < blocks; b++) {
    const float* values = inputs.values + int64_t{token} * inputs.columns + b * Columns;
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

QUANTUI_INLINE Floats group_scales(const Matrix& matrix, const uint8_t* group) {
  const uint8_t* scales = group + scales_offset(matrix);
  return matrix.wide_scales ? load_as<Element::kFloat32>(scales) : load_float16(scales);
}

// Sums are taken about the middle code. This, times the sum of the activations, moves them to the true zero point.
template <int Bits>
QUANTUI_INLINE Floats group_shifts(const Matrix& matrix, const uint8_t* group, Floats scales) {
  return (splat(1 << (Bits - 1)) - load_uint8(group + zeros_offset(matrix))) * scales;
}

// One token: bound by memory, so the codes go straight from it to the multipliers.
template <int Bits, int Columns>
void stream_panels(const Matrix& described, const Inputs& inputs, const Outputs& outputs, int first, int end) {
  const Matrix matrix = described;  // A copy, which stores cannot alias.
  const int groups = matrix.columns / matrix.group, blocks_per_group = matrix.group / Columns;
  const uint8_t* group = matrix.data + first * panel_bytes(matrix);
  for (int panel = first; panel < end; panel++) {
    const Block<Columns>* block = static_cast<const Block<Columns>*>(inputs.blocks);
    Floats total = splat(0);
    for (int g = 0; g < groups; g++, group += group_bytes(matrix)) {
      const Floats scales = group_scales(matrix, group);
      const uint8_t* codes = group;
      for (int b = 0; b < blocks_per_group; b++, block++) {
        Sums<Bits> sums;
        sums.begin(block->start);
        QUANTUI_UNROLL for (int step = 0; step < Columns / 4; step += 8 / Bits, codes += kCacheLine) {
          prefetch(codes, kStreamLookahead);
          const Bytes bytes = load_bytes(codes);
          sums.add(Bits == 4 ? low_nibbles(bytes) : bytes, four_activations(block->codes, step));
          if constexpr (Bits == 4) sums.add(high_nibbles(bytes), four_activations(block->codes, step + 1));
        }
        total = multiply_add(sums.finish(), scales * splat(block->scale), total);
        if (matrix.has_zeros)
          total = multiply_add(group_shifts<Bits>(matrix, group, scales), splat(block->total), total);
      }
      prefetch(codes, kStreamLookahead);
    }
    write_panel(matrix, outputs, 0, panel, total);
  }
}

// One block of a panel, with a byte for each code.
template <int Columns>
struct Unpacked {
  Bytes codes[Columns / 4];
  Floats scales, shifts;
};

template <int Bits, int Columns>
void unpack_slab(const Matrix& matrix, const uint8_t* group, int groups, Unpacked<Columns>* block) {
  for (int g = 0; g < groups; g++, group += group_bytes(matrix)) {
    const uint8_t* codes = group;
    for (int b = 0; b < matrix.group / Columns; b++, block++) {
      for (int step = 0; step < Columns / 4; step += 8 / Bits, codes += kCacheLine) {
        const Bytes bytes = load_bytes(codes);
        block->codes[step] = Bits == 4 ? low_nibbles(bytes) : bytes;
        if constexpr (Bits == 4) block->codes[step + 1] = high_nibbles(bytes);
      }
      block->scales = group_scales(matrix, group);
      if (matrix.has_zeros) block->shifts = group_shifts<Bits>(matrix, group, block->scales);
    }
  }
}

template <int Bits, int Columns, int Tokens>
__attribute__((noinline)) void integer_tile(const Unpacked<Columns>* weights, int blocks, bool has_zeros,
                                            const Block<Columns>* inputs, Floats* totals) {
  for (int b = 0; b < blocks; b++, weights++, inputs += Tokens) {
    Sums<Bits> sums[Tokens];
    QUANTUI_UNROLL for (int t = 0; t < Tokens; t++) sums[t].begin(inputs[t].start);
    QUANTUI_UNROLL for (int step = 0; step < Columns / 4; step++) {
      const Bytes codes = weights->codes[step];
      QUANTUI_UNROLL for (int t = 0; t < Tokens; t++) sums[t].add(codes, four_activations(inputs[t].codes, step));
    }
    const Floats scales = weights->scales;
    QUANTUI_UNROLL for (int t = 0; t < Tokens; t++) {
      totals[t] = multiply_add(sums[t].finish(), scales * splat(inputs[t].scale), totals[t]);
    }
    if (!has_zeros) continue;
    for (int t = 0; t < Tokens; t++) totals[t] = multiply_add(weights->shifts, splat(inputs[t].total), totals[t]);
  }
}

// Many tokens: bound by arithmetic, so a slab of the panel is unpacked once for all their tiles.
template <int Bits, int Columns>
void tile_panel(const Matrix& matrix, const Inputs& inputs, int panel, int first_token, int tokens, Floats* totals) {
  Unpacked<Columns> slab[kSlabColumns / Columns];
  const uint8_t* packed = matrix.data + panel * panel_bytes(matrix);
  const Block<Columns>* blocks = static_cast<const Block<Columns>*>(inputs.blocks);
  for (int column = 0; column < matrix.columns; column += kSlabColumns) {
    const int columns = lesser(kSlabColumns, matrix.columns - column), groups = columns / matrix.group;
    unpack_slab<Bits>(matrix, packed, groups, slab);
    packed += groups * group_bytes(matrix);
    // Each tile fetches its share of the next slab, which so arrives while the multipliers are busy.
    const int lines = divide_up(lesser(kSlabColumns, matrix.columns) / matrix.group * group_bytes(matrix), kCacheLine);
    const int share = divide_up(lines, divide_up(tokens, kIntegerTile));
    for (int token = 0, line = 0; token < tokens; token += kIntegerTile) {
      for (const int end = lesser(lines, line + share); line < end; line++) prefetch(packed, line * kCacheLine);
      const int width = lesser(kIntegerTile, tokens - token);
      const auto* tile = blocks + int64_t{first_token + token} * (matrix.columns / Columns) + column / Columns * width;
      with_count<kIntegerTile>(width, [&](auto constant) {
        integer_tile<Bits, Columns, decltype(constant)::value>(slab, columns / Columns, matrix.has_zeros, tile,
                                                               totals + token);
      });
    }
  }
}

template <int Bits, int Columns>
void multiply_codes(const Matrix& matrix, const Inputs& inputs, const Outputs& outputs, int first, int end) {
  if (inputs.tokens == 1) return stream_panels<Bits, Columns>(matrix, inputs, outputs, first, end);
  Floats totals[kBatchTokens];
  for (int token = 0; token < inputs.tokens; token += kBatchTokens) {
    const int tokens = lesser(kBatchTokens, inputs.tokens - token);
    for (int panel = first; panel < end; panel++) {
      for (int t = 0; t < tokens; t++) totals[t] = splat(0);
      tile_panel<Bits, Columns>(matrix, inputs, panel, token, tokens, totals);
      for (int t = 0; t < tokens; t++) write_panel(matrix, outputs, token + t, panel, totals[t]);
    }
  }
}

void multiply_integers(const Matrix& matrix, const Inputs& inputs, const Outputs& outputs, int first, int end) {
  const bool narrow = inputs.block_columns == 32;
  const auto kernel = matrix.element == Element::kInt4 ? (narrow ? multiply_codes<4, 32> : multiply_codes<4, 64>)
                                                       : (narrow ? multiply_codes<8, 32> : multiply_codes<8, 64>);
  kernel(matrix, inputs, outputs, first, end);
}
