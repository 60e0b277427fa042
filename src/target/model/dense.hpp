// The arithmetic of a main loop, once its operands have been found.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/convert.hpp"

namespace fusemm::model {

/// Row-major. Every operand and accumulator type fits an f64 exactly.
class Matrix {
 public:
  /// multiply_add() works on squares of this side, so both extents are padded to it.
  static constexpr std::int64_t kSquare = 4;

  /// Of zeros.
  void reset(std::int64_t rows, std::int64_t columns);

  [[nodiscard]] std::int64_t pitch() const { return pitch_; }
  double* row(std::int64_t index) { return values_.data() + index * pitch_; }
  [[nodiscard]] const double* row(std::int64_t index) const { return values_.data() + index * pitch_; }

 private:
  std::vector<double> values_;
  std::int64_t pitch_ = 0;
};

/// Reads `count` neighbouring operand elements into every `stride`-th place of `to`.
void widen(const std::byte* from, DType dtype, std::int64_t count, double* to, std::int64_t stride);

struct ProductSizes {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t k = 0;
};

/// Adds to `accumulators` one step's product of `left` and `right`, whose rows both run along K. The step is
/// summed in f64; each total is then rounded, or wrapped, to `accumulator`.
void multiply_add(const Matrix& left, const Matrix& right, ProductSizes sizes, DType accumulator,
                  Matrix& accumulators);

/// What an accumulator of that type keeps of `sum`.
inline double accumulated(double sum, DType accumulator) {
  if (accumulator == DType::f32) return static_cast<float>(sum);
  return accumulator == DType::i32 ? static_cast<std::int32_t>(static_cast<std::int64_t>(sum)) : sum;
}

inline Element element_of_sum(double sum, DType accumulator) {
  return accumulator == DType::i32 ? Element{.integer = static_cast<std::int64_t>(sum)}
                                   : Element{.real = sum};
}

inline double number_of(Element element) { return element.real + static_cast<double>(element.integer); }

}  // namespace fusemm::model
