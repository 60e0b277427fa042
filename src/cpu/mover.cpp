#include "cpu/mover.hpp"

#include <cstdlib>
#include <cstring>
#include <utility>

#include "core/convert.hpp"
#include "core/dtype.hpp"
#include "cpu/lookup.hpp"

namespace fusemm::cpu {
namespace {

/// What is converted at a time when the elements are not adjacent on both sides.
constexpr Extent kSubtile = {16, 64};
constexpr std::int64_t kBufferBytes = kSubtile.rows * kSubtile.columns * sizeof(double);

void flip(Source& from, Target& to, Extent& extent) {
  from = from.transposed();
  to = to.transposed();
  std::swap(extent.rows, extent.columns);
}

template <int kBytes>
void copy_elements(Source from, Target to, Extent extent) {
  if (std::abs(to.pitch) < std::abs(to.stride) && extent.rows > 1) flip(from, to, extent);
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    for (std::int64_t column = 0; column < extent.columns; ++column) {
      std::memcpy(to.from(row, column, kBytes).data, from.from(row, column, kBytes).data, kBytes);
    }
  }
}

/// Fills each row with its one element.
void repeat_words(Source from, Target to, Extent extent) {
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    std::uint32_t word = 0;
    std::memcpy(&word, from.from(row, 0, sizeof word).data, sizeof word);
    std::byte* const words = to.from(row, 0, sizeof word).data;
#pragma omp simd
    for (std::int64_t column = 0; column < extent.columns; ++column) {
      std::memcpy(words + column * sizeof word, &word, sizeof word);
    }
  }
}

}  // namespace

Mover::Mover(const simd::Routines& routines, DType from, DType to)
    : routines_(&routines),
      convert_(routines.convert(from, to)),
      from_(from),
      to_(to),
      from_bytes_(bytes_of(from)),
      to_bytes_(bytes_of(to)) {}

void Mover::move(Source from, Target to, Extent extent) const {
  if (from.stride == 0 && to.stride == 1 && from_ == to_ && to_bytes_ == 4)
    return repeat_words(from, to, extent);
  // From here on, the source is read along its rows if that can be done in order.
  if (extent.columns == 1 || (from.stride != 1 && from.pitch == 1 && extent.rows > 1)) flip(from, to, extent);
  if (from.stride == 1 && to.stride == 1) return convert(from, to, extent);
  if (from_ == to_) return rearrange(from, to, extent, to_bytes_);
  for (std::int64_t row = 0; row < extent.rows; row += kSubtile.rows) {
    for (std::int64_t column = 0; column < extent.columns; column += kSubtile.columns) {
      move_through_buffers(
          from.from(row, column, from_bytes_), to.from(row, column, to_bytes_),
          {std::min(kSubtile.rows, extent.rows - row), std::min(kSubtile.columns, extent.columns - column)});
    }
  }
}

void Mover::move_through_buffers(Source from, Target to, Extent extent) const {
  alignas(64) std::byte gathered[kBufferBytes];
  alignas(64) std::byte converted[kBufferBytes];
  if (from.stride != 1) {
    rearrange(from, {gathered, extent.columns}, extent, from_bytes_);
    from = {gathered, extent.columns};
  }
  if (to.stride == 1) return convert(from, to, extent);
  convert(from, {converted, extent.columns}, extent);
  rearrange({converted, extent.columns}, to, extent, to_bytes_);
}

void Mover::rearrange(Source from, Target to, Extent extent, std::int64_t bytes) const {
  if (from.stride == 1 && to.pitch == 1 && bytes >= 4) {
    const simd::Transpose transpose = bytes == 4 ? routines_->transpose4 : routines_->transpose8;
    return transpose(from.data, from.pitch, to.data, to.stride, extent);
  }
  switch (bytes) {
    case 1: return copy_elements<1>(from, to, extent);
    case 2: return copy_elements<2>(from, to, extent);
    case 4: return copy_elements<4>(from, to, extent);
    default: return copy_elements<8>(from, to, extent);
  }
}

void Mover::convert(Source from, Target to, Extent extent) const {
  if (convert_ != nullptr) return convert_(from.data, from.pitch, to.data, to.pitch, extent);
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    for (std::int64_t column = 0; column < extent.columns; ++column) {
      const Element element = load_element(from.from(row, column, from_bytes_).data, from_);
      store_element(to.from(row, column, to_bytes_).data, element, from_, to_);
    }
  }
}

void Mover::gather(const Call& call, const lower::Access& from, const Block& block, Target to) const {
  const std::byte* const base = call.address(from);
  for_each_patch(call, from, block, [&](const Patch& patch) {
    move({base + patch.offset * from_bytes_, patch.pitch, patch.stride},
         to.from(patch.row, patch.column, to_bytes_), patch.extent);
  });
}

void Mover::scatter(Source from, const Call& call, const lower::Access& to, const Block& block) const {
  std::byte* const base = call.address(to);
  for_each_patch(call, to, block, [&](const Patch& patch) {
    move(from.from(patch.row, patch.column, from_bytes_),
         {base + patch.offset * to_bytes_, patch.pitch, patch.stride}, patch.extent);
  });
}

}  // namespace fusemm::cpu
