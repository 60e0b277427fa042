// What the planner may assume about addresses, and the scratch that a candidate asks for.
#pragma once

#include <bit>
#include <cstdint>
#include <span>
#include <vector>

#include "core/dtype.hpp"
#include "gpu/plan/partial_sums.hpp"
#include "lower/problem.hpp"
#include "lower/step.hpp"

namespace fusemm::gpu {

class Memory {
 public:
  /// Scratch is numbered after the `temporaries` that exist.
  Memory(const lower::Problem& problem, int temporaries, UnfoldedSums unfolded = {})
      : problem_(&problem), first_scratch_(temporaries), unfolded_(std::move(unfolded)) {}

  /// Null, unless the buffer's elements were left as partial sums.
  [[nodiscard]] const PartialSums* partial_sums_of(lower::Buffer buffer) const {
    const auto found = unfolded_.find(buffer.index);
    return buffer.kind == lower::Buffer::Kind::temporary && found != unfolded_.end() ? &found->second
                                                                                     : nullptr;
  }

  [[nodiscard]] const QuantizedForm& form_of(lower::Buffer argument) const {
    return problem_->arguments[argument.index].quantized.value();
  }

  /// The alignment in bytes that the first elements of all the accesses have.
  [[nodiscard]] int alignment(std::span<const lower::Access> accesses) const {
    std::uint64_t bits = lower::kMaxAlignment;
    for (const auto& [buffer, dtype, map, lookup, is_decoded] : accesses) {
      bits |= static_cast<std::uint64_t>(map.offset * bytes_of(dtype));
      if (buffer.kind == lower::Buffer::Kind::argument) bits |= problem_->arguments[buffer.index].alignment;
      if (buffer.kind == lower::Buffer::Kind::result) bits |= problem_->results[buffer.index].alignment;
    }
    return 1 << std::countr_zero(bits);
  }

  lower::Buffer allocate(std::int64_t bytes) {
    scratch_bytes_.push_back(bytes);
    return {lower::Buffer::Kind::temporary, first_scratch_ + static_cast<int>(scratch_bytes_.size()) - 1};
  }

  [[nodiscard]] const std::vector<std::int64_t>& scratch_bytes() const { return scratch_bytes_; }

 private:
  const lower::Problem* problem_;
  int first_scratch_;
  UnfoldedSums unfolded_;
  std::vector<std::int64_t> scratch_bytes_;
};

}  // namespace fusemm::gpu
