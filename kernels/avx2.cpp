// The primitives of the avx2 path. A 16-lane vector is two registers.
#include <immintrin.h>

#include <cstring>

#include "path.h"

namespace quantui {
namespace {

// The most tokens whose sums fit in the 16 registers.
constexpr int kIntegerTile = 5;
constexpr int kFloatTile = 6;

struct Floats {
  __m256 low, high;
};
struct Bytes {
  __m256i low, high;
};

inline __m128i load128(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
inline __m256i load256(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }

inline Floats splat(float value) { return {_mm256_set1_ps(value), _mm256_set1_ps(value)}; }
inline Floats load(const float* from) { return {_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8)}; }
inline Floats load_float16(const uint8_t* from) {
  return {_mm256_cvtph_ps(load128(from)), _mm256_cvtph_ps(load128(from + 16))};
}
inline Floats load_bfloat16(const uint8_t* from) {
  return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load128(from)), 16)),
          _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load128(from + 16)), 16))};
}
inline Floats load_uint8(const uint8_t* from) {
  const __m128i bytes = load128(from);
  return {_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(bytes)),
          _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_srli_si128(bytes, 8)))};
}

inline void store(float* to, Floats v) {
  _mm256_storeu_ps(to, v.low);
  _mm256_storeu_ps(to + 8, v.high);
}
inline void store_float16(uint8_t* to, Floats v) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(v.low, _MM_FROUND_TO_NEAREST_INT));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to + 16), _mm256_cvtps_ph(v.high, _MM_FROUND_TO_NEAREST_INT));
}
inline void store_int8(int8_t* to, Floats v) {
  const __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(v.low), _mm256_cvtps_epi32(v.high));
  const __m128i bytes = _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm_shuffle_epi32(bytes, _MM_SHUFFLE(3, 1, 2, 0)));
}

inline Floats operator+(Floats a, Floats b) { return {_mm256_add_ps(a.low, b.low), _mm256_add_ps(a.high, b.high)}; }
inline Floats operator-(Floats a, Floats b) { return {_mm256_sub_ps(a.low, b.low), _mm256_sub_ps(a.high, b.high)}; }
inline Floats operator*(Floats a, Floats b) { return {_mm256_mul_ps(a.low, b.low), _mm256_mul_ps(a.high, b.high)}; }
inline Floats operator/(Floats a, Floats b) { return {_mm256_div_ps(a.low, b.low), _mm256_div_ps(a.high, b.high)}; }
inline Floats max(Floats a, Floats b) { return {_mm256_max_ps(a.low, b.low), _mm256_max_ps(a.high, b.high)}; }
inline Floats min(Floats a, Floats b) { return {_mm256_min_ps(a.low, b.low), _mm256_min_ps(a.high, b.high)}; }
inline Floats multiply_add(Floats a, Floats b, Floats c) {
  return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}
inline Floats low_bits_as_exponent(Floats v) {
  return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(v.low), 23)),
          _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(v.high), 23))};
}

inline float lane_sum(Floats v) {
  const __m256 eight = _mm256_add_ps(v.low, v.high);
  const __m128 four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
  const __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}
inline float lane_max(Floats v) {
  const __m256 eight = _mm256_max_ps(v.low, v.high);
  const __m128 four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
  const __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}

inline Bytes load_bytes(const uint8_t* from) { return {load256(from), load256(from + 32)}; }
inline Bytes low_nibbles(Bytes v) {
  const __m256i mask = _mm256_set1_epi8(15);
  return {_mm256_and_si256(v.low, mask), _mm256_and_si256(v.high, mask)};
}
inline Bytes high_nibbles(Bytes v) { return low_nibbles({_mm256_srli_epi16(v.low, 4), _mm256_srli_epi16(v.high, 4)}); }

// From the sums of a block's activations in the first and second halves of each four columns.
inline int32_t block_start(int first_halves, int second_halves) {
  return uint16_t(-8 * first_halves) | uint32_t(-8 * second_halves) << 16;
}

inline __m256i add_pairs(__m256i words) { return _mm256_madd_epi16(words, _mm256_set1_epi16(1)); }

// For each of 16 rows, the sum over a block of (code - middle code) * activation, taken four columns at a time.
template <int Bits>
struct Sums;

// Each int16 ends within 32 * 8 * 127, so it may wrap on the way and is widened only once.
template <>
struct Sums<4> {
  __m256i low, high;

  void begin(int32_t start) { low = high = _mm256_set1_epi32(start); }
  void add(Bytes codes, int32_t four) {
    const __m256i activations = _mm256_set1_epi32(four);
    low = _mm256_add_epi16(low, _mm256_maddubs_epi16(codes.low, activations));
    high = _mm256_add_epi16(high, _mm256_maddubs_epi16(codes.high, activations));
    asm("" : "+x"(low), "+x"(high));  // Or the compiler regroups the additions and runs out of registers.
  }
  Floats finish() const { return {_mm256_cvtepi32_ps(add_pairs(low)), _mm256_cvtepi32_ps(add_pairs(high))}; }
};

// Two unsigned codes would saturate an int16. With the signs moved to the activations, a pair is within 2 * 128 * 127.
template <>
struct Sums<8> {
  __m256i low, high;

  static __m256i products(__m256i codes, __m256i activations) {
    const __m256i centred = _mm256_xor_si256(codes, _mm256_set1_epi8(-128));
    return add_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8(activations, centred)));
  }
  void begin(int32_t) { low = high = _mm256_setzero_si256(); }
  void add(Bytes codes, int32_t four) {
    const __m256i activations = _mm256_set1_epi32(four);
    low = _mm256_add_epi32(low, products(codes.low, activations));
    high = _mm256_add_epi32(high, products(codes.high, activations));
    asm("" : "+x"(low), "+x"(high));
  }
  Floats finish() const { return {_mm256_cvtepi32_ps(low), _mm256_cvtepi32_ps(high)}; }
};

#include "simd/kernels.h"

}  // namespace

const Path kAvx2Path = kPath;

}  // namespace quantui
