// Interprets a step's program over strips that stay in L1, then folds and stores the results.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "cpu/call.hpp"
#include "cpu/fold.hpp"
#include "cpu/program.hpp"

namespace fusemm::cpu {

/// Lives as long as one task, on one thread.
class StripEpilogue final : public Sink {
 public:
  /// `share` names the task, as in Schedule::shares.
  StripEpilogue(const lower::Step& step, const StripProgram& program, const StepFolds& folds,
                const Call& call, const std::array<std::int64_t, 3>& share, std::byte* scratch);
  StripEpilogue(const StripEpilogue&) = delete;
  StripEpilogue& operator=(const StripEpilogue&) = delete;
  ~StripEpilogue() override;

  void expect(const Block& block, PrefetchQueue& queue) const override;
  [[nodiscard]] Target destination(const Block& block) const override;
  void take(const Block& block, const AccumulatorView& accumulators) override;

 private:
  void run_strip(const Block& strip, const AccumulatorView& accumulators);
  [[nodiscard]] simd::Strip evaluate(const Operation& operation, const Block& strip,
                                     const AccumulatorView& accumulators) const;
  [[nodiscard]] simd::Strip load(const Operation& operation, const Block& block, Target result) const;
  void add_members(const Operation& operation, const Block& block, Target result) const;
  void write_indices(const Operation& operation, const Block& block, Target result) const;
  void cast(const Operation& operation, Extent extent, Target result) const;
  void reduce_rows(const Operation& operation, Extent extent, Target result) const;

  const lower::Step& step_;
  const StripProgram& program_;
  const StepFolds& folds_;
  const Call& call_;
  std::byte* scratch_;
  simd::Strip* strips_;  ///< For each operation.
};

}  // namespace fusemm::cpu
