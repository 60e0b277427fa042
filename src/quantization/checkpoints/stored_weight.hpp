// How one quantized weight lies in a checkpoint. Each format only fills this in, from its config and the
// files' headers. Checking and reading it is the same for all.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/quantized_form.hpp"
#include "fusemm/quantized.hpp"
#include "io/shards.hpp"
#include "quantization/checkpoints/packing.hpp"

namespace fusemm::quantization {

/// A tensor of the files that is part of a weight.
struct StoredPart {
  std::string name;
  DType dtype = DType::f32;
  Dims shape;                  ///< The file's, or another of as many elements.
  bool is_transposed = false;  ///< It has the weight's inputs before its outputs.
  /// After any transpose. Fields hold their values plus half their range.
  std::optional<WordPacking> packing;

  /// With the outputs first. Throws InvalidArgument if it has fewer than two axes.
  [[nodiscard]] Dims matrix_shape() const;
  /// Throws an InvalidArgument that says what it is, and that it must be `wanted`.
  [[noreturn]] void refuse(std::string_view wanted) const;
  /// Refuses it unless it has this type and, with the outputs first, this shape.
  void require(DType wanted_dtype, const Dims& wanted_shape) const;
};

/// How GPTQ's first version took 1 from each zero point.
enum class ZeroPointBias : std::uint8_t {
  none,
  by_field,  ///< A 0 wraps around.
  by_word,   ///< A 0 borrows from the next field.
};

struct StoredWeight {
  StoredPart codes;
  StoredPart scales;
  QuantizedForm form;
  DType dtype = DType::f32;            ///< What it acts as.
  bool is_grouped_by_outputs = false;  ///< `form` and the parts are those of its transpose.

  std::optional<StoredPart> zero_points;
  ZeroPointBias zero_point_bias = ZeroPointBias::none;
  bool is_said_to_be_symmetric = false;
  /// One for the weight, or one for each matrix of a stack.
  std::optional<StoredPart> global_scale;
  bool global_scale_divides = false;
  /// The group of each column.
  std::optional<StoredPart> group_indices;
  /// As in QuantizedParts: the codes already lie in this order.
  std::optional<StoredPart> column_order;

  /// With the outputs first.
  [[nodiscard]] Dims shape() const;
  /// Throws InvalidArgument unless the types and shapes of its parts agree.
  void check() const;
  /// On the host.
  [[nodiscard]] Quantized read(const io::Shards& shards, const MemoryOptions& memory) const;
};

/// The elements of a part that must be of integers.
std::vector<std::int64_t> read_integers(const io::Shards& shards, const StoredPart& part);

}  // namespace fusemm::quantization
