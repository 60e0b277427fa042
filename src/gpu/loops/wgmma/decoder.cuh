// How a thread of the wgmma kernel turns a stage's codes into the four words that it gives one instruction.
// Word w holds two neighbours along K, of the thread's row w % 2 of a block, in half w / 2 of the
// instruction's K.
#pragma once

#include "gpu/device/codes.cuh"

namespace fusemm::device {

inline constexpr int kDecodedInstructionK = 16;

/// For codes whose rows run along K. Without kScalesCodes, it leaves the scales to the sums.
template <class Spec, class Segment, bool kScalesCodes>
class RowDecoder {
  using Left = typename Segment::Left;
  using Element = typename Segment::Right::Element;
  using Pair = Pairs<Element>;
  static constexpr tile::Shape kShape = Spec::kShape;

 public:
  /// Its values are too small by this factor. NVFP4 thus takes one multiplication, by a scale that bf16
  /// holds.
  static constexpr f32 kShortfall = kScalesCodes && kShape.code == Code::e2m1 && kSame<Element, bf16> &&
                                            Left::kScales.type == tile::TableType::ue4m3 &&
                                            Left::kScales.group <= 64 && !Left::kZeroPoints.exists()
                                        ? 256
                                        : 1;

  FUSEMM_INLINE RowDecoder(tile::ThreadCoord coord, u32 stage, const ScaleTables<Segment>& tables)
      : coord_(coord), stage_(stage), tables_(tables) {
    if constexpr (bits_of(kShape.code) == 4) {
#pragma unroll
      for (int i = 0; i < kShape.thread_rows(); ++i) nibbles_[i] = codes(i, coord.column.lane);
    }
  }

  /// It has read a step's 4-bit codes at once.
  struct Fetched {};
  FUSEMM_INLINE Fetched fetch(int /*block*/, int /*k*/) const { return {}; }

  FUSEMM_INLINE void decode(u32 (&words)[4], Fetched /*fetched*/, int block, int k) const {
#pragma unroll
    for (int word = 0; word < 4; ++word) words[word] = pair(2 * block + word % 2, k + word / 2 * 8);
  }

 private:
  FUSEMM_INLINE int row(int index) const { return kShape.map.rows.position(coord_.row, index); }

  /// 16 bytes of one of the thread's rows.
  FUSEMM_INLINE Vector<u32, 4> codes(int index, int vector) const {
    return shared_at<Vector<u32, 4>>(stage_ +
                                     tile::swizzled(row(index), 16 * vector, Left::kLoader.line_bytes));
  }

  /// The thread's two codes among the eight from `k` on.
  FUSEMM_INLINE u32 pair(int index, int k) const {
    if constexpr (kShortfall != 1) {
      // Two groups' scales convert together.
      constexpr int kGroup = Left::kScales.group;
      const int even = k / kGroup / 2 * 2 * kGroup;
      const u32 both = Pair::multiply(
          Pair::of(tables_.left_scale(even, row(index)), tables_.left_scale(even + kGroup, row(index))),
          Pair::of(0x1p126f / kShortfall, 0x1p126f / kShortfall));
      return Pair::multiply(Pair::least_e2m1(nibbles_[index].at[k / 32], k % 32 / 8),
                            Pair::twice(both, k / kGroup % 2));
    }
    u32 value;
    if constexpr (bits_of(kShape.code) == 4) {
      value = Pair::template from_nibbles<kShape.code>(nibbles_[index].at[k / 32], k % 32 / 8);
    } else {
      const Vector<u32, 4> bytes = codes(index, k / 16);
      value = Pair::template from_bytes<kShape.code>(bytes.at[k % 16 / 4], bytes.at[k % 16 / 4 + 1],
                                                     2 * coord_.column.lane);
    }
    if constexpr (Left::kZeroPoints.exists()) {
      const f32 zero = tables_.zero_point(k, row(index));
      value = Pair::subtract(value, Pair::of(zero, zero));
      // In two parts, since the rounding of a fraction would bias the whole group.
      const f32 rest = zero - widen(narrow<Element>(zero));
      if constexpr (!Pair::holds(Left::kZeroPoints.type)) value = Pair::subtract(value, Pair::of(rest, rest));
    }
    if constexpr (kScalesCodes && Left::kScales.exists()) {
      const f32 scale = tables_.left_scale(k, row(index));
      value = Pair::template scaled<Left::kScales.type>(value, scale, scale);
    }
    return value;
  }

