#include "window_attention.h"

namespace quantui {

void attend_windows(Engine& engine, const WindowAttention& all) {
  const int tiles = divide_up(all.length, kWindowQueries);
  engine.pool.run(all.windows * all.heads * tiles, 2, [&](int begin, int end) {
    for (int i = begin; i < end; i++) {
      const int64_t number = i / tiles, window = number / all.heads, head = number % all.heads;
      const int64_t keys = number / (all.heads / all.key_heads) * all.length * all.width;
      engine.path.attend_window(
          {all.queries + window * all.window_stride + head * all.head_stride, all.keys + keys, all.values + keys,
           all.outputs + (window * all.length * all.heads + head) * all.width, all.log_masses + number * all.length,
           all.token_stride, all.heads * all.width, all.length, all.width, all.scale},
          i % tiles * kWindowQueries);
    }
  });
}

}  // namespace quantui
