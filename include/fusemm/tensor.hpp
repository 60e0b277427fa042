#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#pragma GCC visibility push(default)
namespace fusemm {

enum class DType : std::uint8_t { boolean, u8, i8, i16, i32, i64, e4m3, e5m2, f16, bf16, f32, f64 };

/// "bool", "uint8", "int8" to "int64", "e4m3", "e5m2", "f16", "bf16", "f32" or "f64".
std::string_view to_string(DType dtype);
DType parse_dtype(std::string_view name);
int bits_of(DType dtype);

inline constexpr int kMaxRank = 8;

/// Up to kMaxRank sizes, strides or axes, held in place. Adding more throws InvalidArgument.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const std::int64_t> values);

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] const std::int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const std::int64_t* end() const { return values_.data() + size_; }
  std::int64_t* begin() { return values_.data(); }
  std::int64_t* end() { return values_.data() + size_; }
  std::int64_t operator[](std::int64_t axis) const { return begin()[axis]; }
  std::int64_t& operator[](std::int64_t axis) { return begin()[axis]; }
  void push_back(std::int64_t value);

  friend bool operator==(const Dims& a, const Dims& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  std::array<std::int64_t, kMaxRank> values_{};
  int size_ = 0;
};

/// As in "[3, 4]".
std::string to_string(const Dims& dims);

/// Row-major strides, in elements.
Dims contiguous_strides(const Dims& shape);

struct Device {
  enum class Kind : std::uint8_t { cpu, cuda };
  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }
  friend bool operator==(const Device&, const Device&) = default;
};

/// "cpu" or, for example, "cuda:0".
std::string to_string(Device device);

/// Someone else's memory, seen as a tensor. Strides count elements and may be zero or negative.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::f32;
  Dims shape;
  Dims strides;
  Device device;

  TensorView() = default;
  TensorView(void* address, DType type, const Dims& sizes, const Dims& steps, Device where = {})
      : data(address), dtype(type), shape(sizes), strides(steps), device(where) {}
  /// A row-major tensor.
  TensorView(void* address, DType type, const Dims& sizes, Device where = {})
      : TensorView(address, type, sizes, contiguous_strides(sizes), where) {}
};

}  // namespace fusemm
#pragma GCC visibility pop
