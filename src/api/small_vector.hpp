#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

namespace fusemm::api {

/// A growing array of plain values that allocates only past kInPlace of them.
template <class T, std::size_t kInPlace>
class SmallVector {
 public:
  SmallVector() {}  // NOLINT(modernize-use-equals-default): `= default` could zero the whole array

  void push_back(T value) {
    if (size_ >= kInPlace) return spill(value);
    in_place_[size_++] = value;
  }

  /// Keeps what it has allocated.
  void clear() { size_ = 0; }

  [[nodiscard]] std::span<const T> span() const {
    return {size_ <= kInPlace ? in_place_.data() : spilled_.data(), size_};
  }

 private:
  [[gnu::noinline]] void spill(T value) {
    if (size_ == kInPlace) spilled_.assign(in_place_.begin(), in_place_.end());
    spilled_.push_back(value);
    ++size_;
  }

  std::array<T, kInPlace> in_place_;
  std::vector<T> spilled_;
  std::size_t size_ = 0;
};

}  // namespace fusemm::api
