// Codes times several tokens. That is bound by arithmetic, so a slab of weights is unpacked once for all their tiles.
//
// A tile is `kIntegerTile` tokens by `kTilePanels` panels, and its totals lie as [token][panel].

constexpr int kSlabColumns = 1024 / kTilePanels;                 // Unpacked, half of a level 1 cache.
constexpr int kBatchTokens = 180 / kIntegerTile * kIntegerTile;  // That share an unpacked slab.
static_assert(kSlabColumns % kMaxGroup == 0 && kTilePanels <= 2);

// One block of a panel, with a byte for each code.
template <int Columns>
struct Unpacked {
  Bytes codes[Columns / 4];
  Floats scales, shifts;
};

template <int Columns>
struct Slab {
  alignas(kCacheLine) Unpacked<Columns> weights[kSlabColumns / Columns][kTilePanels];
  int blocks;
  const Matrix* matrix;
  const uint8_t* packed;  // In the first panel.
  int64_t apart, next;    // Bytes from there to the second panel, and to the slab that follows.
  int next_bytes, fetched_bytes, lines_per_block;

  // A tile calls this after each block, so that the next slab arrives while the multipliers are busy.
  QUANTUI_INLINE void look_ahead() {
    if (fetched_bytes >= next_bytes) return;
    for (int line = 0; line < lines_per_block; line++) {
      for (int p = 0; p < kTilePanels; p++) {
        prefetch<kSparingPrefetch ? 2 : 1>(packed, next + p * apart + fetched_bytes + line * kCacheLine);
      }
    }
    fetched_bytes += lines_per_block * kCacheLine;
  }
};

// Walks the packed blocks of a slab.
template <int Columns>
class PackedBlocks {
 public:
  explicit PackedBlocks(const Slab<Columns>& slab)
      : matrix_(*slab.matrix), apart_(slab.apart), group_(slab.packed), codes_(slab.packed) {}

  template <int Bits>
  QUANTUI_INLINE Bytes unpack_step(Unpacked<Columns>* blocks, int panel, int step) const {
    const Bytes codes = four_codes<Bits>(codes_ + panel * apart_, step);
    store_bytes(blocks[panel].codes + step, codes);  // An assignment would be copied in pieces, through the stack.
    return codes;
  }

  template <int Bits>
  QUANTUI_INLINE void finish(Unpacked<Columns>* blocks) {
    QUANTUI_UNROLL for (int p = 0; p < kTilePanels; p++) {
      blocks[p].scales = group_scales<Bits>(matrix_, group_ + p * apart_);
      if (matrix_.has_zeros) blocks[p].shifts = group_shifts<Bits>(matrix_, group_ + p * apart_, blocks[p].scales);
    }
    codes_ += kPanelRows * Columns * Bits / 8;
    if (codes_ == group_ + scales_offset(matrix_)) codes_ = group_ += group_bytes(matrix_);
  }

 private:
  const Matrix matrix_;  // A copy, which stores cannot alias.
  const int64_t apart_;
  const uint8_t *group_, *codes_;
};

template <int Bits, int Columns>
__attribute__((noinline)) void unpack_slab(Slab<Columns>& slab) {
  PackedBlocks<Columns> packed(slab);
  for (auto *blocks = slab.weights, *end = blocks + slab.blocks; blocks < end; blocks++) {
    for (int p = 0; p < kTilePanels; p++) {
      QUANTUI_UNROLL for (int step = 0; step < Columns / 4; step++) packed.template unpack_step<Bits>(*blocks, p, step);
    }
    packed.template finish<Bits>(*blocks);
  }
}

