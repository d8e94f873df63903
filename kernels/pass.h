// One pass of a network over some consecutive tokens of each of several sequences.
#pragma once

#include "engine.h"

namespace quantui {

// The tokens of all the segments are rows of the same buffers. Only what reads a sequence's memory tells them apart.
struct Pass {
  struct Token {
    const Segment* segment;
    int position;
    int index;  // Among those that the pass was given.

    const Placed* placed() const {
      return segment->placed ? segment->placed + (position - segment->position) : nullptr;
    }
  };

  float* row(const Rows& rows, int token) const {
    return workspace + int64_t{rows.start} * room + int64_t{token} * rows.stride + rows.offset;
  }
  int count() const { return tokens.size(); }

  Engine& engine;
  const int* ids;
  const float* given;
  std::vector<Segment> segments;
  std::vector<Token> tokens;
  float* workspace;
  int room;  // Tokens that it began with.
};

template <class Settings>
const Settings& settings_of(const Operation& operation) {
  return *static_cast<const Settings*>(operation.settings);
}

// token_operations.cpp
void run_on_token(const Pass&, const Operation&, int token);

// feed_forward.cpp
void route(const Route&, const float* logits, int experts, int chosen, float* routes);
void run_mlp(const Pass&, const Operation&);
void run_experts(const Pass&, const Operation&);

// attention.cpp
void remember(const Pass&, const Operation&, int token);
void attend(const Pass&, const Operation&);

// recurrence.cpp
void convolve(const Pass&, const Operation&);
void recur(const Pass&, const Operation&);

}  // namespace quantui
