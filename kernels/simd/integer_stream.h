// Codes times one token. That is bound by memory, so they go straight from it to the multipliers.

constexpr int kStreamLookahead = 2048;  // Bytes.

template <int Bits, int Columns>
void stream_panels(const Matrix& described, const Inputs& inputs, const Outputs& outputs, int first, int end) {
  constexpr int kBlockBytes = kPanelRows * Columns * Bits / 8;
  const Matrix matrix = described;  // A copy, which stores cannot alias.
  const int groups = matrix.columns / matrix.group, blocks_per_group = matrix.group / Columns;
  const uint8_t* group = matrix.data + first * panel_bytes(matrix);
  for (int panel = first; panel < end; panel++) {
    const Block<Columns>* block = static_cast<const Block<Columns>*>(inputs.blocks);
    Floats total = splat(0);
    for (int g = 0; g < groups; g++, group += group_bytes(matrix)) {
      const Floats scales = group_scales<Bits>(matrix, group);
      const uint8_t* codes = group;
      for (int b = 0; b < blocks_per_group; b++, block++, codes += kBlockBytes) {
        Sums<raised_bits(Bits)> sums;
        sums.begin(block->start);
        QUANTUI_UNROLL for (int step = 0; step < Columns / 4; step++) {
          if (step * Bits % 8 < Bits) prefetch(codes, kStreamLookahead + step * Bits / 8 * kCacheLine);
          sums.add(four_codes<Bits>(codes, step), four_activations(block->codes, step));
        }
        total = multiply_add(sums.finish(), scales * splat(block->scale), total);
        if (matrix.has_zeros) {
          total = multiply_add(group_shifts<Bits>(matrix, group, scales), splat(block->total), total);
        }
      }
      prefetch(codes, kStreamLookahead);
    }
    write_panel(matrix, outputs, 0, panel, total);
  }
}
