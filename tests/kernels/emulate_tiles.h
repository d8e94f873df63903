// A software model of the AMX instructions that amx.cpp uses, after their descriptions in Intel's manual. Where the
// hardware would fault, the model aborts.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "emulate_vectors.h"

namespace emulated {

constexpr int kTiles = 8, kMostRows = 16, kMostRowBytes = 64;

struct Tile {
  int rows, row_bytes;
  uint8_t data[kMostRows][kMostRowBytes];
};

// Each thread has its own, and they are unusable until it loads a configuration.
static thread_local Tile tiles[kTiles];

static inline void require(bool condition, const char* fault) {
  if (condition) return;
  fprintf(stderr, "AMX fault: %s\n", fault);
  abort();
}

static inline Tile& configured(int number) {
  require(number < kTiles && tiles[number].rows, "the tile is not configured");
  require(tiles[number].row_bytes % 4 == 0, "its rows are not whole 32-bit words");
  return tiles[number];
}

static inline void release() { memset(tiles, 0, sizeof tiles); }

// Byte 0 is the palette and byte 1 the row to restart from. 16-bit row sizes start at byte 16, and row counts at 48.
static inline void load_config(const void* memory) {
  const uint8_t* bytes = static_cast<const uint8_t*>(memory);
  release();
  require(bytes[0] == 1, "the palette is not 1");
  for (int i = 1; i < 16; i++) require(!bytes[i], "the start row or a reserved byte is set");
  for (int number = 0; number < 16; number++) {
    const int rows = bytes[48 + number], row_bytes = bytes[16 + 2 * number] | bytes[17 + 2 * number] << 8;
    require(rows <= kMostRows && row_bytes <= kMostRowBytes, "a tile is too large");
    require(!rows == !row_bytes, "a tile has only one of its two sizes");
    require(number < kTiles || !rows, "the palette has no such tile");
    if (rows) tiles[number] = {rows, row_bytes, {}};
  }
}

static inline void zero(int number) { memset(configured(number).data, 0, sizeof tiles[number].data); }

static inline void load(int number, const void* base, int64_t stride) {
  zero(number);
  Tile& tile = tiles[number];
  for (int row = 0; row < tile.rows; row++) {
    memcpy(tile.data[row], static_cast<const uint8_t*>(base) + row * stride, tile.row_bytes);
  }
}

static inline void store(int number, void* base, int64_t stride) {
  const Tile& tile = configured(number);
  for (int row = 0; row < tile.rows; row++) {
    memcpy(static_cast<uint8_t*>(base) + row * stride, tile.data[row], tile.row_bytes);
  }
}

// TDPBSUD: the first source's bytes are signed, and the second's unsigned. Sums wrap.
static inline void signed_by_unsigned(int to, int first, int second) {
  require(to != first && to != second && first != second, "two operands are the same tile");
  Tile& sums = configured(to);
  const Tile &left = configured(first), &right = configured(second);
  require(sums.rows == left.rows && sums.row_bytes == right.row_bytes && left.row_bytes == 4 * right.rows,
          "the tiles' shapes do not agree");
  for (int m = 0; m < sums.rows; m++) {
    for (int n = 0; n < sums.row_bytes; n += 4) {
      uint32_t sum;
      memcpy(&sum, &sums.data[m][n], 4);
      for (int k = 0; k < left.row_bytes; k++) sum += int8_t(left.data[m][k]) * right.data[k / 4][n + k % 4];
      memcpy(&sums.data[m][n], &sum, 4);
    }
  }
}

}  // namespace emulated

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbsud
#define _tile_loadconfig emulated::load_config
#define _tile_release emulated::release
#define _tile_zero emulated::zero
#define _tile_loadd emulated::load
#define _tile_stored emulated::store
#define _tile_dpbsud emulated::signed_by_unsigned
