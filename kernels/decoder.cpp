// One pass of a Llama-like decoder over some consecutive tokens of a sequence.
#include <algorithm>
#include <cmath>

#include "engine.h"

namespace quantui {
namespace {

// Room for `count` floats, starting on a cache line so that threads writing neighbouring panels share none.
float* room(std::vector<float>& buffer, int64_t count) {
  if (int64_t(buffer.size()) < count + 16) buffer.resize(count + 16);
  return buffer.data() + -reinterpret_cast<uintptr_t>(buffer.data()) % 64 / sizeof(float);
}

class Pass {
 public:
  Pass(Engine& engine, const Network& network, const Cache& cache, int position, const int* tokens, int count)
      : engine_(engine), path_(engine.path), network_(network), cache_(cache), position_(position), count_(count) {
    stream_ = room(engine.stream, count * hidden_);
    turns_ = room(engine.turns, count * head_dim_);
    each_token([&](int token) {
      path_.widen(network.embeddings, tokens[token] * hidden_, hidden_, stream_ + token * hidden_);
      float* turns = turns_ + token * head_dim_;
      for (int i = 0; i < head_dim_ / 2; i++) {
        const float angle = float(position + token) * network.rope_frequencies[i];
        turns[i] = std::cos(angle) * network.rope_scale;
        turns[head_dim_ / 2 + i] = std::sin(angle) * network.rope_scale;
      }
    });
  }

  void run(float* logits, int outputs) {
    for (int index = 0; index < network_.blocks; index++) {
      project(index);
      // Past the last layer's keys and values, only the tokens whose logits are wanted matter.
      if (index == network_.blocks - 1) keep_last(outputs);
      if (!count_) return;
      attend(index);
      feed_forward(network_.layers[index]);
    }
    score(engine_, network_, normalized(network_.final_norm), count_, logits);
  }

 private:
  template <class Body>
  void each_token(Body body) {
    engine_.pool.run(count_, 4, [&](int begin, int end) {
      for (int token = begin; token < end; token++) body(token);
    });
  }

  void keep_last(int tokens) {
    const int dropped = count_ - tokens;
    stream_ += dropped * hidden_;
    queries_ += dropped * query_width_;
    position_ += dropped;
    count_ = tokens;
  }

  const float* normalized(const float* weights) {
    float* normed = room(engine_.normed, count_ * hidden_);
    each_token([&](int token) {
      path_.normalize(stream_ + token * hidden_, weights, hidden_, network_.norm_epsilon, normed + token * hidden_);
    });
    return normed;
  }

  uint8_t* pages(int layer, int key_head) const {
    return cache_.data + (int64_t{layer} * network_.kv_heads + key_head) * head_cache_bytes(head_dim_, cache_.capacity);
  }

  void place_head(float* head, const float* norm, int token) const {
    if (norm) path_.normalize(head, norm, head_dim_, network_.norm_epsilon, head);
    const int half = head_dim_ / 2;
    const float *cosines = turns_ + token * head_dim_, *sines = cosines + half;
    for (int i = 0; i < half; i++) {
      const float first = head[i], second = head[half + i];
      head[i] = first * cosines[i] - second * sines[i];
      head[half + i] = second * cosines[i] + first * sines[i];
    }
  }

  // Makes the queries, and puts the keys and values in the cache.
  void project(int index) {
    const Layer& layer = network_.layers[index];
    const int64_t key_width = network_.kv_heads * head_dim_;
    queries_ = room(engine_.queries, count_ * query_width_);
    float *keys = room(engine_.keys, count_ * key_width), *values = room(engine_.values, count_ * key_width);
    const Inputs inputs = prepare(engine_, normalized(layer.attention_norm), count_, {&layer.q, &layer.k, &layer.v});
    multiply(engine_, inputs, {{layer.q, {queries_, false}}, {layer.k, {keys, false}}, {layer.v, {values, false}}});
    engine_.pool.run(network_.kv_heads * count_, 8, [&](int begin, int end) {
      for (int task = begin; task < end; task++) {
        const int key_head = task / count_, token = task % count_;
        for (int head = key_head * group_; head < (key_head + 1) * group_; head++) {
          place_head(queries_ + token * query_width_ + head * head_dim_, layer.q_norm, token);
        }
        const int64_t at = token * key_width + key_head * head_dim_;
        place_head(keys + at, layer.k_norm, token);
        path_.remember(pages(index, key_head), head_dim_, position_ + token, keys + at, values + at);
      }
    });
  }

  void attend(int index) {
    const Layer& layer = network_.layers[index];
    float* mixed = room(engine_.mixed, count_ * query_width_);
    // Rows go through the cache together, unless that would leave threads with nothing to do.
    const int rows = count_ * group_;
    const int height =
        lesser(path_.attention_rows, divide_up(rows, divide_up(engine_.pool.threads(), network_.kv_heads)));
    const int tiles = divide_up(rows, height);
    engine_.pool.run(network_.kv_heads * tiles, 1, [&](int begin, int end) {
      for (int task = begin; task < end; task++) {
        const int key_head = task / tiles, row = task % tiles * height;
        const int64_t at = key_head * group_ * head_dim_;
        path_.attend({queries_ + at, mixed + at, pages(index, key_head), int(query_width_), int(head_dim_), group_,
                      position_, layer.window},
                     row, lesser(rows, row + height));
      }
    });
    linear(engine_, layer.o, mixed, count_, {stream_, true});
  }

  void feed_forward(const Layer& layer) {
    const int64_t width = layer.gate.rows;
    float *gates = room(engine_.gates, count_ * width), *ups = room(engine_.ups, count_ * width);
    const Inputs inputs = prepare(engine_, normalized(layer.mlp_norm), count_, {&layer.gate, &layer.up});
    engine_.pool.run(panel_count(layer.gate), panel_grain(layer.gate, count_), [&](int begin, int end) {
      path_.multiply(layer.gate, inputs, {gates, false}, begin, end);
      path_.multiply(layer.up, inputs, {ups, false}, begin, end);
      const int first = begin * kPanelRows, columns = lesser(end * kPanelRows, width) - first;
      for (int64_t at = first; at < count_ * width; at += width) path_.gate(gates + at, ups + at, columns);
    });
    linear(engine_, layer.down, gates, count_, {stream_, true});
  }

  Engine& engine_;
  const Path& path_;
  const Network& network_;
  const Cache& cache_;
  const int64_t hidden_ = network_.hidden, head_dim_ = network_.head_dim, query_width_ = network_.heads * head_dim_;
  const int group_ = network_.heads / network_.kv_heads;
  int position_, count_;
  float* stream_;  // The residual stream, [token][hidden].
  float* turns_;   // RoPE's cosines then sines, [token][head_dim].
  float* queries_ = nullptr;
};

}  // namespace

void decode(Engine& engine, const Network& network, const Cache& cache, int position, const int* tokens, int count,
            float* logits, int outputs) {
  Pass(engine, network, cache, position, tokens, count).run(logits, outputs);
}

}  // namespace quantui
