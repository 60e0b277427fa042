// Keeps the best few of each row.
#pragma once

#include <span>

#include "cpu/fold.hpp"
#include "lower/ranking.hpp"

namespace fusemm::cpu {

/// Each share of the columns has its own list for each row. They are merged at the end.
class TopKFold final : public Fold {
 public:
  /// Keeps references to the step and the reduction.
  TopKFold(const lower::Step& step, const lower::Reduction& reduction, const Schedule& schedule,
           MemoryPlan& scratch, MemoryPlan& shared);

  void clear(const Call& call) const override;
  void finish(const Call& call) const override;
  void begin(const Call& call, const std::array<std::int64_t, 3>& share, std::byte* scratch) const override;
  void add(const Block& strip, const simd::Strip& values, const simd::Strip& positions,
           std::byte* scratch) const override;

 private:
  /// The lists of one share of the columns, row after row.
  [[nodiscard]] lower::RankedElement* lists_of(const Call& call, std::int64_t share) const;
  [[nodiscard]] std::span<lower::RankedElement> list_at(lower::RankedElement* lists, std::int64_t row) const;
  template <class T>
  void add_rows(const Block& strip, const simd::Strip& values, lower::RankedElement* lists) const;

  const lower::Step* step_;
  const lower::Access* positions_;
  lower::TopK top_;
  DType type_;
  int threads_;
  std::int64_t shares_;
  std::int64_t lists_at_;      ///< In shared memory.
  std::int64_t own_lists_at_;  ///< In scratch memory: where the running task's are.
};

}  // namespace fusemm::cpu
