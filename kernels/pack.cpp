// Lays weights out as types.h describes. The matrix's memory starts as zeros, which pad the last panel.
#include <cmath>
#include <cstring>

#include "engine.h"

namespace quantui {
namespace {

constexpr uint64_t kEveryByte = 0x0101010101010101;

// For a value that float16 holds exactly.
uint16_t float16_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  const uint16_t sign = bits >> 16 & 0x8000;
  const float size = std::fabs(value);
  if (size < 0x1p-14f) return sign | uint16_t(size * 0x1p24f);
  return sign | (size <= 65504 ? ((bits & 0x7fffffff) >> 13) - (112 << 10) : 0x7c00);
}

// Eight codes from a bit stream, one to a byte.
template <int Bits>
uint64_t read_eight(const uint8_t* stream) {
  uint64_t codes = 0;
  memcpy(&codes, stream, Bits);
  if constexpr (Bits < 8) {
    constexpr uint64_t kFours = (1 << 4 * Bits) - 1, kTwos = ((1 << 2 * Bits) - 1) * 0x0000000100000001;
    constexpr uint64_t kOnes = ((1 << Bits) - 1) * 0x0001000100010001;
    codes = (codes & kFours) | (codes >> 4 * Bits) << 32;
    codes = (codes & kTwos) | (codes >> 2 * Bits & kTwos) << 16;
    codes = (codes & kOnes) | (codes >> Bits & kOnes) << 8;
  }
  return codes;
}

// Writes one group of one row. `eight(i)` gives the codes of its columns from 8 * i, one to a byte.
template <class Eight>
void write_group(const Matrix matrix, int row, int index, float scale, uint8_t zero, Eight eight) {
  uint8_t* group = matrix.data + row / kPanelRows * panel_bytes(matrix) + int64_t{index} * group_bytes(matrix);
  const int lane = row % kPanelRows;
  uint8_t* to = group + 4 * lane;
  const auto write = [&](uint32_t four) {
    memcpy(to, &four, 4);
    to += 4 * kPanelRows;
  };
  for (int i = 0; i < matrix.group / 8; i++) {
    const uint64_t codes = eight(i);
    if (matrix.element == Element::kInt4) {
      write(codes | codes >> 28);
    } else {
      write(codes);
      write(codes >> 32);
    }
  }
  if (matrix.wide_scales) {
    memcpy(group + scales_offset(matrix) + 4 * lane, &scale, 4);
  } else {
    const uint16_t half = float16_bits(scale);
    memcpy(group + scales_offset(matrix) + 2 * lane, &half, 2);
  }
  if (matrix.has_zeros) group[zeros_offset(matrix) + lane] = zero;
}

template <int Bits>
void pack_row(const Matrix& matrix, int row, const uint8_t* words, const float* scales, const uint8_t* zeros) {
  constexpr int kLift = (Bits <= 4 ? 8 : 128) - (1 << (Bits - 1));  // Moves the middle code to the wider grid's.
  const int groups = matrix.columns / matrix.group;
  for (int g = 0; g < groups; g++) {
    const int64_t index = int64_t{row} * groups + g;
    const uint8_t* stream = words + index * (matrix.group / 8 * Bits);
    write_group(matrix, row, g, scales[index], zeros ? zeros[index] + kLift : 0,
                [=](int i) { return read_eight<Bits>(stream + i * Bits) + kLift * kEveryByte; });
  }
}

void round_row(const Path& path, const Matrix& matrix, int row, const Table& table) {
  const int bits = code_bits(matrix);
  const uint64_t mask = ((1 << bits) - 1) * kEveryByte, middle = kEveryByte << (bits - 1);
  for (int g = 0; g < matrix.columns / matrix.group; g++) {
    float values[kMaxGroup];
    int8_t codes[kMaxGroup];
    path.widen(table, int64_t{row} * matrix.columns + g * matrix.group, matrix.group, values);
    const float scale = path.round_group(values, matrix.group, bits, codes);
    write_group(matrix, row, g, scale, 0,
                [&](int i) { return (read_eight<8>(reinterpret_cast<uint8_t*>(codes) + 8 * i) & mask) ^ middle; });
  }
}

template <int Size>
void copy_panel(const Matrix matrix, int panel, const uint8_t* table) {
  const int rows = lesser(kPanelRows, matrix.rows - panel * kPanelRows);
  const int64_t row_bytes = int64_t{matrix.columns} * Size;
  uint8_t* to = matrix.data + panel * panel_bytes(matrix);
  const uint8_t* from = table + panel * kPanelRows * row_bytes;
  constexpr int kStrip = 128;  // Columns, so that what is being written stays in the cache.
  for (int first = 0; first < matrix.columns; first += kStrip) {
    for (int lane = 0; lane < rows; lane++) {
      for (int64_t column = first; column < lesser(matrix.columns, first + kStrip); column++) {
        memcpy(to + (column * kPanelRows + lane) * Size, from + lane * row_bytes + column * Size, Size);
      }
    }
  }
}

}  // namespace

void pack_codes(Engine& engine, const Matrix& matrix, const uint8_t* words, int bits, const float* scales,
                const uint8_t* zeros) {
  constexpr decltype(&pack_row<8>) kFromTwoBits[] = {pack_row<2>, pack_row<3>, pack_row<4>, pack_row<5>,
                                                     pack_row<6>, pack_row<7>, pack_row<8>};
  const auto pack = kFromTwoBits[bits - 2];
  engine.pool.run(matrix.rows, kPanelRows, [&](int begin, int end) {
    for (int row = begin; row < end; row++) pack(matrix, row, words, scales, zeros);
  });
}

void pack_floats(Engine& engine, const Matrix& matrix, const Table& table) {
  if (is_integer(matrix)) {
    return engine.pool.run(matrix.rows, kPanelRows, [&](int begin, int end) {
      for (int row = begin; row < end; row++) round_row(engine.path, matrix, row, table);
    });
  }
  const auto copy = table.element == Element::kFloat32 ? copy_panel<4> : copy_panel<2>;
  engine.pool.run(panel_count(matrix), 1, [&](int begin, int end) {
    for (int panel = begin; panel < end; panel++) copy(matrix, panel, table.data);
  });
}

}  // namespace quantui
