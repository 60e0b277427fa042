// Results that candidates write in place of the caller's, and the check of what they wrote.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lower/problem.hpp"
#include "tune/rig.hpp"

namespace fusemm::tune {

/// They have the strides and alignment of the real results.
class ScratchResults {
 public:
  /// For each result: all its bytes, gaps included, or evenly spread windows of a large one.
  using Sample = std::vector<std::vector<char>>;

  /// Throws std::bad_alloc, also for results whose strides span far more memory than they fill.
  ScratchResults(Rig& rig, const lower::Problem& problem, std::span<void* const> arguments);

  [[nodiscard]] const std::vector<void*>& addresses() const { return addresses_; }

  /// Fills them with NaN, so that an element which is not written shows. An update starts as its argument.
  void poison();
  Sample sample();

  /// Describes how `found` differs from `trusted`. Nothing, if another order of adding could explain it.
  [[nodiscard]] std::optional<std::string> difference(const Sample& trusted, const Sample& found) const;

 private:
  struct Allocation {
    std::shared_ptr<void> memory;
    std::size_t bytes = 0;
    DType dtype = DType::f32;
    /// For an update: the bytes that its argument spans, which are copied to the end of `memory`.
    std::span<const char> updated;
  };

  Rig& rig_;
  std::vector<Allocation> blocks_;
  std::vector<void*> addresses_;
  double tolerance_;
  bool has_jumps_;
};

}  // namespace fusemm::tune
