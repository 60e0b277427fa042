// How a thread of the wgmma kernel turns a stage's codes into the four registers of a wgmma's A fragment.
// Register w holds two neighbours along K. They are of the thread's row w % 2 in a 64-row block, and in half
// w / 2 of the instruction's K.
#pragma once

#include "gpu/device/codes.cuh"

namespace fusemm::device {

inline constexpr int kDecodedInstructionK = 16;

/// For codes whose rows run along K. Without kScalesCodes, the multiplier scales each chunk's sums instead.
template <class Spec, class Segment, bool kScalesCodes>
class RowDecoder {
  using Left = typename Segment::Left;
  using Element = typename Segment::Right::Element;
  using Pair = Pairs<Element>;
  static constexpr tile::Shape kShape = Spec::kShape;

  static constexpr int kGroup = Left::kScales.group;
  static constexpr int kPairs = tile::larger(kShape.tile_k / kGroup / 2, 1);
  /// Whether the scales of two neighbouring groups are converted by one instruction.
  static constexpr bool kScalesInPairs =
      kScalesCodes && Pair::holds(Left::kScales.type) && kGroup < kShape.tile_k;

 public:
  /// The decoded values are too small by this factor, which the multiplier makes up at the end. For NVFP4,
  /// the scale times 2^126 / 256 then fits in bf16, so one multiply both decodes and scales.
  static constexpr f32 kShortfall = kScalesInPairs && kShape.code == Code::e2m1 && kSame<Element, bf16> &&
                                            Left::kScales.type == tile::TableType::ue4m3
                                        ? 256
                                        : 1;
  static_assert(kShortfall == 1 || !Left::kZeroPoints.exists(), "8-bit tables never have zero points");

  FUSEMM_INLINE RowDecoder(tile::ThreadCoord coord, u32 stage, const ScaleTables<Segment>& tables)
      : coord_(coord), stage_(stage), tables_(tables) {
    if constexpr (bits_of(kShape.code) == 4) {
#pragma unroll
      for (int i = 0; i < kShape.thread_rows(); ++i) nibbles_[i] = codes(i, coord.column.lane);
    }
    if constexpr (kScalesInPairs) {
#pragma unroll
      for (int index = 0; index < kShape.thread_rows() * kPairs; ++index) {
        u32& both = scales_[index / kPairs][index % kPairs];
        both = tables.template left_scales_along<Element>(index % kPairs * 2 * kGroup, row(index / kPairs));
        if constexpr (kShortfall != 1)
          both = Pair::multiply(both, Pair::of(0x1p126f / kShortfall, 0x1p126f / kShortfall));
      }
    }
  }

  FUSEMM_INLINE void decode(u32 (&words)[4], int block, int k) const {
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

  FUSEMM_INLINE u32 scale_twice(int index, int k) const {
    return Pair::twice(scales_[index][k / kGroup / 2], k / kGroup % 2);
  }

  /// The thread's two codes among the eight from `k` on.
  FUSEMM_INLINE u32 pair(int index, int k) const {
    if constexpr (kShortfall != 1)
      return Pair::multiply(Pair::least_e2m1(nibbles_[index].at[k / 32], k % 32 / 8), scale_twice(index, k));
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
      // The zero point is subtracted in two parts, since rounding it would bias the whole group.
      const f32 rest = zero - widen(narrow<Element>(zero));
      if constexpr (!Pair::holds(Left::kZeroPoints.type)) value = Pair::subtract(value, Pair::of(rest, rest));
    }
    if constexpr (kScalesInPairs) {
      value = Pair::multiply(value, scale_twice(index, k));
    } else if constexpr (kScalesCodes && Left::kScales.exists()) {
      value = Pair::template scaled<Left::kScales.type>(value, tables_.left_scale(k, row(index)));
    }
    return value;
  }

  tile::ThreadCoord coord_;
  u32 stage_;
  ScaleTables<Segment> tables_;
  Vector<u32, 4> nibbles_[kShape.thread_rows()];
  u32 scales_[kShape.thread_rows()][kPairs];
};

/// For codes whose K runs down their rows. A stage has a line for each k, in slices of 128 codes. Neighbours
/// along K have different scales, so it decodes in f32.
template <class Spec, class Segment>
class TransposedDecoder {
 public:
  static constexpr f32 kShortfall = 1;

  FUSEMM_INLINE TransposedDecoder(tile::ThreadCoord coord, u32 stage, const ScaleTables<Segment>& tables)
      : coord_(coord), stage_(stage), tables_(tables) {}

  FUSEMM_INLINE void decode(u32 (&words)[4], int block, int k) const {
    const u32 row = kShape.map.rows.position(coord_.row, 2 * block);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 line = k + 8 * half + 2 * coord_.column.lane;
      const auto scales = tables_.left_scales(row, line);
      const auto zeros = tables_.zero_points(row, line);
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        // A byte of 4-bit codes holds both of the thread's rows.
        const Vector<u32, 2> bytes = two_bytes(kNibbles ? row : row + 8 * lower, k + 8 * half);
        const auto value = [&](int at) {
          return (code_value<kShape.code>(bytes.at[at], kNibbles ? 4 * lower : 0) - zeros.at[at]) *
                 scales.at[at];
        };
        words[2 * half + lower] = Pairs<typename Segment::Right::Element>::of(value(0), value(1));
      }
    }
  }

 private:
  using Left = typename Segment::Left;
  static constexpr tile::Shape kShape = Spec::kShape;
  static constexpr bool kNibbles = bits_of(kShape.code) == 4;

  /// The bytes that hold a row's code, in the thread's two lines among the eight from `k` on.
  FUSEMM_INLINE Vector<u32, 2> two_bytes(u32 row, u32 k) const {
    constexpr tile::BoxLoader kLoader = Left::kLoader;
    const tile::Field field = tile::field_of(kShape.code, row % 128);
    const u32 byte = 4 * field.word + field.shift / 8;
    // Even lines of 64 bytes have only half the banks, so every other lane starts with its odd line.
    const u32 flips = kNibbles ? coord_.column.lane % 2 : 0;
    const auto load = [&](u32 from) -> u32 {
      // The swizzle repeats after eight lines.
      return shared_at<u8>(stage_ + row / 128 * kLoader.slice_bytes() + k * kLoader.line_bytes +
                           tile::swizzled(2 * coord_.column.lane + from, byte, kLoader.line_bytes));
    };
    const u32 first = load(flips);
    const u32 second = load(flips ^ 1);
    return {flips != 0 ? second : first, flips != 0 ? first : second};
  }

  tile::ThreadCoord coord_;
  u32 stage_;
  ScaleTables<Segment> tables_;
};

}  // namespace fusemm::device
