// Causal attention over the paged cache, with the softmax carried from page to page.

constexpr int kPagePanels = kPagePositions / kPanelRows;
constexpr int kHalfPanelBytes = 2 * kLanes;  // One column of a float16 panel.

void remember(uint8_t* page, int head_dim, int slot, const float* key, const float* value) {
  const PageLayout layout = page_layout(head_dim);
  const float key_scale = largest_magnitude(key, head_dim) / 256,
              value_scale = largest_magnitude(value, head_dim) / 256;
  memcpy(page + layout.key_scales + 4 * slot, &key_scale, 4);
  memcpy(page + layout.value_scales + 4 * slot, &value_scale, 4);
  uint8_t* keys = page + slot / kLanes * head_dim * kHalfPanelBytes + slot % kLanes * 2;
  uint8_t* values = page + layout.values + slot * kHalfPanelBytes;
  for (int i = 0; i < head_dim; i += kLanes, values += kPagePositions * kHalfPanelBytes) {
    uint8_t halves[kHalfPanelBytes];
    store_float16(halves, load_some(key + i, head_dim - i) * splat(inverse(key_scale)));
    for (int j = 0; j < lesser(kLanes, head_dim - i); j++) memcpy(keys + (i + j) * kHalfPanelBytes, halves + 2 * j, 2);
    store_float16(values, load_some(value + i, head_dim - i) * splat(inverse(value_scale)));
  }
}

// One query's progress through the cache.
struct Softmax {
  int first, end;  // The positions it sees.
  float peak;      // The highest score so far. `mass` and `mixed` are relative to it.
  Floats mass, mixed[kMaxHeadDim / kLanes];
};

// Turns one page's raw scores into the weights of its stored values.
QUANTUI_INLINE void weigh_page(Softmax& row, const Floats* raw, const uint8_t* page, const PageLayout& layout,
                               int start, int value_panels, float* weights) {
  const auto scales = [&](int offset, int p) { return load_as<Element::kFloat32>(page + offset + 4 * kLanes * p); };
  for (int p = 0; p < kPagePanels; p++) store(weights + p * kLanes, raw[p] * scales(layout.key_scales, p));
  if (start < row.first || start + kPagePositions > row.end) {
    for (int i = 0; i < kPagePositions; i++) {
      weights[i] = (start + i < row.first) | (start + i >= row.end) ? -__builtin_inff() : weights[i];
    }
  }
  Floats peaks = load(weights);
  for (int p = 1; p < kPagePanels; p++) peaks = max(peaks, load(weights + p * kLanes));
  if (const float peak = lane_max(peaks); peak > row.peak) {
    const Floats shrink = exponential(splat(row.peak - peak));
    row.peak = peak;
    row.mass = row.mass * shrink;
    for (int p = 0; p < value_panels; p++) row.mixed[p] = row.mixed[p] * shrink;
  }
  for (int p = 0; p < kPagePanels; p++) {
    const Floats share = exponential(load(weights + p * kLanes) - splat(row.peak));
    row.mass = row.mass + share;
    store(weights + p * kLanes, share * scales(layout.value_scales, p));
  }
}

void attend_tile(const Attention& task, int first_row, int count) {
  const int head_dim = task.head_dim, value_panels = divide_up(head_dim, kLanes);
  const PageLayout layout = page_layout(head_dim);
  const auto offset = [&](int r) {
    return int64_t{(first_row + r) / task.group} * task.token_stride + (first_row + r) % task.group * head_dim;
  };
  Softmax rows[kFloatTile];
  float queries[kFloatTile * kMaxHeadDim], weights[kFloatTile * kPagePositions];
  Floats sums[kFloatTile * kMaxHeadDim / kLanes];
  const float temper = 1 / __builtin_sqrtf(head_dim);
  for (int r = 0; r < count; r++) {
    Softmax& row = rows[r];
    row.end = task.position + (first_row + r) / task.group + 1;
    row.first = task.window && row.end > task.window ? row.end - task.window : 0;
    row.peak = -__FLT_MAX__;
    row.mass = splat(0);
    for (int p = 0; p < value_panels; p++) row.mixed[p] = splat(0);
    const float* query = task.queries + offset(r);
    for (int i = 0; i < head_dim; i += kLanes) {
      prefetch_to_write(task.outputs + offset(r) + i);
      prefetch(task.queries, (offset(r + count) + i) * sizeof(float));  // For the tile that is likely to come next.
    }
    for (int i = 0; i < head_dim; i++) queries[r * head_dim + i] = query[i] * temper;
  }

  const int end = rows[count - 1].end;
  for (int start = rows[0].first / kPagePositions * kPagePositions; start < end; start += kPagePositions) {
    const uint8_t* page = task.pages + start / kPagePositions * task.page_stride;
    // After its last page, a thread is likely to go on to the next key head.
    const int64_t next = start + kPagePositions < end ? task.page_stride : task.pages + layout.bytes - page;
    // The keys prefetch this page's values, and the values prefetch the next page's keys.
    const FloatPanels keys = {page, head_dim * kHalfPanelBytes, head_dim, layout.values};
    const FloatPanels values = {page + layout.values, kPagePositions * kHalfPanelBytes,
                                lesser(kPagePositions, end - start), next - layout.values};
    for (int at = layout.key_scales; at < layout.bytes; at += kCacheLine) prefetch(page, at);
    float_product<Element::kFloat16>(queries, count, head_dim, keys, kPagePanels, sums);
    for (int r = 0; r < count; r++) {
      weigh_page(rows[r], sums + r * kPagePanels, page, layout, start, value_panels, weights + r * kPagePositions);
    }
    float_product<Element::kFloat16>(weights, count, kPagePositions, values, value_panels, sums);
    for (int r = 0; r < count; r++) {
      for (int p = 0; p < value_panels; p++) rows[r].mixed[p] = rows[r].mixed[p] + sums[r * value_panels + p];
    }
  }

  for (int r = 0; r < count; r++) {
    const Floats share = splat(1 / lane_sum(rows[r].mass));
    for (int i = 0; i < head_dim; i += kLanes) {
      store_some(task.outputs + offset(r) + i, rows[r].mixed[i / kLanes] * share, head_dim - i);
    }
  }
}

void attend(const Attention& task, int first_row, int end_row) {
  for (int row = first_row; row < end_row; row += kFloatTile) attend_tile(task, row, lesser(kFloatTile, end_row - row));
}
