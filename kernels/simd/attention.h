// Causal attention over the paged cache, with the softmax carried from page to page.

constexpr int kPagePanels = kPagePositions / kPanelRows;
constexpr int kHalfPanelBytes = 2 * kLanes;  // One column of a float16 panel.

// Calls `put(first channel, column)` on each 16 channels as they are stored, and returns their scale.
template <class Put>
QUANTUI_INLINE float store_vector(const PageFormat& format, const float* vector, int count, Put put) {
  const float scale = largest_magnitude(vector, count) / (format.in_bytes ? 127 : 256);
  for (int i = 0; i < count; i += kLanes) {
    uint8_t column[kHalfPanelBytes];
    const Floats scaled = load_some(vector + i, count - i) * splat(inverse(scale));
    if (format.in_bytes) {
      store_int8(reinterpret_cast<int8_t*>(column), scaled);
      for (int lane = 0; lane < kLanes; lane++) column[lane] ^= 128;
    } else {
      store_float16(column, scaled);
    }
    put(i, column);
  }
  return scale;
}

void remember(uint8_t* page, const PageFormat& format, int slot, const float* key, const float* value) {
  const PageLayout layout = page_layout(format);
  const int key_dim = format.key_dim;
  float spread[kMaxHeadDim];
  if (format.in_bytes) {
    memcpy(spread, key, key_dim * sizeof(float));
    spread_channels(format, spread, key_dim);
    key = spread;
  }
  uint8_t* values = page + layout.values + slot * layout.column;
  const auto put_values = [&](int channel, const uint8_t* column) {
    uint8_t* to = values + channel / kLanes * layout.value_panel;
    format.in_bytes ? memcpy(to, column, kLanes) : memcpy(to, column, kHalfPanelBytes);
  };
  const float value_scale =
      store_vector(format, format.latent ? key : value, format.latent ? key_dim : format.value_dim, put_values);
  memcpy(page + layout.value_scales + 4 * slot, &value_scale, 4);
  if (format.latent) return;
  uint8_t* keys = page + slot / kLanes * key_dim * layout.column + slot % kLanes * layout.column / kLanes;
  const float key_scale = store_vector(format, key, key_dim, [&](int channel, const uint8_t* column) {
    const int count = lesser(kLanes, key_dim - channel);
    if (format.in_bytes) {
      for (int i = 0; i < count; i++) keys[(channel + i) * kLanes] = column[i];
    } else {
      for (int i = 0; i < count; i++) memcpy(keys + (channel + i) * kHalfPanelBytes, column + 2 * i, 2);
    }
  });
  memcpy(page + layout.key_scales + 4 * slot, &key_scale, 4);
}

// One query's progress through the cache.
struct Softmax {
  int first, end;  // The positions it sees.
  float peak;      // The highest score so far. `mass` and `mixed` are relative to it.
  Floats mass, *mixed;
};

