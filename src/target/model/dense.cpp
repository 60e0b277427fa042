#include "target/model/dense.hpp"

#include <cstring>

#include "core/dtype.hpp"
#include "core/integers.hpp"

namespace fusemm::model {
namespace {

/// The value of every bit pattern.
template <DType kType>
const float* values_of() {
  static const std::vector<float> values = [] {
    std::vector<float> all(std::size_t{1} << bits_of(kType));
    for (std::size_t bits = 0; bits < all.size(); ++bits) all[bits] = decode_float(bits, kType);
    return all;
  }();
  return values.data();
}

template <class Stored, class Decode>
void widen_as(const std::byte* from, std::int64_t count, double* to, std::int64_t stride, Decode decode) {
  for (std::int64_t i = 0; i < count; ++i) {
    Stored stored;
    std::memcpy(&stored, from + i * sizeof stored, sizeof stored);
    to[i * stride] = decode(stored);
  }
}

}  // namespace

void Matrix::reset(std::int64_t rows, std::int64_t columns) {
  pitch_ = round_up(columns, kSquare);
  values_.assign(round_up(rows, kSquare) * pitch_, 0.0);
}

void widen(const std::byte* from, DType dtype, std::int64_t count, double* to, std::int64_t stride) {
  const auto by_table = [](const float* values) {
    return [values](std::size_t bits) { return values[bits]; };
  };
  const auto plain = [](auto value) { return value; };
  switch (dtype) {
    case DType::e4m3:
      return widen_as<std::uint8_t>(from, count, to, stride, by_table(values_of<DType::e4m3>()));
    case DType::e5m2:
      return widen_as<std::uint8_t>(from, count, to, stride, by_table(values_of<DType::e5m2>()));
    case DType::f16:
      return widen_as<std::uint16_t>(from, count, to, stride, by_table(values_of<DType::f16>()));
    case DType::bf16:
      return widen_as<std::uint16_t>(from, count, to, stride, by_table(values_of<DType::bf16>()));
    case DType::i8: return widen_as<std::int8_t>(from, count, to, stride, plain);
    case DType::f32: return widen_as<float>(from, count, to, stride, plain);
    case DType::f64: return widen_as<double>(from, count, to, stride, plain);
    default: break;
  }
  for (std::int64_t i = 0; i < count; ++i)
    to[i * stride] = number_of(load_element(from + i * bytes_of(dtype), dtype));
}

void multiply_add(const Matrix& left, const Matrix& right, ProductSizes sizes, DType accumulator,
                  Matrix& accumulators) {
  constexpr int kSide = Matrix::kSquare;
  for (std::int64_t row = 0; row < sizes.rows; row += kSide) {
    for (std::int64_t column = 0; column < sizes.columns; column += kSide) {
      double square[kSide * kSide] = {};
      for (std::int64_t k = 0; k < sizes.k; ++k) {
        const double* const a = left.row(k) + row;
        const double* const b = right.row(k) + column;
#pragma GCC unroll 16
        for (int i = 0; i < kSide * kSide; ++i) square[i] += a[i / kSide] * b[i % kSide];
      }
#pragma GCC unroll 16
      for (int i = 0; i < kSide * kSide; ++i)
        accumulators.row(row + i / kSide)[column + i % kSide] += square[i];
    }
  }
  for (std::int64_t row = 0; row < sizes.rows; ++row) {
    double* const line = accumulators.row(row);
    for (std::int64_t column = 0; column < sizes.columns; ++column)
      line[column] = accumulated(line[column], accumulator);
  }
}

}  // namespace fusemm::model
