// Codes times several tokens. That is bound by arithmetic, so a slab of weights is unpacked once for all their tiles.
//
// A tile is `kIntegerTile` tokens by `kTilePanels` panels, and its totals lie as [token][panel].

constexpr int kSlabColumns = 1024 / kTilePanels;                 // Unpacked, half of a level 1 cache.
constexpr int kBatchTokens = 180 / kIntegerTile * kIntegerTile;  // That share an unpacked slab.
static_assert(kSlabColumns % kMaxBlockColumns == 0 && kTilePanels <= 2);

// One block of a panel, with a byte for each code.
template <int Columns>
struct Unpacked {
  Bytes codes[Columns / 4];
  Factors factors;
};

template <int Columns>
struct Slab {
  alignas(kCacheLine) Unpacked<Columns> weights[kSlabColumns / Columns][kTilePanels];
  Factors second_halves[kSlabColumns / Columns][kTilePanels];  // Apart, as most types leave them unused.
  int blocks;
  bool has_shifts;
  const Matrix* matrix;
  const uint8_t* packed;  // In the first panel.
  int64_t apart, next;    // Bytes from there to the second panel, and to the slab that follows.
  int next_bytes, fetched_bytes, lines_per_block;

  QUANTUI_INLINE Factors& factors(int block, int panel, int part) {
    return part ? second_halves[block][panel] : weights[block][panel].factors;
  }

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

// Walks the packed blocks of a slab, and unpacks them into it.
template <class Reader>
class Unpacker {
 public:
  QUANTUI_INLINE explicit Unpacker(Slab<Reader::kColumns>& slab)
      : slab_(slab),
        reader_(*slab.matrix),
        apart_(slab.apart),
        head_(codes_offset(*slab.matrix)),
        parts_per_group_(slab.matrix->group / Reader::kColumns * Reader::kParts),
        group_(slab.packed),
        codes_(slab.packed + head_) {}

  QUANTUI_INLINE Bytes unpack_step(int block, int panel, int step) const {
    const Bytes codes = reader_.step(codes_ + panel * apart_, step);
    // An assignment would be copied in pieces, through the stack.
    store_bytes(slab_.weights[block][panel].codes + step, codes);
    return codes;
  }

  QUANTUI_INLINE void unpack_factors(int block) const {
    QUANTUI_UNROLL for (int i = 0; i < kTilePanels * Reader::kParts; i++) {
      const int panel = i / Reader::kParts, part = i % Reader::kParts;
      const Factors factors = reader_.factors(group_ + panel * apart_, done_ + part);
      Factors& own = slab_.factors(block, panel, part);
      store(reinterpret_cast<float*>(&own.scales), factors.scales);
      if (slab_.has_shifts) store(reinterpret_cast<float*>(&own.shifts), factors.shifts);
    }
  }

  QUANTUI_INLINE void next_block() {
    codes_ += Reader::kBlockBytes;
    if ((done_ += Reader::kParts) < parts_per_group_) return;
    done_ = 0;
    group_ = codes_;
    codes_ += head_;
  }

