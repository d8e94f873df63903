// A decoder as a list of operations, which quantui/models/graph.py explains (mirrored in
// quantui/backends/operations.py).
#pragma once

#include "pages.h"
#include "path.h"

namespace quantui {

// One row for each token of a pass. Token t's begins at float `start * tokens + t * stride + offset` of the workspace.
struct Rows {
  int start, stride, offset, width;
};

// Up to kLinear, they take one token at a time. Each reads settings of the type beside it.
enum class Kind : int {
  kLookup,    // Lookup
  kInput,     //
  kTurns,     // Turns
  kNorm,      // Norm
  kScale,     // Scale
  kSum,       // Sum
  kGate,      // Activation
  kRotate,    // Rotate
  kJoin,      // Join
  kRoute,     // Route
  kRemember,  // Cache
  kLinear,    // Linear
  kMlp,       // Experts, of which it has one
  kExperts,   // Experts
  kAttend,    // Attend
  kConvolve,  // Convolve
  kRecur,     // Recur
};

// An input that it lacks has no width. Only a norm, scale, sum, gate or rotation may write over an input.
struct Operation {
  Kind kind;
  Rows output, inputs[5];
  const void* settings;
};

struct Lookup {
  const Table* table;
  float picture_factor;
  int picture_row;
};

// Each for a text within the model's steady positions, and for a longer one.
struct Turns {
  const float* frequencies[2];
  float factors[2];
  const int* axes;  // Which of a token's places turns each pair. May be null.
};

struct Norm {
  const float* gains;
  int size;
  float epsilon;
};

struct Scale {
  const float* gains;
  int count;
};

struct Sum {
  float factors[2];
};

struct Rotate {
  int head_dim;
  bool neighbours;
};

struct Join {
  int runs;
};

constexpr int kMaxExperts = 1024;

struct Route {
  const float *bias, *gains;  // May be null.
  int groups, kept_groups;
  float epsilon, factor;
  bool sigmoid, normalized;
};

struct Linear {
  Matrix matrix;
  bool with_next;  // Whether the next operation is a linear that may run at the same time.
};

struct Mlp {
  Matrix gate, up, down;
};

struct Experts {
  const Mlp* mlps;
  void (*load)(int expert);  // Fills in one that has no rows yet, on the caller's thread.
  int count;
  Activation activation;
};

// A sequence's memory is in two parts. Its pages lie as [page][cache][key head], so that they grow at one end. Its
// state has a fixed size, and holds the recurrences and the rings of pages that sliding windows go round.
struct Cache {
  int64_t offset, page_stride;
  PageFormat format;
  int heads, window;
  int ring;  // Its number of pages; 0 if it grows.
};

struct Attend {
  const Cache* cache;
  const float* sinks;  // May be null.
  float scale;
  bool sees_ahead;
};

// A recurrence cannot be undone. So its stored state may lag by up to so many tokens, whose inputs are kept beside it.
constexpr int kMostUnsettled = 16;

struct Convolve {
  const float* taps;  // [count][channel]
  const float* bias;  // May be null.
  int64_t offset;
  int count;
  Activation activation;
};

struct Recur {
  const float *decays, *step_bias;  // The first is -exp(log_decays).
  int64_t offset;
  int key_heads;
};

// From the operation `narrowing` on, nothing is remembered, so only the tokens whose states are wanted go on, with
// their rows in `carried`. The states are the last operation's output.
struct Network {
  const Operation* operations;
  const Rows* carried;
  int count, narrowing, carried_count;
  int workspace;  // Floats for each token.
};

// Consecutive tokens of one sequence, of which the last `outputs` get final states. Its memory starts as zeros.
struct Segment {
  uint8_t *pages, *state;
  int position, count, outputs;
  int settled, settle_to;  // The tokens that recurrent states have taken in, before the pass and after it.
  bool stretched;
  const Placed* placed;  // One for each token, or null for plain text.
};

// Bytes that an operation keeps in a sequence's state, or for each page of a cache.
int64_t kept_bytes(const Operation&);

}  // namespace quantui
