// Runs each path named on the command line where Python cannot: under a sanitizer, or built for another processor.
//
// Awkward shapes are crossed with every width and checked against plain sums. Then odd little networks are decoded, and
// their logits written to standard output. Every buffer has its exact size, so that a sanitizer sees any step outside.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>
#include <random>
#include <utility>

#include "engine.h"

using namespace quantui;

namespace {

void require(bool condition, const char* fault, int detail = 0) {
  if (condition) return;
  fprintf(stderr, "%s (%d)\n", fault, detail);
  exit(1);
}

// Makes the same weights on every processor, and keeps them.
class Maker {
 public:
  explicit Maker(Engine& engine) : engine_(engine) {}

  // Multiples of `step`, up to 127 of them either way.
  float* floats(int count, float step) {
    std::vector<float>& values = floats_.emplace_back(count);
    for (float& value : values) value = (int(random_() % 255) - 127) * step;
    return values.data();
  }

  Table table(int count) { return {reinterpret_cast<uint8_t*>(floats(count, 0x1p-8f)), 0, 0, Element::kFloat32}; }

  // Float32 when `bits` is 0. `weights` then holds its values.
  Matrix matrix(int rows, int columns, int bits, int group, bool has_zeros) {
    const float* bias = floats(rows, 0x1p-10f);
    Matrix made = {nullptr,   bias,         bits ? Element::kCodes : Element::kFloat32, rows, columns, bits, group,
                   has_zeros, rows % 2 == 1};
    made.data = bytes_.emplace_back(matrix_bytes(made)).data();
    weights = floats(rows * columns, 0x1p-10f);
    if (!bits) return pack_floats(engine_, made, reinterpret_cast<uint8_t*>(weights)), made;
    const float* scales = floats(rows * columns / group, 0x1p-10f / (1 << bits));
    std::vector<uint8_t> words(rows * columns * bits / 8), zeros(rows * columns / group);
    for (uint8_t& zero : zeros) zero = has_zeros ? random_() % (1 << bits) : 1 << (bits - 1);
    for (int i = 0; i < rows * columns; i++) {
      const int code = random_() % (1 << bits);
      for (int bit = 0; bit < bits; bit++) words[(i * bits + bit) / 8] |= (code >> bit & 1) << (i * bits + bit) % 8;
      weights[i] = scales[i / group] * (code - zeros[i / group]);
    }
    pack_codes(engine_, made, words.data(), scales, has_zeros ? zeros.data() : nullptr);
    return made;
  }

  float* weights;

 private:
  Engine& engine_;
  std::mt19937 random_;
  std::deque<std::vector<float>> floats_;
  std::deque<std::vector<uint8_t>> bytes_;
};

void check_product(const Path& path, int tokens, int rows, int columns, int bits, int group, bool has_zeros) {
  Engine engine(path, 2);
  Maker make(engine);
  const Matrix matrix = make.matrix(rows, columns, bits, group, has_zeros);
  float *inputs = make.floats(tokens * columns, 1), *outputs = make.floats(tokens * rows, 0);
  for (int i = 0; i < tokens * columns; i += 32) inputs[i] = -127;  // Then int8 holds them all exactly.
  linear(engine, matrix, inputs, tokens, outputs);
  for (int i = 0; i < tokens * rows; i++) {
    double sum = matrix.bias[i % rows];
    for (int k = 0; k < columns; k++) sum += inputs[i / rows * columns + k] * make.weights[i % rows * columns + k];
    require(std::fabs(outputs[i] - sum) < 1e-5 * columns, "A product is wrong at this width", bits);
  }
}

// Strings operations together, each with rows of its own, and lays out the memory that they keep.
class Chain {
 public:
  template <class Settings>
  Rows add(Kind kind, int width, const Settings& settings, Rows a = {}, Rows b = {}, Rows c = {}, Rows d = {},
           Rows e = {}) {
    kept_.push_back(std::make_shared<Settings>(settings));
    operations.push_back({kind, {workspace, width, 0, width}, {a, b, c, d, e}, kept_.back().get()});
    workspace += width;
    Settings& own = *static_cast<Settings*>(kept_.back().get());
    const int64_t size = kept_bytes(operations.back());
    if constexpr (std::is_same_v<Settings, Cache>) {
      own.offset = own.ring ? state : 0;
      own.page_stride = size;
      (own.ring ? state : pages) += size * (own.ring ? own.ring : 3);
      cache = &own;
    } else if constexpr (std::is_same_v<Settings, Convolve> || std::is_same_v<Settings, Recur>) {
      own.offset = std::exchange(state, state + size);
    }
    return operations.back().output;
  }

  std::vector<Operation> operations;
  const Cache* cache = nullptr;
  int workspace = 0;
  int64_t pages = 0, state = 0;

