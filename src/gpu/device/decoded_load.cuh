// The port that loads a quantized tensor's values.
#pragma once

#include "gpu/device/codes.cuh"

namespace fusemm::device {

/// A vector has 1 or 8 codes, which share their scale.
template <class Spec, class Source, tile::CodedRef kCoded>
struct DecodedLoad : PortBase<Spec> {
  using Base = PortBase<Spec>;
  static constexpr int kVector = Source::kRef.vector;
  static constexpr int kVectors = Base::kSubtileColumns / kVector;
  static constexpr int kBits = bits_of(kCoded.code);
  /// 4-bit codes are neighbours in memory only in pairs.
  static constexpr int kWords = kVector == 1 || kBits == 2 ? 1 : 16 / kBits;

  struct Fetched {
    u32 words[kWords];
    u32 scales;
    u32 zero_points;
    /// Byte 0: the first code's shift in its word. Byte 1: that of the scale and the zero point.
    u32 shifts;
  };
  Fetched fetched[Base::kSubtileRows][kVectors];
  Fetched current[Base::kSubtileRows][kVectors];
  f32 tensor_scale = 1;

  FUSEMM_INLINE void start(typename Base::Here here) {
    if constexpr (kCoded.table == tile::TableType::ue4m3) tensor_scale = *Source::base(here.params, 3);
  }

  FUSEMM_INLINE void fetch(typename Base::Here here, Subtile subtile) {
    constexpr tile::CodedRef kLocal = kCoded;
    const auto part = [&](int index) { return global_at<const u32>(here.params, Source::kRef.slot + index); };
#pragma unroll
    for (int index = 0; index < Base::kSubtileRows * kVectors; ++index) {
      const auto row = here.row(subtile.row_block, index / kVectors);
      const auto column = here.column(subtile.column_block, index % kVectors * kVector);
      // An element outside the tensor reads code 0, and is never used.
      const i64 offset = here.has_row(row) && here.has_column(column)
                             ? here.params.words[Source::kRef.slot + 4] +
                                   Source::offset(here.params, here.batch, row, column)
                             : 0;
      const tile::Field first = field_of(kLocal.code, offset & -kVector);
      const tile::Field entry = kLocal.entry_of(here.params.digits, offset);
      Fetched& own = fetched[index / kVectors][index % kVectors];
#pragma unroll
      for (int word = 0; word < kWords; ++word)
        own.words[word] = part(0)[first.word + word * (kBits == 4 ? 4 : 1)];
      own.scales = part(1)[entry.word];
      own.zero_points = kLocal.has_zero_points ? part(2)[entry.word] : 0;
      own.shifts = first.shift | entry.shift << 8;
    }
  }

  FUSEMM_INLINE void read(typename Base::Here, Subtile, u32) {
#pragma unroll
    for (int index = 0; index < Base::kSubtileRows * kVectors; ++index)
      current[index / kVectors][index % kVectors] = fetched[index / kVectors][index % kVectors];
  }

  FUSEMM_INLINE f32 get(typename Base::Here, ElementCoord at) const {
    const Fetched& own = current[at.row][at.column / kVector];
    const int place = at.column % kVector;
    const u32 word = own.words[place * kWords / kVector] >> own.shifts % 32;
    f32 code = code_value<kCoded.code>(word, kBits == 4 ? place % 2 * 16 : place * kBits % 32);
    if constexpr (kCoded.has_zero_points) code -= table_value<kCoded.table>(own.zero_points, own.shifts >> 8);
    return code * (table_value<kCoded.table>(own.scales, own.shifts >> 8) * tensor_scale);
  }
};

}  // namespace fusemm::device
