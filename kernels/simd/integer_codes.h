// The weights' side of an integer product: codes read from their strips, and scales from the head of their group.

typedef uint8_t LaneBytes __attribute__((vector_size(kLanes)));

QUANTUI_INLINE LaneBytes lane_bytes(const void* from) {
  LaneBytes bytes;
  memcpy(&bytes, from, sizeof bytes);
  return bytes;
}

QUANTUI_INLINE Floats as_floats(LaneBytes bytes) { return load_uint8(reinterpret_cast<const uint8_t*>(&bytes)); }

// One step's `Width` bits of each code in a plane, moved up to bit `To`.
template <int Width, int To>
QUANTUI_INLINE Bytes plane_bits(const uint8_t* plane, int step) {
  const Bytes bytes = load_bytes(plane + step * Width / 8 * sizeof(Bytes));
  return Width == 8 ? bytes : move_bits(bytes, To - step * Width % 8, ((1 << Width) - 1) << To);
}

// The codes of four columns, raised to a width of `Raised`. `step` counts from the start of `strips`.
template <int Bits, int Raised>
QUANTUI_INLINE Bytes four_codes(const uint8_t* strips, int step) {
  constexpr int kFirst = first_plane_bits(Bits), kSteps = kStripColumns / 4;
  const uint8_t* strip = strips + step / kSteps * Bits * sizeof(Bytes);
  const Bytes upper = plane_bits<kFirst, Raised - kFirst>(strip, step % kSteps);
  if constexpr (Bits == kFirst) return upper;
  return upper | plane_bits<Bits - kFirst, Raised - Bits>(strip + kFirst * sizeof(Bytes), step % kSteps);
}

// Levels are widened to suit one of a few kinds of sum. The narrower kinds are quicker on a path without a dot product.
constexpr int summed_bits(int level_bits, int columns, int parts) {
  if (parts == 2) return kNarrowSums && level_bits <= 6 ? 6 : 8;
  return level_bits <= 4 ? 4 : kNarrowSums && level_bits == 5 && columns == 32 ? 5 : 8;
}

// Sums are taken about the middle code. A part of a block adds its sum times `scales`, and its activations' total times
// `shifts`, which moves that sum to the true zero.
struct Factors {
  Floats scales, shifts;
};

QUANTUI_INLINE bool has_shifts(const Matrix& matrix) {
  return matrix.has_zeros || has_minimums(form_of(matrix.block_type).scaling);
}

// Reads a matrix in blocks of `Columns`, each in `Parts` that have scales of their own. Its codes are `Bits` wide, and
// stand for a table's levels unless `LevelBits` is 0.
template <int Bits, int Columns, int Parts = 1, int LevelBits = 0>
class Codes {
 public:
  static constexpr int kColumns = Columns, kParts = Parts, kBlockBytes = kPanelRows * Columns * Bits / 8;
  static constexpr int kSumBits = summed_bits(LevelBits ? LevelBits : Bits, Columns, Parts);

  QUANTUI_INLINE explicit Codes(const Matrix& matrix)
      : scaling_(form_of(matrix.block_type).scaling),
        has_zeros_(matrix.has_zeros),
        wide_scales_(matrix.wide_scales),
        factor_(form_of(matrix.block_type).factor / kRaise),
        levels_(lane_bytes(form_of(matrix.block_type).levels) + kMiddle) {}

  QUANTUI_INLINE Bytes step(const uint8_t* strips, int index) const {
    if constexpr (!LevelBits) return four_codes<Bits, kSumBits>(strips, index);
    return look_up(reinterpret_cast<const uint8_t*>(&levels_), four_codes<Bits, Bits>(strips, index));
  }

  // `part` counts from the start of the group. Each test of the scaling begins with the codes that can have it.
  QUANTUI_INLINE Factors factors(const uint8_t* group, int part) const {
    constexpr bool kMayHaveMinimums = Columns == 32 && Parts == 1 && !LevelBits && (Bits == 4 || Bits == 5);
    const auto floats = [=](int index) { return load_float16(group + 2 * kLanes * index); };
    const auto bytes = [=](int index) { return lane_bytes(group + kLanes * index); };
    if (Parts == 2 && Bits == 2) {
      const LaneBytes both = bytes(4 + part);
      return less_minimums(floats(0) * as_floats(both & 15), floats(1) * as_floats(both >> 4));
    }
    if (kMayHaveMinimums && scaling_ == Scaling::kSixBits) {
      const LaneBytes upper = bytes(4 + part), pair = bytes(12 + part / 2);
      const LaneBytes minimums = (upper >> 2 & 48) | ((part % 2 ? pair >> 4 : pair) & 15);
      return less_minimums(floats(0) * as_floats(upper & 63), floats(1) * as_floats(minimums));
    }
    if (kMayHaveMinimums && scaling_ == Scaling::kOffset) return less_minimums(floats(0), splat(0) - floats(1));
    if (LevelBits && Parts == 1 && scaling_ == Scaling::kExponent) {
      return {low_bits_as_exponent(load_uint8(group) + splat(kRounder)) * splat(factor_), splat(0)};
    }
    if (LevelBits && Parts == 2 && scaling_ == Scaling::kFloats) return {floats(part) * splat(factor_), splat(0)};
    if (Parts == 2 || (LevelBits && scaling_ == Scaling::kBytes)) {
      return {floats(0) * splat(factor_) * (as_floats(bytes(2 + part)) - splat(128)), splat(0)};
    }
    const Floats scales = lowered(wide_scales_ ? load_as<Element::kFloat32>(group) : floats(0));
    if (!has_zeros_) return {scales, splat(0)};
    const Floats zeros = load_uint8(group + kLanes * (wide_scales_ ? 4 : 2));
    return {scales, multiply_add(zeros, splat(-kRaise), splat(kMiddle)) * scales};
  }

 private:
  static constexpr int kRaise = LevelBits ? 1 : 1 << (kSumBits - Bits);
  static constexpr uint8_t kMiddle = 1 << (kSumBits - 1);

  static QUANTUI_INLINE Floats lowered(Floats scales) { return kRaise == 1 ? scales : scales * splat(1.f / kRaise); }

  static QUANTUI_INLINE Factors less_minimums(Floats scales, Floats minimums) {
    return {lowered(scales), multiply_add(scales, splat(1 << (Bits - 1)), splat(0) - minimums)};
  }

  const Scaling scaling_;
  const bool has_zeros_, wide_scales_;
  const float factor_;
  const LaneBytes levels_;
};

template <class Type>
struct Named {
  using type = Type;
};

// Calls `body` with the `Codes` that reads a matrix, by name. Types that differ only in their scaling share one.
template <int Columns, int Type = int(BlockType::kCount) - 1, class Body>
QUANTUI_INLINE auto with_codes(const Matrix& matrix, Body body) {
  if constexpr (Columns == 32 && Type > 0) {
    constexpr const BlockForm& kForm = kBlockForms[Type];
    if (matrix.block_type != BlockType(Type)) return with_codes<Columns, Type - 1>(matrix, body);
    return body(Named<Codes<kForm.bits, Columns, Columns / kForm.sub_block, kForm.level_bits>>{});
  } else {
    return with_bits(matrix.bits, [&](auto bits) { return body(Named<Codes<decltype(bits)::value, Columns>>{}); });
  }
}