 private:
  std::vector<std::shared_ptr<void>> kept_;
};

void print_logits(const Path& path, int bits, int hidden, int head_dim, int inner) {
  constexpr int kVocab = 601, kHeads = 4, kExperts = 6;
  Engine engine(path, 3);
  Maker make(engine);
  Chain chain;
  const auto matrix = [&](int rows, int columns) {
    return make.matrix(rows, columns, bits, columns % 64 ? 32 : 64, rows % 3 == 0);
  };
  const auto mlp = [&] { return Mlp{matrix(inner, hidden), matrix(inner, hidden), matrix(hidden, inner)}; };
  const auto gains = [&](int size) { return make.floats(size, 0x1p-7f); };
  const auto norm = [&](Rows x, int size) {
    return chain.add(Kind::kNorm, x.width, Norm{gains(size), size, 1e-5f}, x);
  };
  const auto times = [&](Rows x, int rows, bool with_next = false) {
    return chain.add(Kind::kLinear, rows, Linear{matrix(rows, x.width), with_next}, x);
  };
  const auto sum = [&](Rows x, Rows other) { return chain.add(Kind::kSum, hidden, Sum{{1, 0.5f}}, x, other); };
  const Table embeddings = make.table(kVocab * hidden);
  const int queries = kHeads * head_dim;
  Rows x = chain.add(Kind::kLookup, hidden, Lookup{&embeddings, 1, 0});
  std::vector<int> axes(head_dim / 2 - 1);
  for (size_t pair = 0; pair < axes.size(); pair++) axes[pair] = pair % 3;
  const Rows turns = chain.add(Kind::kTurns, head_dim - 2, Turns{{gains(head_dim / 2 - 1)}, {1}, axes.data()});

  // Attention with a ring of pages, then with latent ones. One of the two caches is in bytes.
  for (bool latent : {false, true}) {
    const Rows normed = norm(x, hidden), q = times(normed, queries, true), k = times(normed, head_dim, true);
    const Rows v = times(normed, head_dim);
    const auto turned = [&](Rows heads) {
      return chain.add(Kind::kRotate, heads.width, Rotate{head_dim, latent}, norm(heads, head_dim), turns);
    };
    const PageFormat format = {head_dim, head_dim, latent, latent == !bits};
    chain.add(Kind::kRemember, 0, Cache{0, 0, format, 1, latent ? 0 : 9, latent ? 0 : 2}, turned(k), v);
    const Attend attend = {chain.cache, latent ? nullptr : gains(kHeads), 0.2f, true};
    x = sum(x, times(chain.add(Kind::kAttend, queries, attend, turned(q)), hidden));
  }
  for (bool corrects : {false, true}) {
    const Convolve convolve = {gains(3 * hidden), gains(hidden), 0, 3, {Curve::kSilu, 0, 0}};
    const Rows values = chain.add(Kind::kConvolve, hidden, convolve, x), keys = times(values, 7),
               step = times(values, 1);
    static const float kDecay = -0.5f;
    x = sum(x, chain.add(Kind::kRecur, hidden, Recur{&kDecay, gains(1), 0, 1}, keys, keys, values, step,
                         corrects ? step : Rows{}));
  }
  const Rows carried = x;
  const int narrowing = chain.operations.size();

  const Mlp experts[kExperts] = {mlp(), mlp(), mlp(), mlp(), mlp(), mlp()};
  const Rows normed = norm(x, hidden);
  const Rows scores =
      chain.add(Kind::kLinear, kExperts, Linear{make.matrix(kExperts, hidden, 0, 0, false), false}, normed);
  const Rows routes =
      chain.add(Kind::kRoute, 4, Route{gains(kExperts), gains(kExperts), 3, 2, 0, 1, true, true}, scores);
  x = sum(x, chain.add(Kind::kExperts, hidden, Experts{experts, nullptr, kExperts, {Curve::kClampedSilu, 1.7f, 1}},
                       normed, routes));
  const Rows shared = chain.add(Kind::kMlp, hidden, Experts{experts, nullptr, 1, {Curve::kGeluTanh, 0, 0}}, normed);
  x = sum(x, chain.add(Kind::kGate, hidden, Activation{Curve::kSigmoid, 0, 0}, times(normed, 1), shared));
  const Rows joined =
      chain.add(Kind::kJoin, hidden + 4, Join{1}, chain.add(Kind::kScale, hidden, Scale{gains(1), 1}, x), routes);
  norm({joined.start, joined.stride, 0, hidden}, hidden);
  const Network network = {chain.operations.data(), &carried, int(chain.operations.size()), narrowing, 1,
                           chain.workspace};

  Head head = {make.matrix(kVocab, hidden, bits, 32, false), {}, nullptr, nullptr};
  const std::vector<float> spread(hidden, 0.5f);
  if (bits) pack_head(engine, head = {head.matrix, embeddings, make.floats(hidden, 0x1p-12f), spread.data()});

  std::vector<uint8_t> pages[2], kept[2];
  for (int slot : {0, 1}) pages[slot].resize(chain.pages), kept[slot].resize(chain.state);
  // After two tokens of text, a picture that sees itself up to the end of its pass, which is past the end of a page.
  std::vector<Placed> placed(66);
  for (int i = 0; i < 66; i++) {
    placed[i] = {i < 2 ? nullptr : make.floats(hidden, 0x1p-7f), {63, 63 + i / 8, 63 + i % 8}, i < 2 ? 0 : 65 - i};
  }
  const auto step = [&](int slot, int position, int count, int outputs, int settled, int settle_to) {
    const Placed* own = count == int(placed.size()) ? placed.data() : nullptr;
    return Segment{pages[slot].data(), kept[slot].data(), position, count, outputs, settled, settle_to, false, own};
  };
  const std::vector<Segment> passes[] = {{step(0, 0, 1, 1, 0, 1)},
                                         {step(0, 1, 64, 0, 1, 49)},
                                         {step(1, 0, 18, 2, 0, 2), step(0, 63, 66, 3, 49, 125)},
                                         {step(0, 129, 1, 1, 125, 130), step(1, 18, 1, 0, 2, 3)}};
  for (const std::vector<Segment>& segments : passes) {
    std::vector<int> tokens;
    int outputs = 0;
    for (const Segment& segment : segments) {
      for (int i = 0; i < segment.count; i++) tokens.push_back(kVocab - 1 - 9 * i);
      outputs += segment.outputs;
    }
    std::vector<float> states(outputs * hidden, NAN), logits(outputs * kVocab, NAN);
    decode(engine, network, segments.data(), segments.size(), tokens.data(), nullptr, states.data());
    if (!outputs) continue;
    score(engine, head, states.data(), outputs, logits.data());
    fwrite(logits.data(), sizeof(float), logits.size(), stdout);
  }
}

// The first row is ordinary, and must come out near itself. The second is not a number, and must only do no harm.
void check_ggml(const Path& path, GgmlType type, int size, int candidates) {
  std::mt19937 random;
  std::vector<float> table(type.entries ? type.entries * type.width : 16), weights(2 * size, NAN);
  for (size_t i = 0; i < table.size(); i++) table[i] = type.entries ? 1 + 2 * int(random() % 3) : 2 * int(i) - 15;
  if (type.entries || type.lowest == -15) type.table = table.data();
  std::vector<float> lower(size * size), pivots(size, 1), values(2 * size), units(4);
  std::vector<float> energies(type.entries ? size / type.width * type.entries : 0);
  for (size_t i = 0; i < energies.size(); i++) {
    const int entry = i % type.entries;
    for (int at = 0; at < type.width; at++)
      energies[i] += std::pow(table[(entry / 16 * type.width + at) * 16 + entry % 16], 2);
  }
  for (int i = 0; i < size; i++) weights[i] = int(random() % 255) - 127, lower[i * size + i] = 1;
  std::vector<float> scales(2 * size / type.sub_block), minimums(scales.size());
  std::vector<int16_t> codes(2 * size);
  path.round_ggml(type,
                  {weights.data(), lower.data(), pivots.data(), energies.data(), values.data(), codes.data(),
                   scales.data(), minimums.data(), units.data(), 2, size, candidates},
                  0, 2);
  double error = 0;
  for (int i = 0; i < size; i++) error += std::pow(values[i] - weights[i], 2) / size;
  require(error < 40 * 40, "A GGUF type rounded badly", size + type.entries);
}

}  // namespace