// Turns one page's raw scores into the weights of its stored values.
QUANTUI_INLINE void weigh_page(Softmax& row, const Floats* raw, const uint8_t* page, const PageLayout& layout,
                               int start, int value_panels, float* weights) {
  const auto scales = [&](int offset, int p) { return load_as<Element::kFloat32>(page + offset + 4 * kLanes * p); };
  for (int p = 0; p < kPagePanels; p++) store(weights + p * kLanes, raw[p] * scales(layout.key_scales, p));
  if (start < row.first || start + kPagePositions > row.end) {
    for (int i = 0; i < kPagePositions; i++) {
      weights[i] = ((start + i < row.first) | (start + i >= row.end)) ? -__builtin_inff() : weights[i];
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

// A latent key has a channel per lane, so its products are summed across them. It is long enough for that to cost
// little.
template <Element Type, int Rows>
void latent_scores(const float* queries, int width, const FloatPanels& keys, float* scores) {
  for (int position = 0; position < keys.depth; position++) {
    const uint8_t* key = keys.data + position * kLanes * float_bytes(Type);
    Floats sums[Rows];
    QUANTUI_UNROLL for (int r = 0; r < Rows; r++) sums[r] = splat(0);
    for (int i = 0; i < width; i += kLanes, key += keys.stride) {
      const Floats channels = load_as<Type>(key);
      QUANTUI_UNROLL for (int r = 0; r < Rows; r++) sums[r] =
          multiply_add(channels, load(queries + r * width + i), sums[r]);
    }
    QUANTUI_UNROLL for (int r = 0; r < Rows; r++) scores[r * kPagePositions + position] = lane_sum(sums[r]);
  }
}

template <Element Type>
void attend_tile(const Attention& task, int first_row, int count) {
  const PageFormat& format = task.format;
  const PageLayout layout = page_layout(format);
  const int key_dim = format.key_dim, value_dim = format.value_dim, value_panels = divide_up(value_dim, kLanes);
  const int width = divide_up(key_dim, kLanes) * kLanes;
  const auto offset = [&](int r, int64_t token_stride, int head_dim) {
    return (first_row + r) / task.group * token_stride + (first_row + r) % task.group * head_dim;
  };
  Softmax rows[kFloatTile];
  alignas(kCacheLine) float queries[kFloatTile * kMaxHeadDim], weights[kFloatTile * kPagePositions];
  Floats sums[kFloatTile * kMaxHeadDim / kLanes], mixed[kFloatTile * kMaxHeadDim / kLanes];
  for (int r = 0; r < count; r++) {
    Softmax& row = rows[r];
    const int token = (first_row + r) / task.group, after = task.position + token + 1;
    row.first = task.window && after > task.window ? after - task.window : 0;
    row.end = after + (task.placed ? task.placed[token].ahead : 0);
    // A sink is one more score, whose value is zero.
    row.peak = task.sinks ? task.sinks[(first_row + r) % task.group] : -__FLT_MAX__;
    row.mass = splat(task.sinks ? 1.f / kLanes : 0);
    row.mixed = mixed + r * value_panels;
    for (int p = 0; p < value_panels; p++) {
      row.mixed[p] = splat(0);
      prefetch_to_write(task.outputs + offset(r, task.output_stride, value_dim) + p * kLanes);
    }
    const float* query = task.queries + offset(r, task.query_stride, key_dim);
    const int64_t later = offset(r + count, task.query_stride, key_dim);  // For the tile that is likely to come next.
    for (int i = 0; i < key_dim; i += kLanes) {
      prefetch(task.queries, (later + i) * sizeof(float));
      store(queries + r * width + i, load_some(query + i, key_dim - i) * splat(task.scale));
    }
    if (format.in_bytes) spread_channels(format, queries + r * width, key_dim);
  }

  const int end = rows[count - 1].end;
  const auto page_at = [&](int start) {
    return task.pages + (task.ring ? start / kPagePositions % task.ring : start / kPagePositions) * task.page_stride;
  };
  for (int start = rows[0].first / kPagePositions * kPagePositions; start < end; start += kPagePositions) {
    const uint8_t* page = page_at(start);
    // After its last page, a thread is likely to go on to the next key head.
    const int64_t next =
        (start + kPagePositions < end ? page_at(start + kPagePositions) : task.pages + layout.bytes) - page;
    // The keys prefetch this page's values, and the values prefetch the next page's keys.
    const FloatPanels values = {page + layout.values, layout.value_panel, lesser(kPagePositions, end - start),
                                next - layout.values};
    for (int at = layout.key_scales; at < layout.bytes; at += kCacheLine) prefetch(page, at);
    if (format.latent) {
      memset(weights, 0, sizeof weights);
      with_count<kFloatTile>(count,
                             [&](auto n) { latent_scores<Type, decltype(n)::value>(queries, width, values, weights); });
      for (int i = 0; i < count * kPagePanels; i++) sums[i] = load(weights + i * kLanes);
    } else {
      float_product<Type>(queries, count, width, {page, key_dim * layout.column, key_dim, layout.values}, kPagePanels,
                          sums);
    }
    for (int r = 0; r < count; r++) {
      weigh_page(rows[r], sums + r * kPagePanels, page, layout, start, value_panels, weights + r * kPagePositions);
    }
    float_product<Type>(weights, count, kPagePositions, values, value_panels, sums);
    for (int i = 0; i < count * value_panels; i++) mixed[i] = mixed[i] + sums[i];
  }

  for (int r = 0; r < count; r++) {
    const Floats share = splat(1 / lane_sum(rows[r].mass));
    float* outputs = task.outputs + offset(r, task.output_stride, value_dim);
    for (int i = 0; i < value_dim; i += kLanes)
      store_some(outputs + i, rows[r].mixed[i / kLanes] * share, value_dim - i);
    if (format.in_bytes && format.latent) spread_channels(format, outputs, value_dim);
  }
}

void attend(const Attention& task, int first_row, int end_row) {
  const auto tile = task.format.in_bytes ? attend_tile<Element::kOffsetBytes> : attend_tile<Element::kFloat16>;
  for (int row = first_row; row < end_row; row += kFloatTile) tile(task, row, lesser(kFloatTile, end_row - row));
}