 private:
  Slab<Reader::kColumns>& slab_;
  const Reader reader_;
  const int64_t apart_;
  const int head_, parts_per_group_;
  int done_ = 0;
  const uint8_t *group_, *codes_;
};

template <class Reader>
__attribute__((noinline)) void unpack_slab(Slab<Reader::kColumns>& slab) {
  Unpacker<Reader> packed(slab);
  for (int block = 0, end = slab.blocks; block < end; block++, packed.next_block()) {
    for (int p = 0; p < kTilePanels; p++) {
      QUANTUI_UNROLL for (int step = 0; step < Reader::kColumns / 4; step++) packed.unpack_step(block, p, step);
    }
    packed.unpack_factors(block);
  }
}

// One that `Unpacks` a slab of 4-bit codes as it goes hides those stores behind its arithmetic.
template <int Bits, int Parts, int Tokens, bool Unpacks, int Columns>
__attribute__((noinline)) void fixed_tile(Slab<Columns>& slab, const Block<Columns>* inputs, Floats* totals) {
  constexpr int kSums = Tokens * kTilePanels, kSteps = Columns / Parts / 4;
  const bool shifted = slab.has_shifts;
  Unpacker<Codes<4, Columns>> packed(slab);
  for (int block = 0, end = slab.blocks; block < end; block++, inputs += Tokens) {
    if constexpr (Unpacks) packed.unpack_factors(block);
    QUANTUI_UNROLL for (int part = 0; part < Parts; part++) {
      Sums<Bits> sums[kSums];
      QUANTUI_UNROLL for (int i = 0; i < kSums; i++) sums[i] = begin_sums<Bits, Parts>(inputs[i / kTilePanels], part);
      QUANTUI_UNROLL for (int step = part * kSteps; step < (part + 1) * kSteps; step++) {
        Bytes codes[kTilePanels];
        QUANTUI_UNROLL for (int p = 0; p < kTilePanels; p++) {
          codes[p] = Unpacks ? packed.unpack_step(block, p, step) : slab.weights[block][p].codes[step];
        }
        QUANTUI_UNROLL for (int i = 0; i < kSums; i++) {
          sums[i].add(codes[i % kTilePanels], four_activations(inputs[i / kTilePanels].codes, step));
        }
      }
      const auto add_up = [&](auto with_shifts) __attribute__((always_inline)) {
        QUANTUI_UNROLL for (int i = 0; i < kSums; i++) {
          const Block<Columns>& own = inputs[i / kTilePanels];
          const Factors& factors = slab.factors(block, i % kTilePanels, part);
          Floats total = multiply_add(sums[i].finish(), factors.scales * splat(own.scale), totals[i]);
          if (with_shifts.value) total = multiply_add(factors.shifts, part_total<Parts>(own, part), total);
          totals[i] = total;
        }
      };
      shifted ? add_up(Constant<true>{}) : add_up(Constant<false>{});
    }
    if constexpr (Unpacks) packed.next_block();
    slab.look_ahead();
  }
}

template <int Bits, int Parts, int MostTokens, bool Unpacks = false, int Columns>
void vector_tile(Slab<Columns>& slab, const Block<Columns>* inputs, int tokens, Floats* totals) {
  with_count<MostTokens>(tokens,
                         [&](auto n) { fixed_tile<Bits, Parts, decltype(n)::value, Unpacks>(slab, inputs, totals); });
}

// Adds a slab times one tile of tokens to their totals. A path with a tile unit brings its own.
template <int Columns>
struct VectorTiles {
  static constexpr int kMostUnpackingTokens = kIntegerTile;

  template <int Bits, int Parts>
  static void multiply(Slab<Columns>& slab, const Block<Columns>* inputs, int tokens, Floats* totals) {
    vector_tile<Bits, Parts, kIntegerTile>(slab, inputs, tokens, totals);
  }
};

// What takes the slabs of one matrix.
template <int Columns>
struct SlabKernels {
  using Tile = void (*)(Slab<Columns>&, const Block<Columns>* inputs, int tokens, Floats* totals);

  void (*unpack)(Slab<Columns>&);
  Tile tile, unpacking_tile;
  int most_unpacking_tokens;

  void multiply(Slab<Columns>& slab, bool first, const Block<Columns>* inputs, int tokens, Floats* totals) const {
    if (first && tokens <= most_unpacking_tokens) return unpacking_tile(slab, inputs, tokens, totals);
    if (first) unpack(slab);
    tile(slab, inputs, tokens, totals);
  }
};

template <int Columns, class Tiles>
SlabKernels<Columns> slab_kernels(const Matrix& matrix) {
  return with_codes<Columns>(matrix, [&](auto name) -> SlabKernels<Columns> {
    using Reader = typename decltype(name)::type;
    return {unpack_slab<Reader>, Tiles::template multiply<Reader::kSumBits, Reader::kParts>,
            vector_tile<4, 1, Tiles::kMostUnpackingTokens, true, Columns>,
            Reader::kSumBits == 4 && matrix.bits == 4 ? Tiles::kMostUnpackingTokens : 0};
  });
}

// With fewer `panels` than a tile takes, the first is computed again in place of the other.
template <int Columns>
void tile_panels(const SlabKernels<Columns>& kernels, const Matrix& matrix, const Inputs& inputs,
                 const Outputs& outputs, int first, int panels, int first_token, int tokens) {
  Floats totals[kBatchTokens * kTilePanels];
  const Block<Columns>* blocks = static_cast<const Block<Columns>*>(inputs.blocks);
  Slab<Columns> slab;
  slab.matrix = &matrix;
  slab.has_shifts = has_shifts(matrix);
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
      kernels.multiply(slab, token == 0, tile, width, own);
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
  [[maybe_unused]] const Tiles configured{};
  const SlabKernels<Columns> kernels = slab_kernels<Columns, Tiles>(matrix);
  for (int token = 0; token < inputs.tokens; token += kBatchTokens) {
    const int tokens = lesser(kBatchTokens, inputs.tokens - token);
    for (int panel = first; panel < end; panel += kTilePanels) {
      tile_panels(kernels, matrix, inputs, outputs, panel, lesser(kTilePanels, end - panel), token, tokens);
    }
  }
}
