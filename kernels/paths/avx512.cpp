// The avx512 path, which needs AVX-512 F, BW and VNNI.
#include <immintrin.h>

#include <cstring>

#include "../path.h"

namespace quantui {
namespace {

#include "avx512_vectors.h"

constexpr int kIntegerTile = 10;

#include "../simd/kernels.h"

}  // namespace

const Path kAvx512Path = make_path();

}  // namespace quantui
