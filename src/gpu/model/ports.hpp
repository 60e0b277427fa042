// The ports through which a warp's side inputs and outputs move.
#pragma once

#include <optional>

#include "gpu/model/tma.hpp"
#include "gpu/model/warp.hpp"
#include "target/model/interpreter.hpp"

namespace fusemm::model {

/// The shared memory that a port takes, over all warps.
std::optional<Area> area_of(const gpu::Port& port, DType dtype, const tile::Shape& shape);

class TensorPort {
 public:
  /// Fails if the port's class in gpu/device cannot serve this tensor in this kernel.
  TensorPort(const Parameters& parameters, const gpu::Port& port, DType dtype);

  void load(const Warp& warp, Plane& values) const;
  void store(const Warp& warp, const Plane& values, DType type) const;

  /// What one subtile of it adds to a load barrier.
  [[nodiscard]] int staged_load_bytes() const {
    return port_.kind == gpu::PortKind::staged_load ? buffer_.bytes() : 0;
  }

 private:
  /// One of a warp's subtiles, in its buffer.
  struct BufferedSubtile {
    tile::TmaCoordinates corner;
    std::int64_t offset = 0;  ///< In shared memory.
    std::int64_t first = 0;   ///< In a Plane.
    BoxSize inside;
  };

  void check_kind(const Parameters& parameters) const;
  [[nodiscard]] BufferedSubtile subtile_at(const Warp& warp, int position) const;
  /// The offset of the vector at the warp's row `i` and column `j`. Nothing, if a store skips it.
  [[nodiscard]] std::optional<std::int64_t> offset_of(const Warp& warp, std::int64_t i, std::int64_t j) const;
  void load_sums(const Warp& warp, Plane& values) const;
  [[nodiscard]] float decoded(std::int64_t first, int place) const;
  void load_folded(const Warp& warp, Plane& values) const;
  void load_staged(const Warp& warp, Plane& values) const;
  /// Stores the warp's first `columns` columns.
  void store_down_columns(const Warp& warp, const Plane& values, DType type, std::int64_t columns) const;
  void store_staged(const Warp& warp, const Plane& values, DType type) const;

  const tile::Shape& shape_;
  const gpu::Port& port_;
  DType dtype_;
  int element_bytes_;
  int vector_;
  bool may_store_padding_;
  tile::SubtileBuffer buffer_;
  std::optional<CheckedTensor> tensor_;
  std::optional<TmaTensor> boxes_;
  std::optional<CheckedLookup> lookup_;
  std::int64_t slots_ = 0;  ///< These two are of a folded load.
  double factor_ = 1;
  /// For a decoded load: its scales, zero points and tensor scale, and then the offset of its first code.
  std::vector<CheckedTensor> tables_;
  std::int64_t first_code_ = 0;
  const tile::FastDigit* digits_;
};

}  // namespace fusemm::model
