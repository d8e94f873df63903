// Writes keys and values to their pages, and shares attention out among the threads.
#include "pass.h"

namespace quantui {
namespace {

uint8_t* first_page(const Cache& cache, const Segment& segment, int key_head) {
  uint8_t* memory = cache.ring ? segment.state : segment.pages;
  return memory + cache.offset + int64_t{key_head} * page_layout(cache.format).bytes;
}

}  // namespace

void remember(const Pass& pass, const Operation& operation, int token) {
  const Cache& cache = settings_of<Cache>(operation);
  const auto [segment, position, _] = pass.tokens[token];
  const int page = cache.ring ? position / kPagePositions % cache.ring : position / kPagePositions;
  const float *keys = pass.row(operation.inputs[0], token), *values = pass.row(operation.inputs[1], token);
  for (int head = 0; head < cache.heads; head++) {
    pass.engine.path.remember(first_page(cache, *segment, head) + page * cache.page_stride, cache.format,
                              position % kPagePositions, keys + head * cache.format.key_dim,
                              cache.format.latent ? nullptr : values + head * cache.format.value_dim);
  }
}

void attend(const Pass& pass, const Operation& operation) {
  struct Tile {
    const Segment* segment;
    int first_token, key_head, first_row, end_row;
  };
  const Attend& settings = settings_of<Attend>(operation);
  const Cache& cache = *settings.cache;
  const Path& path = pass.engine.path;
  const Rows &queries = operation.inputs[0], &outputs = operation.output;
  const int group = queries.width / cache.format.key_dim / cache.heads;
  // Rows go through the cache together, unless that would leave threads with nothing to do.
  const int least_tiles = divide_up(pass.engine.pool.threads(), cache.heads * pass.segments.size());
  std::vector<Tile> tiles;
  int first_token = 0;
  for (const Segment& segment : pass.segments) {
    const int rows = segment.count * group;
    if (!rows) continue;
    const int height = divide_up(rows, least_tiles * divide_up(rows, path.attention_rows * least_tiles));
    for (int key_head = 0; key_head < cache.heads; key_head++) {
      for (int row = 0; row < rows; row += height) {
        tiles.push_back({&segment, first_token, key_head, row, lesser(rows, row + height)});
      }
    }
    first_token += segment.count;
  }
  pass.engine.pool.run(tiles.size(), 1, [&](int begin, int end) {
    for (const Tile* tile = tiles.data() + begin; tile < tiles.data() + end; tile++) {
      const int head = tile->key_head * group;
      path.attend(
          {pass.row(queries, tile->first_token) + head * cache.format.key_dim,
           pass.row(outputs, tile->first_token) + head * cache.format.value_dim,
           settings.sinks ? settings.sinks + head : nullptr, first_page(cache, *tile->segment, tile->key_head),
           cache.page_stride, cache.format, cache.ring, queries.stride, outputs.stride, group, tile->segment->position,
           cache.window, settings.scale, settings.sees_ahead ? tile->segment->placed : nullptr},
          tile->first_row, tile->end_row);
    }
  });
}

}  // namespace quantui