  tile::ThreadCoord coord_;
  u32 stage_;
  ScaleTables<Segment> tables_;
  Vector<u32, 4> nibbles_[kShape.thread_rows()];
};

/// For codes whose K runs down their rows. A stage has a line for each k, in slices of 128 codes. Neighbours
/// along K have different scales.
template <class Spec, class Segment>
class TransposedDecoder {
  using Left = typename Segment::Left;
  using Element = typename Segment::Right::Element;
  using Pair = Pairs<Element>;
  static constexpr tile::Shape kShape = Spec::kShape;
  static constexpr bool kNibbles = bits_of(kShape.code) == 4;

 public:
  static constexpr f32 kShortfall = 1;

  FUSEMM_INLINE TransposedDecoder(tile::ThreadCoord coord, u32 stage, const ScaleTables<Segment>& tables)
      : coord_(coord), stage_(stage), tables_(tables) {}

  /// By half of the instruction's K. A byte of 4-bit codes holds both of the thread's rows.
  struct Fetched {
    u32 bytes[2][kNibbles ? 1 : 2][2];
    Vector<f32, 2> scales[2];
    Vector<f32, 2> zero_points[2];
  };

  FUSEMM_INLINE Fetched fetch(int block, int k) const {
    const u32 row = kShape.map.rows.position(coord_.row, 2 * block);
    Fetched fetched;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 line = k + 8 * half + 2 * coord_.column.lane;
      fetched.scales[half] = tables_.left_scales(row, line);
      fetched.zero_points[half] = tables_.zero_points(row, line);
#pragma unroll
      for (int index = 0; index < (kNibbles ? 2 : 4); ++index)
        fetched.bytes[half][index / 2][index % 2] =
            byte_of(row + index / 2 * 8, k + 8 * half, index % 2 ^ flips());
    }
    return fetched;
  }

  FUSEMM_INLINE void decode(u32 (&words)[4], const Fetched& fetched, int /*block*/, int /*k*/) const {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int half = word / 2;
      const u32(&bytes)[2] = fetched.bytes[half][kNibbles ? 0 : word % 2];
      const u32 both = __byte_perm(bytes[0], bytes[1], flips() != 0 ? 0x1014 : 0x1410);
      const auto value = [&](int at) {
        const f32 code = code_value<kShape.code>(both, 16 * at + (kNibbles ? word % 2 * 4 : 0));
        return (code - fetched.zero_points[half].at[at]) * fetched.scales[half].at[at];
      };
      if constexpr (kNibbles && kSame<Element, bf16> && !Left::kZeroPoints.exists()) {
        const auto [low, high] = fetched.scales[half].at;
        words[word] = Pair::template scaled<Left::kScales.type>(
            Pair::template from_nibbles<kShape.code>(both, word % 2), low, high);
      } else {
        words[word] = Pair::of(value(0), value(1));
      }
    }
  }

 private:
  /// Even lines of 64 bytes have only half the banks, so every other lane starts with its odd line.
  FUSEMM_INLINE u32 flips() const { return kNibbles ? coord_.column.lane % 2 : 0; }

  /// The one that holds a row's code, in the first or second of the thread's lines among the eight from `k`
  /// on.
  FUSEMM_INLINE u32 byte_of(u32 row, u32 k, u32 second) const {
    constexpr tile::BoxLoader kLoader = Left::kLoader;
    const tile::Field field = tile::field_of(kShape.code, row % 128);
    // The swizzle repeats after eight lines.
    return shared_at<u8>(stage_ + row / 128 * kLoader.slice_bytes() + k * kLoader.line_bytes +
                         tile::swizzled(2 * coord_.column.lane + second, 4 * field.word + field.shift / 8,
                                        kLoader.line_bytes));
  }

  tile::ThreadCoord coord_;
  u32 stage_;
  ScaleTables<Segment> tables_;
};

}  // namespace fusemm::device
