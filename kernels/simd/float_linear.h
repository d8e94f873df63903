// Float activations times float panels: the original model's weights, and both products of attention.

struct FloatPanels {
  const uint8_t* data;
  int64_t stride;     // Bytes from one panel to the next.
  int depth;          // Columns to sum over.
  int64_t lookahead;  // Bytes to prefetch ahead.
};

template <Element Type, int Rows, int Panels, class Emit>
QUANTUI_INLINE void float_tile(const float* rows, int64_t row_stride, const FloatPanels& panels, int first, Emit emit) {
  Floats sums[Rows * Panels];
  QUANTUI_UNROLL for (int i = 0; i < Rows * Panels; i++) sums[i] = splat(0);
  const uint8_t* column = panels.data + first * panels.stride;
  for (int i = 0; i < panels.depth; i++, column += kLanes * float_bytes(Type)) {
    QUANTUI_UNROLL for (int p = 0; p < Panels; p++) {
      prefetch(column, p * panels.stride + panels.lookahead);
      const Floats weights = load_as<Type>(column + p * panels.stride);
      QUANTUI_UNROLL for (int r = 0; r < Rows; r++) {
        sums[r * Panels + p] = multiply_add(weights, splat(rows[r * row_stride + i]), sums[r * Panels + p]);
      }
    }
  }
  QUANTUI_UNROLL for (int i = 0; i < Rows * Panels; i++) emit(i / Panels, first + i % Panels, sums[i]);
}

// Writes [row][panel] sums. Few rows take several panels at once, so that there are enough independent sums.
template <Element Type, int Rows>
__attribute__((noinline)) void float_tiles(const float* rows, int64_t row_stride, FloatPanels panels, int count,
                                           Floats* sums) {
  constexpr int kTogether = 4 * Rows <= kFloatSums ? 4 : 2 * Rows <= kFloatSums ? 2 : 1;
  const auto emit = [=](int row, int panel, Floats value) { sums[row * count + panel] = value; };
  int panel = 0;
  if constexpr (kTogether > 1) {
    for (; panel + kTogether <= count; panel += kTogether) {
      float_tile<Type, Rows, kTogether>(rows, row_stride, panels, panel, emit);
    }
  }
  for (; panel < count; panel++) float_tile<Type, Rows, 1>(rows, row_stride, panels, panel, emit);
}

template <Element Type>
void float_product(const float* rows, int row_count, int64_t row_stride, FloatPanels panels, int count, Floats* sums) {
  with_count<kFloatTile>(row_count, [&](auto constant) {
    float_tiles<Type, decltype(constant)::value>(rows, row_stride, panels, count, sums);
  });
}

void multiply_floats(const Matrix& matrix, const Inputs& inputs, const Outputs& outputs, int first, int end) {
  constexpr int kPanelsAtOnce = 4;
  const auto product = with_float_type(matrix.element, [](auto type) { return &float_product<decltype(type)::value>; });
  Floats sums[kFloatTile * kPanelsAtOnce];
  for (int panel = first; panel < end; panel += kPanelsAtOnce) {
    const FloatPanels panels = {matrix.data + panel * panel_bytes(matrix), panel_bytes(matrix), matrix.columns, 1024};
    const int count = lesser(kPanelsAtOnce, end - panel);
    for (int token = 0; token < inputs.tokens; token += kFloatTile) {
      const int tokens = lesser(kFloatTile, inputs.tokens - token);
      product(inputs.values + token * inputs.stride, tokens, inputs.stride, panels, count, sums);
      for (int i = 0; i < tokens * count; i++)
        write_panel(matrix, outputs, token + i / count, panel + i % count, sums[i]);
    }
  }
}
