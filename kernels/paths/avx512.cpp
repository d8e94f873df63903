// The avx512 path, which needs AVX-512 F, BW and VNNI.
#include <immintrin.h>

#include <cstring>

#include "../path.h"

namespace quantui {
namespace {

#include "avx512_vectors.h"

// With one panel, each product would need a load of its own, and loads would set the pace.
constexpr int kIntegerTile = 10, kTilePanels = 2;
// On Zen 4, prefetches into the level 1 cache only get in the way of the core's own.
constexpr bool kSparingPrefetch = true;

#include "../simd/kernels.h"

}  // namespace

const Path kAvx512Path = make_path();

}  // namespace quantui