// One that `Unpacks` a slab of 4-bit codes as it goes hides those stores behind its arithmetic.
template <int Bits, int Tokens, bool Unpacks, int Columns>
__attribute__((noinline)) void fixed_tile(Slab<Columns>& slab, const Block<Columns>* inputs, Floats* totals) {
  constexpr int kSums = Tokens * kTilePanels;
  const bool has_zeros = slab.matrix->has_zeros;
  PackedBlocks<Columns> packed(slab);
  for (auto *blocks = slab.weights, *end = blocks + slab.blocks; blocks < end; blocks++, inputs += Tokens) {
    Unpacked<Columns>* weights = *blocks;
    Sums<Bits> sums[kSums];
    QUANTUI_UNROLL for (int i = 0; i < kSums; i++) sums[i].begin(inputs[i / kTilePanels].start);
    QUANTUI_UNROLL for (int step = 0; step < Columns / 4; step++) {
      Bytes codes[kTilePanels];
      QUANTUI_UNROLL for (int p = 0; p < kTilePanels; p++) {
        codes[p] = Unpacks ? packed.template unpack_step<Bits>(weights, p, step) : weights[p].codes[step];
      }
      QUANTUI_UNROLL for (int i = 0; i < kSums; i++) {
        sums[i].add(codes[i % kTilePanels], four_activations(inputs[i / kTilePanels].codes, step));
      }
    }
    if constexpr (Unpacks) packed.template finish<Bits>(weights);
    Floats scales[kTilePanels];
    QUANTUI_UNROLL for (int p = 0; p < kTilePanels; p++) scales[p] = weights[p].scales;
    QUANTUI_UNROLL for (int t = 0; t < Tokens; t++) {
      const Floats scale = splat(inputs[t].scale);
      QUANTUI_UNROLL for (int p = 0; p < kTilePanels; p++) {
        const int i = t * kTilePanels + p;
        totals[i] = multiply_add(sums[i].finish(), scales[p] * scale, totals[i]);
      }
    }
    slab.look_ahead();
    if (!has_zeros) continue;
    for (int i = 0; i < kSums; i++) {
      totals[i] = multiply_add(weights[i % kTilePanels].shifts, splat(inputs[i / kTilePanels].total), totals[i]);
    }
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

// With fewer `panels` than a tile takes, the first is computed again in place of the other.
template <int Columns, class Tiles>
void tile_panels(const Tiles& tiles, const Matrix& matrix, const Inputs& inputs, const Outputs& outputs, int first,
                 int panels, int first_token, int tokens) {
  Floats totals[kBatchTokens * kTilePanels];
  const Block<Columns>* blocks = static_cast<const Block<Columns>*>(inputs.blocks);
  Slab<Columns> slab;
  slab.matrix = &matrix;
  slab.apart = panels > 1 ? panel_bytes(matrix) : 0;
  for (int column = 0; column < matrix.columns; column += kSlabColumns) {
    const int columns = lesser(kSlabColumns, matrix.columns - column), rest = matrix.columns - column - columns;
    slab.blocks = columns / Columns;
    slab.packed = matrix.data + first * panel_bytes(matrix) + column / matrix.group * group_bytes(matrix);
    slab.next = columns / matrix.group * group_bytes(matrix) + (rest ? 0 : slab.apart);
    slab.next_bytes = lesser(kSlabColumns, rest ? rest : matrix.columns) / matrix.group * group_bytes(matrix);
    slab.fetched_bytes = 0;
    slab.lines_per_block = divide_up(slab.next_bytes, kCacheLine * slab.blocks * divide_up(tokens, kIntegerTile));
    for (int token = 0; token < tokens; token += kIntegerTile) {
      const int width = lesser(kIntegerTile, tokens - token);
      const auto* tile = blocks + int64_t{first_token + token} * (matrix.columns / Columns) + column / Columns * width;
      Floats* own = totals + token * kTilePanels;
      if (!column) {
        QUANTUI_UNROLL for (int i = 0; i < kIntegerTile * kTilePanels; i++) own[i] = splat(0);
      }
      for (int t = 0; !rest && t < width; t++) {
        float* row = outputs.values + (first_token + token + t) * outputs.stride;
        for (int p = first; p < first + panels; p++) prefetch_to_write(row + p * kPanelRows);
      }
      multiply_tile(tiles, slab, token == 0, tile, width, own);
      for (int t = 0; !rest && t < width; t++) {
        for (int p = 0; p < panels; p++) {
          write_panel(matrix, outputs, first_token + token + t, first + p, own[t * kTilePanels + p]);
        }
      }
    }
  }
}

template <int Columns, class Tiles>
void multiply_tiles(const Matrix& matrix, const Inputs& inputs, const Outputs& outputs, int first, int end) {
  const Tiles tiles{};
  for (int token = 0; token < inputs.tokens; token += kBatchTokens) {
    const int tokens = lesser(kBatchTokens, inputs.tokens - token);
    for (int panel = first; panel < end; panel += kTilePanels) {
      tile_panels<Columns>(tiles, matrix, inputs, outputs, panel, lesser(kTilePanels, end - panel), token, tokens);
    }
  }
}
