// Reads rows of an embedding table or an exact head. From a file they are copied, since a mapping would soon make the
// whole table resident.
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "engine.h"

namespace quantui {
namespace {

// Calls `body(from, done, count)` on consecutive pieces.
template <class Body>
void for_each_piece(const Table& table, int64_t first, int count, Body body) {
  constexpr int kPiece = 4096;
  const int size = float_bytes(table.element);
  if (table.data) return body(table.data + first * size, 0, count);
  float buffer[kPiece];
  for (int done = 0; done < count; done += kPiece) {
    const int piece = lesser(kPiece, count - done);
    ssize_t got;
    do {
      got = pread(table.file, buffer, piece * size, table.offset + (first + done) * size);
    } while (got < 0 && errno == EINTR);
    if (got != piece * size) memset(buffer, 0xff, sizeof buffer);
    body(buffer, done, piece);
  }
}

}  // namespace

void read_floats(const Path& path, const Table& table, int64_t first, int count, float* outputs) {
  for_each_piece(table, first, count, [&](const void* from, int done, int piece) {
    path.widen(table.element, from, piece, outputs + done);
  });
}

float table_dot(const Path& path, const Table& table, int64_t first, int count, const float* values) {
  float sum = 0;
  for_each_piece(table, first, count, [&](const void* from, int done, int piece) {
    sum += path.dot(table.element, from, piece, values + done);
  });
  return sum;
}

}  // namespace quantui
