// Linear attention. A head's state is a float panel for each 16 value channels, and the panels are independent.

// Takes one token into a panel, from `old` to `panel`, which may be the same.
QUANTUI_INLINE void update_panel(const Recurrence& task, const Update& update, int channel, const float* old,
                                 float* panel) {
  const float *key = update.key, *query = update.query ? update.query : key;
  // What the state recalls for the key and for the query. Two of each keep the multipliers busy.
  Floats keyed[2] = {splat(0), splat(0)}, asked[2] = {splat(0), splat(0)};
  const auto recall = [&](int i, int sum) {
    const Floats held = load(old + i * kLanes);
    keyed[sum] = multiply_add(held, splat(key[i]), keyed[sum]);
    asked[sum] = multiply_add(held, splat(query[i]), asked[sum]);
  };
  const int key_dim = task.key_dim, left = task.value_dim - channel;
  for (int i = 0; i + 1 < key_dim; i += 2) recall(i, 0), recall(i + 1, 1);
  if (key_dim % 2) recall(key_dim - 1, 0);
  const Floats decay = splat(update.decay);
  Floats change = load_some(update.value + channel, left);
  if (task.corrects) change = change - decay * (keyed[0] + keyed[1]);
  change = change * splat(update.rate);
  if (update.output) {
    store_some(update.output + channel, multiply_add(change, splat(update.overlap), decay * (asked[0] + asked[1])),
               left);
  }
  _Pragma("GCC unroll 4") for (int i = 0; i < key_dim; i++) {
    store(panel + i * kLanes, multiply_add(change, splat(key[i]), load(old + i * kLanes) * decay));
  }
}

void recur(const Recurrence& task) {
  alignas(kCacheLine) float unsettled[kMaxHeadDim * kLanes];
  for (int channel = 0; channel < task.value_dim; channel += kLanes) {
    float* stored = task.state + channel * task.key_dim;
    for (int i = 0; i < task.count; i++) {
      update_panel(task, task.updates[i], channel, i <= task.settling ? stored : unsettled,
                   i < task.settling ? stored : unsettled);
    }
  }
}
