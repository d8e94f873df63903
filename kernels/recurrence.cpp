// The operations that carry a fixed amount of state from token to token.
#include <algorithm>
#include <cmath>

#include "pass.h"

namespace quantui {
namespace {

constexpr int kConvolvedChannels = 256;

// Calls `body(segment, its first token, part)` for each of `parts` parts of every segment.
template <class Body>
void for_each_part(const Pass& pass, int parts, int grain, Body body) {
  std::vector<int> starts = {0};
  for (const Segment& segment : pass.segments) starts.push_back(starts.back() + segment.count);
  pass.engine.pool.run(pass.segments.size() * parts, grain, [&](int begin, int end) {
    for (int task = begin; task < end; task++) body(pass.segments[task / parts], starts[task / parts], task % parts);
  });
}

int kept_positions(const Convolve& settings) { return settings.count - 1 + kMostUnsettled; }

// A value head's part of the state: its matrix, then a ring of what its last tokens brought.
struct HeadState {
  explicit HeadState(const Operation& operation)
      : heads(operation.inputs[3].width),
        key_dim(operation.inputs[1].width / settings_of<Recur>(operation).key_heads),
        value_dim(operation.output.width / heads) {}

  int heads, key_dim, value_dim;
  int matrix = divide_up(value_dim, kPanelRows) * kPanelRows * key_dim;
  int entry = key_dim + value_dim + 2;  // A key, a value, a decay and a rate.
  int floats = matrix + kMostUnsettled * entry;
};

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

}  // namespace

int64_t kept_bytes(const Operation& operation) {
  if (operation.kind == Kind::kRemember) {
    const Cache& cache = settings_of<Cache>(operation);
    return int64_t{cache.heads} * page_layout(cache.format).bytes;
  }
  if (operation.kind == Kind::kConvolve) {
    return sizeof(float) * kept_positions(settings_of<Convolve>(operation)) * operation.output.width;
  }
  if (operation.kind != Kind::kRecur) return 0;
  const HeadState shape(operation);
  return sizeof(float) * shape.heads * shape.floats;
}

void convolve(const Pass& pass, const Operation& operation) {
  const Convolve& settings = settings_of<Convolve>(operation);
  const int64_t width = operation.output.width;
  const int kept = kept_positions(settings), parts = divide_up(width, kConvolvedChannels);
  const auto run_part = [&](const Segment& segment, int first_token, int part) {
    const int channel = part * kConvolvedChannels, size = lesser(kConvolvedChannels, width - channel);
    float* ring = reinterpret_cast<float*>(segment.state + settings.offset) + channel;
    const auto given = [&](int i) { return pass.row(operation.inputs[0], first_token + i) + channel; };
    for (int i = 0; i < segment.count; i++) {
      float sums[kConvolvedChannels] = {};
      if (settings.bias) std::copy_n(settings.bias + channel, size, sums);
      for (int tap = std::max(0, settings.count - 1 - segment.position - i); tap < settings.count; tap++) {
        const int from = i + tap + 1 - settings.count;
        const float* values = from >= 0 ? given(from) : ring + (segment.position + from) % kept * width;
        pass.engine.path.add_products(values, settings.taps + tap * width + channel, size, sums);
      }
      float* outputs = pass.row(operation.output, first_token + i) + channel;
      pass.engine.path.activate(settings.activation, sums, nullptr, size, outputs);
    }
    for (int i = std::max(0, segment.count - kept); i < segment.count; i++) {
      std::copy_n(given(i), size, ring + (segment.position + i) % kept * width);
    }
  };
  for_each_part(pass, parts, pass.count() == 1 ? 8 : 1, run_part);
}

void recur(const Pass& pass, const Operation& operation) {
  const Recur& settings = settings_of<Recur>(operation);
  const HeadState shape(operation);
  const Rows* inputs = operation.inputs;
  const int key_dim = shape.key_dim, value_dim = shape.value_dim;
  const bool corrects = inputs[4].width;
  std::vector<Update> all((pass.segments.size() * kMostUnsettled + pass.count()) * shape.heads);
  for_each_part(pass, shape.heads, 1, [&](const Segment& segment, int first_token, int head) {
    float* state = reinterpret_cast<float*>(segment.state + settings.offset) + int64_t{head} * shape.floats;
    const auto entry = [&](int position) { return state + shape.matrix + position % kMostUnsettled * shape.entry; };
    const int64_t before = (&segment - pass.segments.data()) * kMostUnsettled + first_token;
    Update *updates = &all[before * shape.heads + head * (kMostUnsettled + segment.count)], *next = updates;
    for (int position = segment.settled; position < segment.position; position++) {
      const float *key = entry(position), *gates = key + key_dim + value_dim;
      *next++ = {nullptr, key, key + key_dim, nullptr, gates[0], gates[1], 0};
    }
    const int key_offset = head / (shape.heads / settings.key_heads) * key_dim;
    for (int token = first_token; token < first_token + segment.count; token++) {
      const float *query = pass.row(inputs[0], token) + key_offset, *key = pass.row(inputs[1], token) + key_offset;
      const float step = softplus(pass.row(inputs[3], token)[head] + settings.step_bias[head]);
      const float exponent = settings.decays[head] * step;
      *next++ = {query,
                 key,
                 pass.row(inputs[2], token) + head * value_dim,
                 pass.row(operation.output, token) + head * value_dim,
                 exponent < -40 ? 0 : std::exp(exponent),  // Or the state would fill with slow subnormal numbers.
                 corrects ? 1 / (1 + std::exp(-pass.row(inputs[4], token)[head])) : step,
                 pass.engine.path.dot(Element::kFloat32, query, key_dim, key)};
    }
    if (!segment.settled) std::fill_n(state, shape.matrix, 0);
    const int count = next - updates, settling = segment.settle_to - segment.settled;
    pass.engine.path.recur({state, updates, key_dim, value_dim, count, settling, corrects});
    for (int i = std::max(settling, segment.position - segment.settled); i < count; i++) {
      const Update& update = updates[i];
      float* gates = std::copy_n(update.value, value_dim, std::copy_n(update.key, key_dim, entry(segment.settled + i)));
      gates[0] = update.decay;
      gates[1] = update.rate;
    }
  });
}

}  // namespace quantui
