// Codes times several tokens. That is bound by arithmetic, so a slab of a panel is unpacked once for all their tiles.

constexpr int kSlabColumns = 1024;                               // Unpacked, half of a level 1 cache.
constexpr int kBatchTokens = 180 / kIntegerTile * kIntegerTile;  // That share an unpacked slab.
static_assert(kSlabColumns % kMaxGroup == 0);

// One block of a panel, with a byte for each code.
template <int Columns>
struct Unpacked {
  Bytes codes[Columns / 4];
  Floats scales, shifts;
};

template <int Columns>
struct Slab {
  alignas(kCacheLine) Unpacked<Columns> weights[kSlabColumns / Columns];
  int blocks;
  bool has_zeros;
  const uint8_t* next;  // The packed slab that follows.
  int next_bytes, fetched_bytes, lines_per_block;

  // A tile calls this after each block, so that the next slab arrives while the multipliers are busy.
  QUANTUI_INLINE void look_ahead() {
    if (fetched_bytes >= next_bytes) return;
    for (int line = 0; line < lines_per_block; line++) prefetch(next, fetched_bytes + line * kCacheLine);
    fetched_bytes += lines_per_block * kCacheLine;
  }
};

template <int Bits, int Columns>
void unpack_slab(const Matrix& described, const uint8_t* group, int groups, Unpacked<Columns>* block) {
  const Matrix matrix = described;
  for (int g = 0; g < groups; g++, group += group_bytes(matrix)) {
    const uint8_t* codes = group;
    for (int b = 0; b < matrix.group / Columns; b++, block++, codes += kPanelRows * Columns * Bits / 8) {
      QUANTUI_UNROLL for (int step = 0; step < Columns / 4; step++) block->codes[step] = four_codes<Bits>(codes, step);
      block->scales = group_scales<Bits>(matrix, group);
      if (matrix.has_zeros) block->shifts = group_shifts<Bits>(matrix, group, block->scales);
    }
  }
}

template <int Bits, int Tokens, int Columns>
__attribute__((noinline)) void fixed_tile(Slab<Columns>& slab, const Block<Columns>* inputs, Floats* totals) {
  const bool has_zeros = slab.has_zeros;
  for (const auto *weights = slab.weights, *end = weights + slab.blocks; weights < end; weights++, inputs += Tokens) {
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
    slab.look_ahead();
    if (!has_zeros) continue;
    for (int t = 0; t < Tokens; t++) totals[t] = multiply_add(weights->shifts, splat(inputs[t].total), totals[t]);
  }
}

template <int Bits, int MostTokens, int Columns>
void vector_tile(Slab<Columns>& slab, const Block<Columns>* inputs, int tokens, Floats* totals) {
  with_count<MostTokens>(tokens, [&](auto count) { fixed_tile<Bits, decltype(count)::value>(slab, inputs, totals); });
}

// Adds a slab times one tile of tokens to their totals. A path with a tile unit brings its own.
template <int Columns>
struct VectorTiles {
  template <int Bits>
  void multiply(Slab<Columns>& slab, const Block<Columns>* inputs, int tokens, Floats* totals) const {
    vector_tile<Bits, kIntegerTile>(slab, inputs, tokens, totals);
  }
};

template <int Columns, class Tiles>
void tile_panel(const Tiles& tiles, const Matrix& matrix, const Inputs& inputs, int panel, int first_token, int tokens,
                Floats* totals) {
  const auto unpack = with_bits(matrix.bits, [](auto bits) { return &unpack_slab<decltype(bits)::value, Columns>; });
  const Block<Columns>* blocks = static_cast<const Block<Columns>*>(inputs.blocks);
  Slab<Columns> slab;
  slab.has_zeros = matrix.has_zeros;
  slab.next = matrix.data + panel * panel_bytes(matrix);
  for (int column = 0; column < matrix.columns; column += kSlabColumns) {
    const int columns = lesser(kSlabColumns, matrix.columns - column), groups = columns / matrix.group;
    const int rest = matrix.columns - column - columns;
    unpack(matrix, slab.next, groups, slab.weights);
    slab.blocks = columns / Columns;
    slab.next += groups * group_bytes(matrix);
    slab.next_bytes = lesser(kSlabColumns, rest ? rest : matrix.columns) / matrix.group * group_bytes(matrix);
    slab.fetched_bytes = 0;
    slab.lines_per_block = divide_up(slab.next_bytes, kCacheLine * slab.blocks * divide_up(tokens, kIntegerTile));
    for (int token = 0; token < tokens; token += kIntegerTile) {
      const int width = lesser(kIntegerTile, tokens - token);
      const auto* tile = blocks + int64_t{first_token + token} * (matrix.columns / Columns) + column / Columns * width;
      if (raised_bits(matrix.bits) == 4) {
        tiles.template multiply<4>(slab, tile, width, totals + token);
      } else {
        tiles.template multiply<8>(slab, tile, width, totals + token);
      }
    }
  }
}

template <int Columns, class Tiles>
void multiply_tiles(const Matrix& matrix, const Inputs& inputs, const Outputs& outputs, int first, int end) {
  const Tiles tiles{};
  Floats totals[kBatchTokens];
  for (int token = 0; token < inputs.tokens; token += kBatchTokens) {
    const int tokens = lesser(kBatchTokens, inputs.tokens - token);
    for (int panel = first; panel < end; panel++) {
      for (int t = 0; t < tokens; t++) totals[t] = splat(0);
      tile_panel<Columns>(tiles, matrix, inputs, panel, token, tokens, totals);
      for (int t = 0; t < tokens; t++) write_panel(matrix, outputs, token + t, panel, totals[t]);
    }
  }
}
