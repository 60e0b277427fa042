// What a running kernel knows: its launch's tables, and through them its tensors.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "gpu/plan/main_loop.hpp"
#include "target/model/dense.hpp"
#include "target/model/memory.hpp"

namespace fusemm::model {

/// The widest load or store, and the unit in which TMA and the tensor cores move memory.
inline constexpr int kChunkBytes = 16;

/// Where an address word points.
struct Address {
  Region* region = nullptr;
  std::int64_t offset = 0;
};

/// One panel of a tensor that threads reach with plain loads and stores.
class CheckedTensor {
 public:
  CheckedTensor(const gpu::Launch& launch, const tile::TensorRef& ref, Address base,
                std::int64_t element_bytes)
      : digits_(launch.tables.digits.data()),
        is_wide_(launch.wide_indices),
        ref_(ref),
        base_(base),
        element_bytes_(element_bytes) {}

  /// In elements, by the kernel's own arithmetic.
  [[nodiscard]] std::int64_t offset(int batch, std::int64_t row, std::int64_t column) const {
    if (is_wide_) return ref_.offset<tile::i64>(digits_, batch, row, column);
    return ref_.offset(digits_, batch, static_cast<int>(row), static_cast<int>(column));
  }

  /// The first `count` elements of a vector.
  [[nodiscard]] const std::byte* read(std::int64_t offset, std::int64_t count = 1, int vector = 1) const {
    return base_.region->read(base_.offset + offset * element_bytes_, count * element_bytes_,
                              vector * element_bytes_);
  }
  [[nodiscard]] std::byte* write(std::int64_t offset, int vector = 1) const {
    return base_.region->write(base_.offset + offset * element_bytes_, vector * element_bytes_,
                               vector * element_bytes_);
  }

 private:
  const tile::FastDigit* digits_;
  bool is_wide_;
  const tile::TensorRef& ref_;
  Address base_;
  std::int64_t element_bytes_;
};

struct Parameters;

/// An index, as the kernel follows it.
class CheckedLookup {
 public:
  CheckedLookup(const Parameters& parameters, const tile::LookupRef& ref);

  [[nodiscard]] std::int64_t extent() const { return extent_; }
  [[nodiscard]] std::int64_t entry(int batch, std::int64_t row, std::int64_t column) const {
    return index_.offset(batch, row, column);
  }
  [[nodiscard]] std::int64_t value(std::int64_t entry) const;
  /// What it adds to an offset. Nothing, where a store skips the element. Fails where the kernel would.
  [[nodiscard]] std::optional<std::int64_t> offset(std::int64_t entry) const;
  /// The same for each member of a list.
  [[nodiscard]] std::vector<std::int64_t> member_offsets(std::int64_t entry) const;

 private:
  [[nodiscard]] std::int64_t offset_of_place(std::int64_t place) const;

  const gpu::Launch& launch_;
  const tile::LookupRef& ref_;
  CheckedTensor index_;
  std::int64_t extent_;
  Address members_;
};

/// How many of the `count` indices from `first` on are below `extent`.
inline std::int64_t count_inside(std::int64_t first, std::int64_t count, std::int64_t extent) {
  return std::clamp<std::int64_t>(extent - first, 0, count);
}

using HostItem = tile::WorkItem<tile::i64>;

/// One block of the cluster that is running.
struct ThreadBlock {
  Region shared;
  HostItem item;
  std::int64_t rows = 0;  ///< The rows and columns of its tile that are in bounds.
  std::int64_t columns = 0;
  std::vector<Matrix> accumulators;  ///< For each panel.

  [[nodiscard]] bool is_inside() const { return rows > 0 && columns > 0; }
};

/// Each look-up fails if the tables do not hold what it asks for.
struct Parameters {
  const gpu::Launch& launch;
  GlobalMemory& memory;

  [[nodiscard]] const gpu::Word& word(int slot, gpu::Word::Kind kind) const;
  [[nodiscard]] Address address(int slot) const;
  [[nodiscard]] CheckedTensor tensor(const tile::TensorRef& ref, std::int64_t element_bytes,
                                     int panel = 0) const;
  [[nodiscard]] Element scalar(int slot) const;
  /// The values of the program's `scalar` instructions.
  [[nodiscard]] std::vector<Element> scalars() const;

  [[nodiscard]] std::optional<CheckedLookup> lookup(const tile::LookupRef& ref) const;

  void check_digits(const tile::TensorRef& ref) const;
  /// Fails unless all elements of a vector along `axis` share one entry of the index.
  void check_one_entry(const tile::AxisRef& axis, int vector) const;
  /// Fails unless a vector's elements are neighbours both along `axis` and in memory.
  void check_vector(const tile::AxisRef& axis, int vector, std::int64_t element_bytes) const;
};

inline int panels_of(const tile::Shape& shape) { return shape.left_panels * shape.right_panels; }

}  // namespace fusemm::model
