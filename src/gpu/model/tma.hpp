// The tensor memory accelerator: it moves a box between a tensor map and shared memory.
#pragma once

#include "gpu/model/parameters.hpp"

namespace fusemm::model {

/// Counted in a tensor's rows and columns, whichever way its memory runs.
struct BoxSize {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
};

/// Where the hardware puts the byte of a box that would be at `address` without a swizzle.
constexpr std::int64_t hardware_swizzle(std::int64_t address, std::int64_t line_bytes) {
  return address ^ (address / tile::kLineBytes % (line_bytes / kChunkBytes) * kChunkBytes);
}

class TmaTensor {
 public:
  /// Fails if the driver would not encode the map, or if it is not what the kernel expects.
  TmaTensor(const Parameters& parameters, const tile::TensorRef& ref, DType dtype, BoxSize box,
            int panel = 0);

  [[nodiscard]] bool rounds_to_tf32() const { return map_.rounds_to_tf32; }
  [[nodiscard]] std::int64_t box_bytes() const { return map_.box[1] * line_bytes_; }
  [[nodiscard]] tile::TmaCoordinates corner(int batch, std::int64_t row, std::int64_t column,
                                            std::int64_t end_line) const;

  /// Zeros stand in for what lies outside the map. Fails if any of the box's first `needed` rows and columns
  /// lie outside.
  void load(const tile::TmaCoordinates& corner, BoxSize needed, Region& shared, std::int64_t offset) const;
  /// Leaves out what lies outside the map, except that a line ends on a whole chunk.
  void store(const tile::TmaCoordinates& corner, Region& shared, std::int64_t offset) const;

 private:
  /// The part of a box that is inside the map.
  struct Clip {
    std::int64_t offset = 0;
    std::int64_t line_bytes = 0;
    std::int64_t lines = 0;
  };

  void check_map() const;
  [[nodiscard]] Clip clip(const tile::TmaCoordinates& corner, const Region& shared,
                          std::int64_t offset) const;

  const tile::FastDigit* digits_;
  const tile::TensorRef& ref_;
  const gpu::TensorMapPlan& map_;
  Region& region_;
  std::int64_t element_bytes_;
  std::int64_t line_bytes_;
};

}  // namespace fusemm::model
