// Plain rounding. quantui/core/scheme.py holds the reference, and this gives the same bits.

// To 7 significant bits, within float16's normal range.
QUANTUI_INLINE float storable_scale(float scale) {
  float magnitude = __builtin_fabsf(scale);
  magnitude = magnitude < 0x1p-14f ? 0x1p-14f : magnitude > 65024 ? 65024 : magnitude;
  uint32_t bits;
  memcpy(&bits, &magnitude, sizeof bits);
  bits = (bits + (1u << 16)) & -(1u << 17);
  memcpy(&magnitude, &bits, sizeof bits);
  return __builtin_copysignf(magnitude, scale);
}

void fit_nearest(const NearestGroups& run, int group) {
  const float *values = run.values + group * run.size, top = (1 << run.bits) - 1;
  Floats below = splat(0), above = splat(0), damage = splat(0);
  for (int i = 0; i < run.size; i += kLanes) {
    const Floats some = load(values + i);
    below = min(below, some), above = max(above, some), damage = multiply_add(some, splat(0), damage);
  }
  const float depth = lane_max(splat(0) - below), high = lane_max(above), ends[] = {0 - depth, high};
  const float scale = storable_scale(run.zeros ? (high + depth) / top : ends[high > depth] / -(1 << (run.bits - 1)));
  run.scales[group] = scale + lane_sum(damage);
  if (run.zeros) run.zeros[group] = uint8_t((depth / scale < top ? depth / scale : top) + kRounder - kRounder);
}

// Every scale comes first, so that no group's divisions wait for its own.
void round_nearest(const NearestGroups& run) {
  for (int group = 0; group < run.count; group++) fit_nearest(run, group);
  const int middle = 1 << (run.bits - 1), size = run.size;
  for (int group = 0; group < run.count; group++) {
    const int zero = run.zeros ? run.zeros[group] : middle;
    const Floats scale = splat(run.scales[group]), least = splat(-zero), most = splat(2 * middle - 1 - zero);
    const float* values = run.values + group * size;
    int8_t* steps = run.steps + group * size;
    for (int i = 0; i < size; i += kLanes) {
      const Floats biased = min(max(load(values + i) / scale, least), most) + splat(kRounder);
      store_int8(steps + i, biased - splat(kRounder + middle - zero));
    }
  }
}
