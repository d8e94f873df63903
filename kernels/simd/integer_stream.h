// Codes times one token. That is bound by memory, so they go straight from it to the multipliers.

// Zen 3 reads several streams at once a third faster than it reads one, however far ahead it prefetches.
constexpr int kStreams = kSparingPrefetch ? 1 : 4;
constexpr int kStreamLookahead = kSparingPrefetch ? 0 : 512;  // Bytes.

// `Streams` runs of `count` panels each, side by side.
template <int Bits, int Columns, int Streams>
void stream_runs(const Matrix& described, const Inputs& inputs, const Outputs& outputs, int first, int count) {
  constexpr int kBlockBytes = kPanelRows * Columns * Bits / 8, kLookahead = kStreamLookahead * kStreams / Streams;
  const Matrix matrix = described;  // A copy, which stores cannot alias.
  const int groups = matrix.columns / matrix.group, blocks_per_group = matrix.group / Columns;
  const int64_t apart = count * panel_bytes(matrix);
  const uint8_t* group = matrix.data + first * panel_bytes(matrix);
  for (int at = 0; at < kLookahead; at += kCacheLine) {
    for (int s = 0; s < Streams; s++) prefetch(group, s * apart + at);
  }
  for (int panel = first; panel < first + count; panel++) {
    const Block<Columns>* block = static_cast<const Block<Columns>*>(inputs.blocks);
    Floats totals[Streams];
    for (Floats& total : totals) total = splat(0);
    for (int g = 0; g < groups; g++, group += group_bytes(matrix)) {
      const uint8_t* codes = group;
      for (int b = 0; b < blocks_per_group; b++, block++, codes += kBlockBytes) {
        Sums<raised_bits(Bits)> sums[Streams];
        QUANTUI_UNROLL for (int s = 0; s < Streams; s++) sums[s].begin(block->start);
        for (int strip = 0; strip < Columns / kStripColumns; strip++) {
          QUANTUI_UNROLL for (int step = 0; step < kStripColumns / 4; step += 2) {
            const int8_t* activations = block->codes + strip * kStripColumns;
            QUANTUI_UNROLL for (int s = 0; s < Streams; s++) {
              const uint8_t* own = codes + s * apart + strip * Bits * sizeof(Bytes);
              for (int line = step * Bits / 8; kLookahead && line < (step + 2) * Bits / 8; line++)
                prefetch(own, kLookahead + line * kCacheLine);
              sums[s].add(four_codes<Bits>(own, step), four_activations(activations, step));
              sums[s].add(four_codes<Bits>(own, step + 1), four_activations(activations, step + 1));
            }
          }
        }
        QUANTUI_UNROLL for (int s = 0; s < Streams; s++) {
          const Floats scales = group_scales<Bits>(matrix, group + s * apart);
          totals[s] = multiply_add(sums[s].finish(), scales * splat(block->scale), totals[s]);
          if (!matrix.has_zeros) continue;
          totals[s] =
              multiply_add(group_shifts<Bits>(matrix, group + s * apart, scales), splat(block->total), totals[s]);
        }
      }
      for (int s = 0; kLookahead && s < Streams; s++) prefetch(codes, s * apart + kLookahead);
    }
    for (int s = 0; s < Streams; s++) write_panel(matrix, outputs, 0, panel + s * count, totals[s]);
  }
}

template <int Bits, int Columns>
void stream_panels(const Matrix& matrix, const Inputs& inputs, const Outputs& outputs, int first, int end) {
  const int count = (end - first) / kStreams, rest = first + count * kStreams;
  if (count) stream_runs<Bits, Columns, kStreams>(matrix, inputs, outputs, first, count);
  if (rest < end) stream_runs<Bits, Columns, 1>(matrix, inputs, outputs, rest, end - rest);
}
