// Rounds to the GGUF types that give each weight a code. A lane is one candidate for a sub-block's scale and minimum,
// exactly as it would be stored. Each is rounded with feedback, and the one that truly errs least is kept.

constexpr int kCandidateTile = 2;  // Vectors at once, for enough independent sums.
constexpr int kTableLevels = 16;
static_assert(kCandidateStep == kCandidateTile * kLanes);

struct Range {
  float low, high;
};

// A sub-block's weights are `scale * level - minimum`. In a K type, each of the two is an integer times a unit.
struct Units {
  float scale, minimum;
};

QUANTUI_INLINE Range range_of(const float* values, int count) {
  Floats high = splat(0), low = splat(0);
  for (int i = 0; i < count; i += kLanes) high = max(high, load(values + i)), low = min(low, load(values + i));
  return {-lane_max(splat(0) - low), lane_max(high)};
}

// The magnitude of the scale that just spans the range, with a positive `sign` or with the levels mirrored.
QUANTUI_INLINE float spanning_scale(const GgmlType& type, Range range, int sign) {
  if (type.has_minimum) return (range.high - range.low) / type.highest;
  const float up = (sign > 0 ? range.high : -range.low) / type.highest;
  const float down = (sign > 0 ? range.low : -range.high) / type.lowest;
  return up > down ? up : down;
}

QUANTUI_INLINE float centring_minimum(const GgmlType& type, Range range, float scale) {
  return (scale * type.highest - range.high - range.low) / 2;
}

// From the weights before the feedback between sub-blocks, since every sub-block's integers must be chosen against
// them.
QUANTUI_INLINE Units choose_units(const GgmlType& type, const float* weights, int size) {
  if (!type.highest_scale) return {1, 1};
  float scale = 0, minimum = 0;
  for (int first = 0; first < size; first += type.sub_block) {
    const Range range = range_of(weights + first, type.sub_block);
    const float own = type.headroom * spanning_scale(type, range, range.high > -range.low ? -1 : 1);
    const float own_minimum = centring_minimum(type, range, own) + own / 4;
    scale = own > scale ? own : scale, minimum = own_minimum > minimum ? own_minimum : minimum;
  }
  return {super_scale(scale / type.highest_scale), type.has_minimum ? super_scale(minimum / type.highest_scale) : 0};
}

// In `units`. They are a few minimums for each of several scales or, without minimums, scales of both signs.
QUANTUI_INLINE void list_candidates(const GgmlType& type, Units units, Range range, int count, float* scales,
                                    float* minimums) {
  const bool integers = type.highest_scale;
  const int variants = !type.has_minimum ? 2 : count > kCandidateStep ? 8 : 4, steps = count / variants;
  const auto spread = [integers](float centre, float width, int number, int of) {
    const float stride = width / of;
    return centre + (number - (of - 1) / 2.f) * (integers && stride < 1 ? 1 : stride);
  };
  const float per_scale = inverse(units.scale), per_minimum = inverse(units.minimum);
  for (int variant = 0; variant < variants; variant++) {
    const int sign = type.has_minimum || variant ? 1 : -1;
    const float span = spanning_scale(type, range, sign) * per_scale;
    const float centre = span * (type.widest + type.narrowest) / 2, width = span * (type.widest - type.narrowest);
    for (int step = 0; step < steps; step++) {
      float scale = sign * spread(centre, width, step, steps), minimum = 0;
      if (integers) scale = nearest_integer(scale, type.lowest_scale, type.highest_scale);
      if (type.has_minimum) {
        const float size = scale * units.scale;
        minimum = spread(centring_minimum(type, range, size) * per_minimum, size * per_minimum, variant, variants);
        if (integers) minimum = nearest_integer(minimum, 0, type.highest_scale);
      }
      scales[variant * steps + step] = scale, minimums[variant * steps + step] = minimum;
    }
  }
  for (int i = 0; !integers && i < count; i += kLanes) {
    store(scales + i, as_half(load(scales + i))), store(minimums + i, as_half(load(minimums + i)));
  }
}

