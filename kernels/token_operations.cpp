// The operations that read and write only one token's rows.
#include <algorithm>
#include <cmath>

#include "pass.h"

namespace quantui {
namespace {

void write_turns(const Turns& turns, const Pass::Token& token, int pairs, float* outputs) {
  const bool stretched = token.segment->stretched;
  const Placed* placed = turns.axes ? token.placed() : nullptr;
  for (int i = 0; i < pairs; i++) {
    const float angle =
        float(placed ? placed->places[turns.axes[i]] : token.position) * turns.frequencies[stretched][i];
    outputs[i] = std::cos(angle) * turns.factors[stretched];
    outputs[pairs + i] = std::sin(angle) * turns.factors[stretched];
  }
}

template <int Step>
void turn_pairs(float* __restrict firsts, float* __restrict seconds, const float* __restrict turns, int pairs) {
  for (int i = 0; i < pairs; i++) {
    const float first = firsts[Step * i], second = seconds[Step * i], cosine = turns[i], sine = turns[pairs + i];
    firsts[Step * i] = first * cosine - second * sine;
    seconds[Step * i] = second * cosine + first * sine;
  }
}

void rotate(const Rotate& settings, const float* turns, int pairs, float* heads, int width) {
  for (float* head = heads; head < heads + width; head += settings.head_dim) {
    settings.neighbours ? turn_pairs<2>(head, head + 1, turns, pairs) : turn_pairs<1>(head, head + pairs, turns, pairs);
  }
}

void times(const float* values, float factor, int count, float* outputs) {
  for (int i = 0; i < count; i++) outputs[i] = values[i] * factor;
}

}  // namespace

void run_on_token(const Pass& pass, const Operation& operation, int token) {
  const Path& path = pass.engine.path;
  const float *first = pass.row(operation.inputs[0], token), *second = pass.row(operation.inputs[1], token);
  const int width = operation.output.width, first_width = operation.inputs[0].width;
  const int second_width = operation.inputs[1].width;
  const int64_t index = pass.tokens[token].index;
  float* outputs = pass.row(operation.output, token);
  switch (operation.kind) {
    case Kind::kLookup: {
      const auto [table, picture_factor, picture_row] = settings_of<Lookup>(operation);
      const Placed* placed = pass.tokens[token].placed();
      const float* own = placed ? placed->row : nullptr;
      if (own && picture_factor) return times(own, picture_factor, width, outputs);
      return read_floats(path, *table, int64_t{own ? picture_row : pass.ids[index]} * width, width, outputs);
    }
    case Kind::kInput:
      std::copy_n(pass.given + index * width, width, outputs);
      return;
    case Kind::kTurns:
      return write_turns(settings_of<Turns>(operation), pass.tokens[token], width / 2, outputs);
    case Kind::kNorm: {
      const auto& [gains, size, epsilon] = settings_of<Norm>(operation);
      for (int at = 0; at < width; at += size) path.normalize(first + at, gains, size, epsilon, outputs + at);
      return;
    }
    case Kind::kScale: {
      const auto [gains, count] = settings_of<Scale>(operation);
      if (count == width) return path.activate({}, gains, first, width, outputs);
      const int size = width / count;
      for (int run = 0; run < count; run++) times(first + run * size, gains[run], size, outputs + run * size);
      return;
    }
    case Kind::kSum: {
      const auto [own, other] = settings_of<Sum>(operation).factors;
      if (!second_width) return times(first, own, width, outputs);
      for (int i = 0; i < width; i++) outputs[i] = first[i] * own + second[i] * other;
      return;
    }
    case Kind::kGate: {
      const Activation& activation = settings_of<Activation>(operation);
      if (first_width == width) return path.activate(activation, first, second, width, outputs);
      float factor;
      path.activate(activation, first, nullptr, 1, &factor);
      return times(second, factor, width, outputs);
    }
    case Kind::kRotate:
      if (outputs != first) std::copy_n(first, width, outputs);
      return rotate(settings_of<Rotate>(operation), second, second_width / 2, outputs, width);
    case Kind::kJoin: {
      const int runs = settings_of<Join>(operation).runs, own = first_width / runs, other = second_width / runs;
      for (int run = 0; run < runs; run++) {
        outputs = std::copy_n(second + run * other, other, std::copy_n(first + run * own, own, outputs));
      }
      return;
    }
    case Kind::kRoute:
      return route(settings_of<Route>(operation), first, first_width, width / 2, outputs);
    default:
      return remember(pass, operation, token);
  }
}

}  // namespace quantui
