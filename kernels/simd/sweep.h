// GPTQ's column loop. quantui/methods/gptq.py explains the mathematics, and holds the reference.

constexpr int kSweepTile = 4;  // Grids at once, for enough independent sums.

// Rounds 16 lanes on `Count` grids from `first`. Fills `steps`, and each grid's loss.
template <int Count>
QUANTUI_INLINE void sweep_grids(const Sweep& sweep, int lane, int first, Floats (*steps)[kSweepTile], Floats* losses) {
  const int left = sweep.lanes - lane;
  Floats scales[Count], lowest[Count];
  for (int g = 0; g < Count; g++) {
    const int64_t index = int64_t{first + g} * sweep.lanes + lane;
    scales[g] = load_some(sweep.scales + index, left);
    lowest[g] = splat(0) - load_some(sweep.zeros + index, left);
    losses[g] = splat(0);
  }
  for (int column = sweep.size - 1; column >= 0; column--) {
    const Floats target = load_some(sweep.targets + int64_t{column} * sweep.lanes + lane, left);
    Floats wanted[Count];
    QUANTUI_UNROLL for (int g = 0; g < Count; g++) wanted[g] = target / scales[g];
    for (int done = sweep.size - 1; done > column; done--) {
      const Floats share = splat(-sweep.lower[done * sweep.size + column]);
      QUANTUI_UNROLL for (int g = 0; g < Count; g++) wanted[g] = multiply_add(share, steps[done][g], wanted[g]);
    }
    QUANTUI_UNROLL for (int g = 0; g < Count; g++) {
      const Floats held = min(max(wanted[g], lowest[g]), lowest[g] + splat(sweep.max_code));
      steps[column][g] = (held + splat(kRounder)) - splat(kRounder);
      const Floats error = (wanted[g] - steps[column][g]) * scales[g];
      losses[g] = multiply_add(error * splat(sweep.pivots[column]), error, losses[g]);
    }
  }
}

void sweep(const Sweep& sweep, int first_lane, int end_lane) {
  Floats steps[kMaxGroup][kSweepTile], losses[kSweepTile];
  for (int lane = first_lane; lane < end_lane; lane += kLanes) {
    float least[kLanes] = {};
    for (int first = 0; first < sweep.grids; first += kSweepTile) {
      const int count = lesser(kSweepTile, sweep.grids - first);
      with_count<kSweepTile>(count,
                             [&](auto n) { sweep_grids<decltype(n)::value>(sweep, lane, first, steps, losses); });
      for (int i = 0; i < lesser(kLanes, sweep.lanes - lane); i++) {
        const auto lane_of = [i](const Floats& values) {
          float value;
          memcpy(&value, reinterpret_cast<const char*>(&values) + i * sizeof value, sizeof value);
          return value;
        };
        int winner = -1;
        for (int g = 0; g < count; g++) {
          if (first + g == 0 || lane_of(losses[g]) < least[i]) least[i] = lane_of(losses[winner = g]);
        }
        if (winner < 0) continue;
        sweep.best[lane + i] = first + winner;
        float* to = sweep.steps + int64_t{lane + i} * sweep.size;
        for (int column = 0; column < sweep.size; column++) to[column] = lane_of(steps[column][winner]);
      }
    }
  }
}
