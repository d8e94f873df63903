// Work on one row at a time.

void normalize(const float* values, const float* weights, int count, float epsilon, float* outputs) {
  Floats squares = splat(0);
  for (int i = 0; i < count; i += kLanes) {
    const Floats some = load_some(values + i, count - i);
    squares = multiply_add(some, some, squares);
  }
  const float factor = 1 / __builtin_sqrtf(lane_sum(squares) / count + epsilon);
  for (int i = 0; i < count; i++) outputs[i] = values[i] * factor * weights[i];
}

void activate(const Activation& activation, const float* gates, const float* values, int count, float* outputs) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats some = values ? load_some(values + i, count - i) : splat(1);
    store_some(outputs + i, gated(activation, load_some(gates + i, count - i), some), count - i);
  }
}

void add_products(const float* values, const float* weights, int count, float* sums) {
  for (int i = 0; i < count; i += kLanes) {
    const int left = count - i;
    store_some(sums + i,
               multiply_add(load_some(values + i, left), load_some(weights + i, left), load_some(sums + i, left)),
               left);
  }
}

template <class Body>
QUANTUI_INLINE void for_each_vector(Element element, const void* from, int count, Body body) {
  with_float_type(element, [&](auto type) {
    constexpr Element kType = decltype(type)::value;
    for (int i = 0; i < count; i += kLanes) {
      body(i, load_some<kType>(static_cast<const uint8_t*>(from) + i * float_bytes(kType), count - i));
    }
  });
}

void widen(Element element, const void* from, int count, float* outputs) {
  for_each_vector(element, from, count, [&](int i, Floats some) { store_some(outputs + i, some, count - i); });
}

float dot(Element element, const void* from, int count, const float* values) {
  Floats sums = splat(0);
  for_each_vector(element, from, count,
                  [&](int i, Floats some) { sums = multiply_add(some, load_some(values + i, count - i), sums); });
  return lane_sum(sums);
}

// The largest magnitude takes the lowest code, whatever its sign, so that every code is of use.
float round_group(const float* values, int count, int bits, int8_t* codes) {
  Floats highs = splat(0);
  for (int i = 0; i < count; i += kLanes) highs = max(highs, load(values + i));
  const float largest = largest_magnitude(values, count), lowest = -(1 << (bits - 1));
  uint8_t halves[kHalfPanelBytes];
  store_float16(halves, splat((lane_max(highs) == largest ? largest : -largest) / lowest));
  const float scale = lane_max(load_float16(halves));
  for (int i = 0; i < count; i += kLanes) {
    store_int8(codes + i, max(splat(lowest), min(splat(-lowest - 1), load(values + i) * splat(inverse(scale)))));
  }
  return scale;
}
