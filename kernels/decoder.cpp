// One pass of a Llama-like decoder over some consecutive tokens of each of several sequences.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "engine.h"

namespace quantui {
namespace {

// The tokens of all the segments are rows of the same buffers. Only attention tells them apart.
class Pass {
 public:
  Pass(Engine& engine, const Network& network, const Segment* segments, int count, const int* tokens)
      : engine_(engine), path_(engine.path), network_(network), segments_(segments, segments + count) {
    for (const Segment& segment : segments_) {
      for (int i = 0; i < segment.count; i++) places_.push_back({segment.cache, segment.position + i});
    }
    count_ = places_.size();
    stream_ = engine.stream.room(count_ * hidden_);
    queries_ = engine.queries.room(count_ * query_width_);
    turns_ = engine.turns.room(count_ * head_dim_);
    each_token([&](int token) {
      read_floats(path_, network.embeddings, tokens[token] * hidden_, hidden_, stream_ + token * hidden_);
      float* turns = turns_ + token * head_dim_;
      for (int i = 0; i < head_dim_ / 2; i++) {
        const float angle = float(places_[token].position) * network.rope_frequencies[i];
        turns[i] = std::cos(angle) * network.rope_scale;
        turns[head_dim_ / 2 + i] = std::sin(angle) * network.rope_scale;
      }
    });
  }

  void run(float* states) {
    for (int index = 0; index < network_.blocks; index++) {
      const Layer& layer = network_.layers[index];
      project(index);
      // Past the last layer's keys and values, only the tokens whose states are wanted matter.
      if (index == network_.blocks - 1) keep_outputs();
      if (!count_) return;
      attend(index);
      feed_forward(engine_, network_, layer, normalized(layer.mlp_norm), count_, stream_);
    }
    std::copy_n(normalized(network_.final_norm), count_ * hidden_, states);
  }

 private:
  struct Place {
    uint8_t* cache;
    int position;
  };

  template <class Body>
  void each_token(Body body) {
    engine_.pool.run(count_, 4, [&](int begin, int end) {
      for (int token = begin; token < end; token++) body(token);
    });
  }

  void keep_outputs() {
    int end = count_ = 0;
    for (Segment& segment : segments_) {
      end += segment.count;
      for (const auto& [rows, width] : {std::pair{stream_, hidden_}, {queries_, query_width_}}) {
        memmove(rows + count_ * width, rows + (end - segment.outputs) * width, segment.outputs * width * sizeof(float));
      }
      segment.position += segment.count - segment.outputs;
      count_ += segment.count = segment.outputs;
    }
  }

  const float* normalized(const float* weights) {
    float* normed = engine_.normed.room(count_ * hidden_);
    each_token([&](int token) {
      path_.normalize(stream_ + token * hidden_, weights, hidden_, network_.norm_epsilon, normed + token * hidden_);
    });
    return normed;
  }

  uint8_t* first_page(uint8_t* cache, int layer, int key_head) const {
    return cache + (int64_t{layer} * network_.kv_heads + key_head) * page_layout(head_dim_).bytes;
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
    float *keys = engine_.keys.room(count_ * key_width), *values = engine_.values.room(count_ * key_width);
    Inputs inputs = inputs_for({&layer.q, &layer.k, &layer.v}, normalized(layer.attention_norm), hidden_, count_);
    round_inputs(engine_, &inputs, 1);
    const Product products[] = {{&layer.q, &inputs, {queries_, query_width_, Merge::kReplace}},
                                {&layer.k, &inputs, {keys, key_width, Merge::kReplace}},
                                {&layer.v, &inputs, {values, key_width, Merge::kReplace}}};
    multiply(engine_, products, 3);
    engine_.pool.run(network_.kv_heads * count_, 8, [&](int begin, int end) {
      for (int task = begin; task < end; task++) {
        const int token = task / network_.kv_heads, key_head = task % network_.kv_heads;
        for (int head = key_head * group_; head < (key_head + 1) * group_; head++) {
          place_head(queries_ + token * query_width_ + head * head_dim_, layer.q_norm, token);
        }
        const int64_t at = token * key_width + key_head * head_dim_;
        place_head(keys + at, layer.k_norm, token);
        const auto [cache, position] = places_[token];
        uint8_t* page = first_page(cache, index, key_head) + position / kPagePositions * page_stride(network_);
        path_.remember(page, head_dim_, position % kPagePositions, keys + at, values + at);
      }
    });
  }

  void attend(int index) {
    struct Tile {
      const Segment* segment;
      int first_token, key_head, first_row, end_row;
    };
    const Layer& layer = network_.layers[index];
    float* mixed = engine_.mixed.room(count_ * query_width_);
    // Rows go through the cache together, unless that would leave threads with nothing to do.
    const int least_tiles = divide_up(engine_.pool.threads(), network_.kv_heads * segments_.size());
    std::vector<Tile> tiles;
    int first_token = 0;
    for (const Segment& segment : segments_) {
      const int rows = segment.count * group_, height = lesser(path_.attention_rows, divide_up(rows, least_tiles));
      for (int key_head = 0; key_head < network_.kv_heads; key_head++) {
        for (int row = 0; row < rows; row += height) {
          tiles.push_back({&segment, first_token, key_head, row, lesser(rows, row + height)});
        }
      }
      first_token += segment.count;
    }
    engine_.pool.run(tiles.size(), 1, [&](int begin, int end) {
      for (const Tile* tile = tiles.data() + begin; tile < tiles.data() + end; tile++) {
        const int64_t at = tile->first_token * query_width_ + tile->key_head * group_ * head_dim_;
        path_.attend(
            {queries_ + at, mixed + at, first_page(tile->segment->cache, index, tile->key_head), page_stride(network_),
             int(query_width_), int(head_dim_), group_, tile->segment->position, layer.window},
            tile->first_row, tile->end_row);
      }
    });
    linear(engine_, layer.o, mixed, count_, stream_, Merge::kAdd);
  }

  Engine& engine_;
  const Path& path_;
  const Network& network_;
  const int64_t hidden_ = network_.hidden, head_dim_ = network_.head_dim, query_width_ = network_.heads * head_dim_;
  const int group_ = network_.heads / network_.kv_heads;
  std::vector<Segment> segments_;
  std::vector<Place> places_;
  int count_;
  float* stream_;  // The residual stream, [token][hidden].
  float* turns_;   // RoPE's cosines then sines, [token][head_dim].
  float* queries_;
};

}  // namespace

void decode(Engine& engine, const Network& network, const Segment* segments, int count, const int* tokens,
            float* states) {
  Pass(engine, network, segments, count, tokens).run(states);
}

}  // namespace quantui
