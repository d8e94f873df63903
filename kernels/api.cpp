// The C interface, called from quantui/runtime through ctypes. The caller checks shapes; `false` means out of memory.
#include <cstdio>
#include <cstring>
#include <exception>

#include "engine.h"

using namespace quantui;

namespace {

struct Candidate {
  const char* name;
  const Path& path;
  bool (*usable)();  // These checks include the operating system's support.
  const char* needs;
};

const Candidate kCandidates[] = {
    {"avx2", kAvx2Path, []() -> bool { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); },
     "AVX2 with FMA"},
    {"avx512", kAvx512Path,
     []() -> bool { return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni"); },
     "AVX-512 with VNNI"},
};

const Candidate* find(const char* name) {
  for (const Candidate& candidate : kCandidates) {
    if (!strcmp(candidate.name, name)) return &candidate;
  }
  return nullptr;
}

template <class Body>
bool guarded(Body body) {
  try {
    body();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Why the path cannot be used, or an empty string.
const char* quantui_path_problem(const char* name) {
  static thread_local char reason[160];
  const Candidate* candidate = find(name);
  const char* kernel = nullptr;
  if (!candidate) return "These kernels were built without it.";
  if (!candidate->usable()) {
    snprintf(reason, sizeof reason, "This CPU does not offer %s.", candidate->needs);
    return reason;
  }
  if (!guarded([&] { kernel = failing_kernel(candidate->path); })) return "Its self-test ran out of memory.";
  if (!kernel) return "";
  snprintf(reason, sizeof reason, "Its %s kernel failed the self-test.", kernel);
  return reason;
}

Engine* quantui_open(const char* name, int threads) {
  const Candidate* candidate = find(name);
  Engine* engine = nullptr;
  if (candidate && candidate->usable()) guarded([&] { engine = new Engine(candidate->path, threads); });
  return engine;
}

void quantui_close(Engine* engine) { delete engine; }

int64_t quantui_matrix_bytes(const Matrix* matrix) { return matrix_bytes(*matrix); }

int64_t quantui_cache_bytes(const Network* network, int capacity) {
  return head_cache_bytes(network->head_dim, capacity) * network->kv_heads * network->blocks;
}

bool quantui_pack_codes(Engine* engine, const Matrix* matrix, const uint8_t* words, int bits, const float* scales,
                        const uint8_t* zeros) {
  return guarded([&] { pack_codes(*engine, *matrix, words, bits, scales, zeros); });
}

bool quantui_pack_floats(Engine* engine, const Matrix* matrix, const Table* table) {
  return guarded([&] { pack_floats(*engine, *matrix, *table); });
}

bool quantui_linear(Engine* engine, const Matrix* matrix, const float* inputs, int tokens, float* outputs) {
  return guarded([&] { linear(*engine, *matrix, inputs, tokens, {outputs, false}); });
}

bool quantui_decode(Engine* engine, const Network* network, const Cache* cache, int position, const int* tokens,
                    int count, float* logits, int outputs) {
  return guarded([&] { decode(*engine, *network, *cache, position, tokens, count, logits, outputs); });
}

bool quantui_sweep(Engine* engine, const Sweep* sweep) {
  return guarded([&] { engine->path.sweep(*sweep); });
}

}  // extern "C"
#pragma GCC visibility pop
