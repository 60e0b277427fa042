// Copies between any two layouts and element types.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/patch.hpp"
#include "cpu/simd/routines.hpp"

namespace fusemm::cpu {

struct Call;

/// Element (row, column) lies at data + row * pitch + column * stride, in elements.
template <class Byte>
struct Strided {
  Byte* data = nullptr;
  std::int64_t pitch = 0;
  std::int64_t stride = 1;

  [[nodiscard]] Strided transposed() const { return {data, stride, pitch}; }
  [[nodiscard]] Strided from(std::int64_t row, std::int64_t column, std::int64_t element_bytes) const {
    return {data + (row * pitch + column * stride) * element_bytes, pitch, stride};
  }
};
using Source = Strided<const std::byte>;
using Target = Strided<std::byte>;

/// Converts as `cast` does, and touches only the elements that it is given.
class Mover {
 public:
  Mover() = default;
  Mover(const simd::Routines& routines, DType from, DType to);

  void move(Source from, Target to, Extent extent) const;

  void gather(const Call& call, const lower::Access& from, const Block& block, Target to) const;
  void scatter(Source from, const Call& call, const lower::Access& to, const Block& block) const;

  [[nodiscard]] std::int64_t from_bytes() const { return from_bytes_; }
  [[nodiscard]] std::int64_t to_bytes() const { return to_bytes_; }

 private:
  void convert(Source from, Target to, Extent extent) const;
  /// Copies elements of `bytes` each without converting them.
  void rearrange(Source from, Target to, Extent extent, std::int64_t bytes) const;
  void move_through_buffers(Source from, Target to, Extent extent) const;

  const simd::Routines* routines_ = nullptr;
  simd::Convert convert_ = nullptr;
  DType from_ = DType::f32;
  DType to_ = DType::f32;
  std::int64_t from_bytes_ = 0;
  std::int64_t to_bytes_ = 0;
};

}  // namespace fusemm::cpu