template <bool Table>
QUANTUI_INLINE Floats nearest_level(const GgmlType& type, Floats value) {
  if constexpr (!Table) {
    return (min(max(value, splat(type.lowest)), splat(type.highest)) + splat(kRounder)) - splat(kRounder);
  }
  // The primitives have no comparison, so each step up to the next level is a very steep ramp.
  constexpr float kSteep = 0x1p16f;
  Floats level = splat(type.lowest);
  QUANTUI_UNROLL for (int i = 1; i < kTableLevels; i++) {
    const Floats ramp = multiply_add(value, splat(kSteep), splat(-kSteep / 2 * (type.table[i] + type.table[i - 1])));
    level = level + min(max(ramp, splat(0)), splat(type.table[i] - type.table[i - 1]));
  }
  return level;
}

// Fills in each candidate's levels and loss.
template <bool Table>
QUANTUI_INLINE void try_candidates(const GgmlType& type, const GgmlPanel& panel, int first, const float* wanted,
                                   Units units, const float* scales, const float* minimums,
                                   float (*levels)[kCandidateStep], float* losses) {
  Floats scale[kCandidateTile], per_scale[kCandidateTile], minimum[kCandidateTile], loss[kCandidateTile];
  Floats errors[kMaxSubBlock][kCandidateTile];
  QUANTUI_UNROLL for (int t = 0; t < kCandidateTile; t++) {
    scale[t] = load(scales + t * kLanes) * splat(units.scale);
    per_scale[t] = scale[t] / multiply_add(scale[t], scale[t], splat(1e-30f));
    minimum[t] = load(minimums + t * kLanes) * splat(units.minimum);
    loss[t] = splat(0);
  }
  for (int column = type.sub_block - 1; column >= 0; column--) {
    const float* shares = panel.lower + first * panel.size + first + column;
    Floats own[kCandidateTile], target[kCandidateTile];
    QUANTUI_UNROLL for (int t = 0; t < kCandidateTile; t++) target[t] = own[t] = splat(wanted[column]) + minimum[t];
    for (int done = type.sub_block - 1; done > column; done--) {
      const Floats share = splat(shares[done * panel.size]);
      QUANTUI_UNROLL for (int t = 0; t < kCandidateTile; t++) target[t] =
          multiply_add(share, errors[done][t], target[t]);
    }
    QUANTUI_UNROLL for (int t = 0; t < kCandidateTile; t++) {
      const Floats level = nearest_level<Table>(type, target[t] * per_scale[t]), value = level * scale[t];
      const Floats miss = target[t] - value;
      errors[column][t] = own[t] - value;
      loss[t] = multiply_add(miss * splat(panel.pivots[first + column]), miss, loss[t]);
      store(levels[column] + t * kLanes, level);
    }
  }
  for (int t = 0; t < kCandidateTile; t++) store(losses + t * kLanes, loss[t]);
}

QUANTUI_INLINE int code_of(const GgmlType& type, float level) {
  if (!type.table) return int(clamped(level, type.lowest, type.highest)) - type.lowest;
  int code = 0;
  for (int i = 1; i < kTableLevels; i++) code += 2 * level > type.table[i] + type.table[i - 1];
  return code;
}

template <bool Table>
void round_to_levels(const GgmlType& type, const GgmlPanel& panel, int64_t row) {
  const Units units = choose_units(type, panel.weights + row * panel.size, panel.size);
  panel.units[2 * row] = units.scale, panel.units[2 * row + 1] = units.minimum;
  each_sub_block(panel, type.sub_block, row, [&](int first, const float* wanted) {
    float scales[kMaxCandidates], minimums[kMaxCandidates], levels[kMaxSubBlock][kCandidateStep];
    float losses[kCandidateStep], kept[kMaxSubBlock], least = 0;
    list_candidates(type, units, range_of(wanted, type.sub_block), panel.candidates, scales, minimums);
    int best = 0;
    for (int from = 0; from < panel.candidates; from += kCandidateStep) {
      try_candidates<Table>(type, panel, first, wanted, units, scales + from, minimums + from, levels, losses);
      for (int i = 0; i < kCandidateStep; i++) {
        if (from + i == 0 || losses[i] < least) least = losses[i], best = from + i;
      }
      for (int column = 0; best >= from && column < type.sub_block; column++)
        kept[column] = levels[column][best - from];
    }
    const int64_t at = row * panel.size + first;
    panel.scales[at / type.sub_block] = scales[best], panel.minimums[at / type.sub_block] = minimums[best];
    for (int column = 0; column < type.sub_block; column++) {
      const int code = panel.codes[at + column] = code_of(type, kept[column]);
      const float level = Table ? type.table[code] : code + type.lowest;
      panel.values[at + column] = scales[best] * units.scale * level - minimums[best] * units.minimum;
    }
  });
}
