// What this machine can do at best on THREADS threads: prints bytes read a second, then int8 operations a second.
// The operations are those of the widest vector unit; a tile unit can go beyond them.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__aarch64__)
#include <arm_neon.h>
using Vector = int32x4_t;
static Vector multiply_add(Vector sums, Vector a, Vector b) { return vdotq_s32(sums, (int8x16_t)a, (int8x16_t)b); }
#define IN_REGISTER "+w"
#else
#include <immintrin.h>
#define IN_REGISTER "+v"
#if defined(__AVX512VNNI__)
using Vector = __m512i;
static Vector multiply_add(Vector sums, Vector a, Vector b) { return _mm512_dpbusd_epi32(sums, a, b); }
#elif defined(__AVXVNNI__)
using Vector = __m256i;
static Vector multiply_add(Vector sums, Vector a, Vector b) { return _mm256_dpbusd_avx_epi32(sums, a, b); }
#else
using Vector = __m256i;
static Vector multiply_add(Vector sums, Vector a, Vector b) {
  return _mm256_add_epi16(sums, _mm256_maddubs_epi16(a, b));
}
#endif
#endif

constexpr size_t kBytes = 1 << 30, kLine = 64;
constexpr int kSums = 12, kSteps = 5'000'000, kRepeats = 5;

template <class Body>
static double least_seconds(int threads, Body body) {
  double least = 1e9;
  for (int repeat = 0; repeat < kRepeats; repeat++) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> team;
    for (int number = 0; number < threads; number++) team.emplace_back(body, number);
    for (std::thread& thread : team) thread.join();
    least = std::min(least, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return least;
}

static void read(const char* from, size_t bytes, int streams, int lookahead) {
  Vector sum{};
  const size_t each = bytes / streams / kLine * kLine;
  for (size_t at = 0; at < each; at += kLine) {
    for (const char* line = from + at; line < from + streams * each; line += each) {
      if (lookahead) __builtin_prefetch(line + lookahead);
      for (size_t part = 0; part < kLine; part += sizeof sum) sum ^= *reinterpret_cast<const Vector*>(line + part);
    }
  }
  asm volatile("" : IN_REGISTER(sum));
}

static void multiply(int) {
  Vector sums[kSums] = {}, a{}, b{};
  for (int step = 0; step < kSteps; step++) {
#pragma GCC unroll 16
    for (Vector& sum : sums) {
      asm volatile(""
                   : IN_REGISTER(a), IN_REGISTER(b), IN_REGISTER(sum));  // So that no product can be reused or dropped.
      sum = multiply_add(sum, a, b);
    }
  }
}

int main(int, char** arguments) {
  const int threads = atoi(arguments[1]);
  char* memory = static_cast<char*>(aligned_alloc(2 << 20, kBytes + (2 << 20)));
#ifdef MADV_HUGEPAGE
  madvise(memory, kBytes, MADV_HUGEPAGE);
#endif
  memset(memory, 1, kBytes);
  const size_t share = kBytes / threads / kLine * kLine;
  double seconds = 1e9;
  for (int streams : {1, 3, 5}) {
    for (int lookahead : {0, 1024, 4096}) {
      const auto body = [=](int number) { read(memory + number * share, share, streams, lookahead); };
      seconds = std::min(seconds, least_seconds(threads, body));
    }
  }
  printf("%g %g\n", kBytes / seconds,
         2.0 * sizeof(Vector) * kSums * kSteps * threads / least_seconds(threads, multiply));
}
