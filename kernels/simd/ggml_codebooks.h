// Rounds to the IQ2 and IQ3 types. A cell of 8 weights is one or two entries of a codebook of magnitudes, with signs.
// A lane is one entry, and all are searched. Feedback runs between cells.

constexpr int kCell = 8;

struct Match {
  float loss;
  int entry;
};

// The entry nearest to `magnitudes`, each error weighed by its pivot. With `Flip`, one weight gets the wrong sign.
template <int Width, bool Flip>
QUANTUI_INLINE Match nearest_entry(const GgmlType& type, const GgmlPanel& panel, int first, const float* magnitudes) {
  const float* energies = panel.energies + first / Width * type.entries;
  float losses[kMaxEntries], pulls[Width], lanes[kLanes];
  for (int i = 0; i < Width; i++) pulls[i] = -2 * panel.pivots[first + i] * magnitudes[i];
  Floats least = splat(__builtin_inff());
  for (int entry = 0; entry < type.entries; entry += kLanes) {
    Floats loss = load(energies + entry), weakest = splat(0);
    QUANTUI_UNROLL for (int i = 0; i < Width; i++) {
      const Floats levels = load(type.table + entry * Width + i * kLanes);
      if constexpr (Flip) {
        const Floats pull = splat(pulls[i]) * levels;
        loss = loss + pull, weakest = i ? max(weakest, pull) : pull;
      } else {
        loss = multiply_add(splat(pulls[i]), levels, loss);
      }
    }
    if constexpr (Flip) loss = multiply_add(splat(-2), weakest, loss);
    store(losses + entry, loss);
    least = min(least, loss);
  }
  store(lanes, least);
  const float lowest = -lane_max(splat(0) - least);
  int entry = 0;
  while (entry < kLanes - 1 && lanes[entry] > lowest) entry++;
  while (entry + kLanes < type.entries && losses[entry] > lowest) entry += kLanes;
  return {lowest, entry};
}

// Gives each weight its entry, negated as ~entry if the weight is negative, and its value.
template <int Width>
QUANTUI_INLINE void round_cell(const GgmlType& type, const GgmlPanel& panel, int first, const float* wanted,
                               float scale, int16_t* codes, float* values) {
  constexpr int kParts = kCell / Width;
  float magnitudes[kCell], levels[kCell];
  bool negative[kCell], odd = false;
  for (int i = 0; i < kCell; i++) {
    magnitudes[i] = __builtin_fabsf(wanted[i]) * inverse(scale);
    odd ^= negative[i] = wanted[i] < 0;
  }
  const bool flips = odd && type.even_signs;
  Match matches[kParts] = {}, flipped = {};
  int flipped_part = -1;
  for (int part = 0; part < kParts; part++) {
    const int at = part * Width;
    if (kParts > 1 || !flips) matches[part] = nearest_entry<Width, false>(type, panel, first + at, magnitudes + at);
    if (!flips) continue;
    Match own = nearest_entry<Width, true>(type, panel, first + at, magnitudes + at);
    own.loss -= matches[part].loss;
    if (part == 0 || own.loss < flipped.loss) flipped = own, flipped_part = part;
  }
  if (flips) matches[flipped_part] = flipped;
  for (int i = 0; i < kCell; i++) {
    const int entry = codes[i] = matches[i / Width].entry;
    levels[i] = type.table[(entry / kLanes * Width + i % Width) * kLanes + entry % kLanes];
  }
  if (flips) {
    const auto pull = [&](int i) { return panel.pivots[first + i] * magnitudes[i] * levels[i]; };
    int weakest = flipped_part * Width;
    for (int i = weakest + 1; i < (flipped_part + 1) * Width; i++) weakest = pull(i) < pull(weakest) ? i : weakest;
    negative[weakest] = !negative[weakest];
  }
  for (int i = 0; i < kCell; i++) {
    values[i] = (negative[i] ? -scale : scale) * levels[i];
    if (negative[i]) codes[i] = ~codes[i];
  }
}

// Rounds a sub-block at one scale, and returns its loss.
template <int Width>
float round_cells(const GgmlType& type, const GgmlPanel& panel, int first, const float* weights, float scale,
                  int16_t* codes, float* values) {
  float carried[kMaxSubBlock] = {}, wanted[kCell], loss = 0;
  for (int cell = type.sub_block - kCell; cell >= 0; cell -= kCell) {
    compensate(panel, first + cell, kCell, weights + cell, carried + cell, wanted);
    round_cell<Width>(type, panel, first + cell, wanted, scale, codes + cell, values + cell);
    for (int i = cell + kCell - 1; i >= cell; i--) {
      const float error = weights[i] - values[i], miss = error + carried[i];
      const float* shares = panel.lower + (first + i) * panel.size + first;
      loss += panel.pivots[first + i] * miss * miss;
      // What this adds to the columns that are done is never read.
      for (int j = 0; j < type.sub_block; j += kLanes) {
        store(carried + j, multiply_add(splat(error), load(shares + j), load(carried + j)));
      }
    }
  }
  return loss;
}

// Where the search for a sub-block's scale begins: by its root mean square, unless that would clip too much.
QUANTUI_INLINE float likely_scale(const GgmlType& type, const float* values) {
  Floats squares = splat(0);
  for (int i = 0; i < type.sub_block; i += kLanes) squares = multiply_add(load(values + i), load(values + i), squares);
  const float typical = type.widest * __builtin_sqrtf(lane_sum(squares) / type.sub_block);
  const float least = type.narrowest * largest_magnitude(values, type.sub_block);
  return typical > least ? typical : least;
}

// A sub-block's scale is the unit times its integer and a half.
template <int Width>
void round_to_codebook(const GgmlType& type, const GgmlPanel& panel, int64_t row) {
  float largest = 0;
  for (int first = 0; first < panel.size; first += type.sub_block) {
    const float own = likely_scale(type, panel.weights + row * panel.size + first);
    largest = own > largest ? own : largest;
  }
  const float unit = panel.units[2 * row] = super_scale(type.headroom * largest / (type.highest_scale + 0.5f));
  each_sub_block(panel, type.sub_block, row, [&](int first, const float* wanted) {
    const int64_t at = row * panel.size + first;
    const float likely = likely_scale(type, wanted) * inverse(unit) - 0.5f;
    int best = nearest_integer(likely, 0, type.highest_scale), low = best, high = best;
    float least =
        round_cells<Width>(type, panel, first, wanted, unit * (best + 0.5f), panel.codes + at, panel.values + at);
    // The tried scales grow outwards, keeping the best one as near to their middle as they can.
    for (int tried = 1; tried < panel.candidates && high - low < type.highest_scale; tried++) {
      const bool up = 2 * best == low + high ? likely > best : 2 * best > low + high;
      const int scale = low == 0 || (up && high < type.highest_scale) ? ++high : --low;
      int16_t codes[kMaxSubBlock];
      float values[kMaxSubBlock];
      const float loss = round_cells<Width>(type, panel, first, wanted, unit * (scale + 0.5f), codes, values);
      if (!(loss < least)) continue;
      least = loss, best = scale;
      memcpy(panel.codes + at, codes, type.sub_block * sizeof *codes);
      memcpy(panel.values + at, values, type.sub_block * sizeof *values);
    }
    panel.scales[at / type.sub_block] = best;
  });
}
