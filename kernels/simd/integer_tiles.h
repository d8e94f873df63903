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
  const Matrix* matrix;
  const uint8_t *packed, *next;  // This slab, and the one that follows.
  int next_bytes, fetched_bytes, lines_per_block;

  // A tile calls this after each block, so that the next slab arrives while the multipliers are busy.
  QUANTUI_INLINE void look_ahead() {
    if (fetched_bytes >= next_bytes) return;
    for (int line = 0; line < lines_per_block; line++) prefetch(next, fetched_bytes + line * kCacheLine);
    fetched_bytes += lines_per_block * kCacheLine;
  }
};

// Walks the packed blocks of a slab.
template <int Columns>
class PackedBlocks {
 public:
  PackedBlocks(const Matrix& matrix, const uint8_t* group) : matrix_(matrix), group_(group), codes_(group) {}

  template <int Bits>
  QUANTUI_INLINE Bytes unpack_step(Unpacked<Columns>& block, int step) const {
    const Bytes codes = four_codes<Bits>(codes_, step);
    store_bytes(block.codes + step, codes);  // An assignment would be copied in pieces, through the stack.
    return codes;
  }

  template <int Bits>
  QUANTUI_INLINE void finish(Unpacked<Columns>& block) {
    block.scales = group_scales<Bits>(matrix_, group_);
    if (matrix_.has_zeros) block.shifts = group_shifts<Bits>(matrix_, group_, block.scales);
    codes_ += kPanelRows * Columns * Bits / 8;
    if (codes_ == group_ + scales_offset(matrix_)) codes_ = group_ += group_bytes(matrix_);
  }

 private:
  const Matrix matrix_;  // A copy, which stores cannot alias.
  const uint8_t *group_, *codes_;
};

template <int Bits, int Columns>
__attribute__((noinline)) void unpack_slab(Slab<Columns>& slab) {
  PackedBlocks<Columns> packed(*slab.matrix, slab.packed);
  for (auto *block = slab.weights, *end = block + slab.blocks; block < end; block++) {
    QUANTUI_UNROLL for (int step = 0; step < Columns / 4; step++) packed.template unpack_step<Bits>(*block, step);
    packed.template finish<Bits>(*block);
  }
}

// One that `Unpacks` a slab of 4-bit codes as it goes hides those stores behind its arithmetic.
template <int Bits, int Tokens, bool Unpacks, int Columns>
__attribute__((noinline)) void fixed_tile(Slab<Columns>& slab, const Block<Columns>* inputs, Floats* totals) {
  const bool has_zeros = slab.matrix->has_zeros;
  PackedBlocks<Columns> packed(*slab.matrix, slab.packed);
  for (auto *weights = slab.weights, *end = weights + slab.blocks; weights < end; weights++, inputs += Tokens) {
    Sums<Bits> sums[Tokens];
    QUANTUI_UNROLL for (int t = 0; t < Tokens; t++) sums[t].begin(inputs[t].start);
    QUANTUI_UNROLL for (int step = 0; step < Columns / 4; step++) {
      const Bytes codes = Unpacks ? packed.template unpack_step<Bits>(*weights, step) : weights->codes[step];
      QUANTUI_UNROLL for (int t = 0; t < Tokens; t++) sums[t].add(codes, four_activations(inputs[t].codes, step));
    }
    if constexpr (Unpacks) packed.template finish<Bits>(*weights);
    const Floats scales = weights->scales;
    QUANTUI_UNROLL for (int t = 0; t < Tokens; t++) {
      totals[t] = multiply_add(sums[t].finish(), scales * splat(inputs[t].scale), totals[t]);
    }
    slab.look_ahead();
    if (!has_zeros) continue;
    for (int t = 0; t < Tokens; t++) totals[t] = multiply_add(weights->shifts, splat(inputs[t].total), totals[t]);
  }
}

template <int Bits, int MostTokens, bool Unpacks = false, int Columns>
void vector_tile(Slab<Columns>& slab, const Block<Columns>* inputs, int tokens, Floats* totals) {
  with_count<MostTokens>(tokens, [&](auto n) { fixed_tile<Bits, decltype(n)::value, Unpacks>(slab, inputs, totals); });
}

// Adds a slab times one tile of tokens to their totals. A path with a tile unit brings its own.
template <int Columns>
struct VectorTiles {
  static constexpr int kMostUnpackingTokens = kIntegerTile;

  template <int Bits>
  void multiply(Slab<Columns>& slab, const Block<Columns>* inputs, int tokens, Floats* totals) const {
    vector_tile<Bits, kIntegerTile>(slab, inputs, tokens, totals);
  }
};

template <int Columns, class Tiles>
void multiply_tile(const Tiles& tiles, Slab<Columns>& slab, bool first, const Block<Columns>* inputs, int tokens,
                   Floats* totals) {
  const int bits = slab.matrix->bits;
  if (first && bits == 4 && tokens <= Tiles::kMostUnpackingTokens) {
    return vector_tile<4, Tiles::kMostUnpackingTokens, true>(slab, inputs, tokens, totals);
  }
  if (first) with_bits(bits, [&](auto constant) { unpack_slab<decltype(constant)::value>(slab); });
  if (raised_bits(bits) == 4) return tiles.template multiply<4>(slab, inputs, tokens, totals);
  tiles.template multiply<8>(slab, inputs, tokens, totals);
}

template <int Columns, class Tiles>
void tile_panel(const Tiles& tiles, const Matrix& matrix, const Inputs& inputs, const Outputs& outputs, int panel,
                int first_token, int tokens) {
  Floats totals[kBatchTokens];
  const Block<Columns>* blocks = static_cast<const Block<Columns>*>(inputs.blocks);
  Slab<Columns> slab;
  slab.matrix = &matrix;
  slab.next = matrix.data + panel * panel_bytes(matrix);
  for (int column = 0; column < matrix.columns; column += kSlabColumns) {
    const int columns = lesser(kSlabColumns, matrix.columns - column), rest = matrix.columns - column - columns;
    slab.blocks = columns / Columns;
    slab.packed = slab.next;
    slab.next += columns / matrix.group * group_bytes(matrix);
    slab.next_bytes = lesser(kSlabColumns, rest ? rest : matrix.columns) / matrix.group * group_bytes(matrix);
    slab.fetched_bytes = 0;
    slab.lines_per_block = divide_up(slab.next_bytes, kCacheLine * slab.blocks * divide_up(tokens, kIntegerTile));
    for (int token = 0; token < tokens; token += kIntegerTile) {
      const int width = lesser(kIntegerTile, tokens - token);
      const auto* tile = blocks + int64_t{first_token + token} * (matrix.columns / Columns) + column / Columns * width;
      for (int t = token; t < token + width; t++) {
        if (!column) totals[t] = splat(0);
        if (!rest) prefetch_to_write(outputs.values + (first_token + t) * outputs.stride + panel * kPanelRows);
      }
      multiply_tile(tiles, slab, token == 0, tile, width, totals + token);
      if (rest) continue;
      for (int t = token; t < token + width; t++) write_panel(matrix, outputs, first_token + t, panel, totals[t]);
    }
  }
}

template <int Columns, class Tiles>
void multiply_tiles(const Matrix& matrix, const Inputs& inputs, const Outputs& outputs, int first, int end) {
  const Tiles tiles{};
  for (int token = 0; token < inputs.tokens; token += kBatchTokens) {
    const int tokens = lesser(kBatchTokens, inputs.tokens - token);
    for (int panel = first; panel < end; panel++)
      tile_panel<Columns>(tiles, matrix, inputs, outputs, panel, token, tokens);
  }
}
