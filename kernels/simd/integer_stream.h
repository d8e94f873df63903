// Codes times one token. That is bound by memory, so they go straight from it to the multipliers.

// Zen 3 reads several streams at once a third faster than it reads one, however far ahead it prefetches.
constexpr int kStreams = kSparingPrefetch ? 1 : 4;
constexpr int kStreamLookahead = kSparingPrefetch ? 0 : 512;  // Bytes.

// `streams` runs of `count` panels each, side by side.
template <class Reader>
__attribute__((noinline)) void stream_runs(const Matrix& matrix, const Inputs& inputs, const Outputs& outputs,
                                           int first, int count, int streams) {
  constexpr int kColumns = Reader::kColumns, kParts = Reader::kParts, kSteps = kColumns / kParts / 4;
  const Reader reader(matrix);
  const bool shifted = has_shifts(matrix);
  const int groups = matrix.columns / matrix.group, parts_per_group = matrix.group / kColumns * kParts;
  const int head = codes_offset(matrix), lookahead = kStreamLookahead * kStreams / streams;
  const int64_t apart = count * panel_bytes(matrix);
  const uint8_t* codes = matrix.data + first * panel_bytes(matrix);
  const auto fetch = [=](const uint8_t* from, int bytes) {
    for (int at = 0; kStreamLookahead && at < bytes; at += kCacheLine) prefetch(from, lookahead + at);
  };
  for (int at = 0; at < lookahead; at += kCacheLine) {
    for (int s = 0; s < streams; s++) prefetch(codes, s * apart + at);
  }
  for (int panel = first; panel < first + count; panel++) {
    const Block<kColumns>* block = static_cast<const Block<kColumns>*>(inputs.blocks);
    Floats totals[kStreams];
    for (Floats& total : totals) total = splat(0);
    for (int g = 0; g < groups; g++) {
      const uint8_t* group = codes;
      for (int s = 0; s < streams; s++) fetch(group + s * apart, head);
      codes += head;
      for (int done = 0; done < parts_per_group; done += kParts, block++, codes += Reader::kBlockBytes) {
        _Pragma("GCC unroll 1") for (int s = 0; s < streams; s++) {
          const uint8_t* own = codes + s * apart;
          fetch(own, Reader::kBlockBytes);
          Floats total = totals[s];
          QUANTUI_UNROLL for (int part = 0; part < kParts; part++) {
            auto sums = begin_sums<Reader::kSumBits, kParts>(*block, part);
            QUANTUI_UNROLL for (int step = part * kSteps; step < (part + 1) * kSteps; step++) {
              sums.add(reader.step(own, step), four_activations(block->codes, step));
            }
            const Factors factors = reader.factors(group + s * apart, done + part);
            total = multiply_add(sums.finish(), factors.scales * splat(block->scale), total);
            if (shifted) total = multiply_add(factors.shifts, part_total<kParts>(*block, part), total);
          }
          totals[s] = total;
        }
      }
    }
    for (int s = 0; s < streams; s++) write_panel(matrix, outputs, 0, panel + s * count, totals[s]);
  }
}

template <int Columns>
void stream_panels(const Matrix& matrix, const Inputs& inputs, const Outputs& outputs, int first, int end) {
  const auto runs = with_codes<Columns>(matrix, [](auto name) { return &stream_runs<typename decltype(name)::type>; });
  const int count = (end - first) / kStreams, rest = first + count * kStreams;
  if (count) runs(matrix, inputs, outputs, first, count, kStreams);
  if (rest < end) runs(matrix, inputs, outputs, rest, 1, end - rest);
}