int main(int count, char** arguments) {
  for (char** name = arguments + 1; name < arguments + count; name++) {
    const char* problem;
    const Path* path = find_path(*name, &problem);
    require(path, problem);
    problem = failing_kernel(*path);
    require(!problem, problem);
    // Tokens, rows and columns around the edges of a tile, a panel, a slab and a batch.
    constexpr int kShapes[][3] = {{1, 1, 128},   {1, 33, 1152}, {3, 16, 128},
                                  {7, 17, 1152}, {17, 33, 256}, {184, 5, 128}};
    for (int bits : {0, 2, 3, 4, 5, 6, 8}) {
      int turn = bits;
      for (const auto& [tokens, rows, columns] : kShapes) {
        for (bool has_zeros : {false, true})
          check_product(*path, tokens, rows, columns, bits, 32 << turn++ % 3, has_zeros);
      }
    }
    check_ggml(*path, {nullptr, 16, 0, 3, 0, 15, 0, 0, 0.6f, 1.1f, 0.9f, true, false}, kMaxPanel, kMaxCandidates);
    check_ggml(*path, {nullptr, 32, -15, 15, 0, 0, 0, 0, 0.8f, 1.2f, 1, false, false}, 96, kCandidateStep);
    for (int width : {4, 8}) {
      check_ggml(*path, {nullptr, 4 * width, 0, 0, 0, 15, 64, width, 0.16f, 0.3f, 1.3f, false, true}, kMaxPanel, 20);
    }
    print_logits(*path, 4, 96, 24, 160);
    print_logits(*path, 8, 32, kMaxHeadDim, 64);
    print_logits(*path, 0, 37, 10, 53);
  }
}
