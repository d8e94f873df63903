// Causal attention over whole windows of floats, for calibration.
//
// Each lane is a query. So keys and values are broadcast as they lie, and the softmax sums nothing across lanes.

constexpr int kKeysAtOnce = 8 * kFloatTile;
// Vectors of queries that share each broadcast. With one, loads set the pace on AVX-512.
constexpr int kQueryTiles = kFloatSums / kFloatTile;
static_assert(kWindowQueries % (kQueryTiles * kLanes) == 0);

// For each tile and each of `count` lines, sums[line] += the sum over i of line[i] * vectors[i].
template <int Depth, int Count>
QUANTUI_INLINE void add_line_products(const Lines& lines, const Floats (*vectors)[Depth], Floats (*sums)[Count]) {
  for (int first = 0, count; first < lines.count; first += count) {
    count = divide_up(lines.count - first, divide_up(lines.count - first, kFloatTile));
    with_count<kFloatTile>(count, [&](auto constant) {
      constexpr int kSums = decltype(constant)::value * kQueryTiles;
      Floats own[kSums];
      QUANTUI_UNROLL for (int s = 0; s < kSums; s++) own[s] = sums[s % kQueryTiles][first + s / kQueryTiles];
      const float* values = lines.values + first * lines.line_stride;
      for (int i = 0; i < lines.depth; i++) {
        QUANTUI_UNROLL for (int s = 0; s < kSums; s++) {
          const float value = values[s / kQueryTiles * lines.line_stride + i * lines.depth_stride];
          own[s] = multiply_add(vectors[s % kQueryTiles][i], splat(value), own[s]);
        }
      }
      QUANTUI_UNROLL for (int s = 0; s < kSums; s++) sums[s % kQueryTiles][first + s / kQueryTiles] = own[s];
    });
  }
}

// For each query, over the keys so far.
struct RunningSoftmax {
  Floats peak, mass;

  // Turns `scores` into weights, and shrinks what is `mixed` already to their scale.
  QUANTUI_INLINE void add(Floats* scores, int keys, Floats* mixed, int width) {
    const Floats before = peak;
    for (int i = 0; i < keys; i++) peak = max(peak, scores[i]);
    const Floats shrink = exponential(before - peak);
    mass = mass * shrink;
    for (int i = 0; i < width; i++) mixed[i] = mixed[i] * shrink;
    for (int i = 0; i < keys; i++) mass = mass + (scores[i] = exponential(scores[i] - peak));
  }
};

void write_attended(const WindowHead& head, int first_query, RunningSoftmax softmax, Floats* mixed) {
  const int count = lesser(kLanes, head.length - first_query);
  const Floats share = splat(1) / softmax.mass;
  for (int i = 0; i < head.width; i++) mixed[i] = mixed[i] * share;
  for (int first = 0; first < head.width; first += kLanes) {
    const int channels = lesser(kLanes, head.width - first);
    Floats rows[kLanes];
    gather_lines({reinterpret_cast<const float*>(mixed + first), kLanes, 1, channels, count}, rows);
    for (int query = 0; query < count; query++) {
      store_some(head.outputs + (first_query + query) * head.output_stride + first, rows[query], channels);
    }
  }
  float peaks[kLanes], masses[kLanes];
  store(peaks, softmax.peak);
  store(masses, softmax.mass);
  for (int i = 0; i < count; i++) head.log_masses[first_query + i] = peaks[i] + __builtin_logf(masses[i]);
}

void attend_tiles(const WindowHead& head, int first_query) {
  const int width = head.width, end = lesser(head.length, first_query + kQueryTiles * kLanes);
  Floats queries[kQueryTiles][kMaxHeadDim], mixed[kQueryTiles][kMaxHeadDim], scores[kQueryTiles][kKeysAtOnce];
  RunningSoftmax softmax[kQueryTiles];
  int starts[kQueryTiles];  // A tile past the window's end repeats the first.
  for (int t = 0; t < kQueryTiles; t++) {
    starts[t] = first_query + t * kLanes < end ? first_query + t * kLanes : first_query;
    const int count = lesser(kLanes, end - starts[t]);
    gather_lines({head.queries + starts[t] * head.query_stride, head.query_stride, 1, count, width}, queries[t]);
    for (int i = 0; i < width; i++) queries[t][i] = queries[t][i] * splat(head.scale), mixed[t][i] = splat(0);
    softmax[t] = {splat(-__FLT_MAX__), splat(0)};
  }

  float hiding[2 * kLanes];  // From `kLanes - n`, it hides a key from the first n queries.
  for (int i = 0; i < 2 * kLanes; i++) hiding[i] = i < kLanes ? -__builtin_inff() : 0;
  for (int first = 0; first < end; first += kKeysAtOnce) {
    const int keys = lesser(kKeysAtOnce, end - first);
    for (int t = 0; t < kQueryTiles; t++) {
      for (int i = 0; i < keys; i++) {
        const int earlier = lesser(kLanes, first + i - starts[t]);
        scores[t][i] = earlier > 0 ? load(hiding + kLanes - earlier) : splat(0);
      }
    }
    add_line_products({head.keys + int64_t{first} * width, width, 1, keys, width}, queries, scores);
    for (int t = 0; t < kQueryTiles; t++) softmax[t].add(scores[t], keys, mixed[t], width);
    add_line_products({head.values + int64_t{first} * width, 1, width, width, keys}, scores, mixed);
  }
  for (int t = 0; t * kLanes < end - first_query; t++) write_attended(head, starts[t], softmax[t], mixed[t]);
}

void attend_window(const WindowHead& head, int first_query) {
  const int end = lesser(head.length, first_query + kWindowQueries);
  for (int first = first_query; first < end; first += kQueryTiles * kLanes) attend_tiles(head, first);
}
