// Reductions: vector code summarises each strip, and the summaries are combined in a fixed order.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "cpu/call.hpp"
#include "cpu/memory.hpp"
#include "cpu/mover.hpp"
#include "cpu/schedule.hpp"
#include "lower/interpret.hpp"

namespace fusemm::cpu {

/// One reduction op over one register type, with room in scratch memory for `capacity` summaries.
class Summariser {
 public:
  using State = lower::Reducer::State;

  Summariser(const simd::Routines& routines, ir::Op op, DType type, std::int64_t capacity,
             MemoryPlan& scratch);

  [[nodiscard]] const simd::Folders& folders() const { return folders_; }
  [[nodiscard]] const lower::Reducer& reducer() const { return reducer_; }
  /// Those from number `first` on.
  [[nodiscard]] simd::Summaries summaries(std::byte* scratch, std::int64_t first = 0) const;
  /// What summary number `index` says of its `count` elements.
  [[nodiscard]] State state(std::byte* scratch, std::int64_t index, std::int64_t count) const;

 private:
  simd::Folders folders_;
  lower::Reducer reducer_;
  DType type_;
  std::int64_t bytes_;
  bool has_exponentials_;
  bool has_positions_;
  std::int64_t values_at_;
  std::int64_t extras_at_;
};

/// One of a step's reductions. Tasks that reach the same output keep their own states for it, in different
/// slots, so the result does not depend on which thread ran what, or when.
class Fold {
 public:
  virtual ~Fold() = default;

  /// Before the tasks, and after them.
  virtual void clear(const Call& call) const = 0;
  virtual void finish(const Call& call) const = 0;

  /// A task's calls come in this order: begin, then for each block enter and add for its strips, then end.
  virtual void begin(const Call& call, const std::array<std::int64_t, 3>& share,
                     std::byte* scratch) const = 0;
  virtual void enter(const Block& /*block*/, std::byte* /*scratch*/) const {}
  virtual void add(const Block& strip, const simd::Strip& values, const simd::Strip& positions,
                   std::byte* scratch) const = 0;
  virtual void end(std::byte* /*scratch*/) const {}
};

using StepFolds = std::vector<std::unique_ptr<const Fold>>;

/// A reduction to one value for each output.
class SummaryFold final : public Fold {
 public:
  /// Keeps a reference to the reduction.
  SummaryFold(const lower::Step& step, const lower::Reduction& reduction, const simd::Routines& routines,
              const Schedule& schedule, std::int64_t strip_rows, MemoryPlan& scratch, MemoryPlan& shared);

  void clear(const Call& call) const override;
  void finish(const Call& call) const override;
  void begin(const Call& call, const std::array<std::int64_t, 3>& share, std::byte* scratch) const override;
  void enter(const Block& block, std::byte* scratch) const override;
  void add(const Block& strip, const simd::Strip& values, const simd::Strip& positions,
           std::byte* scratch) const override;
  void end(std::byte* scratch) const override;

 private:
  using State = Summariser::State;

  /// Where a task stands. Summaries of columns run on from block to block, while the columns stay the same.
  struct FoldProgress {
    State* states = nullptr;
    Block open;  ///< The rows and columns that the running summaries cover.
  };

  /// Under SumOrder::fixed, a reduction down the columns transposes its tile and folds the rows of that. So
  /// the bits do not depend on which axis the layout has made the step's rows.
  struct TransposedTile {
    Mover mover;
    std::int64_t lines;  ///< The columns of a tile.
    std::int64_t end;    ///< Of the step's rows.
    std::int64_t at;     ///< In scratch memory.
  };

  void add_transposed(const TransposedTile& transposed, const Block& strip, const simd::Strip& values,
                      std::byte* scratch) const;
  [[nodiscard]] FoldProgress& progress(std::byte* scratch) const;
  [[nodiscard]] State* states_of(const FoldProgress& progress, std::int64_t batch) const;
  template <class Visit>
  void for_each_output_range(const Visit& visit) const;

  const lower::Reduction* reduction_;
  Summariser summariser_;
  int threads_;
  lower::Digits batch_numbers_;  ///< From a batch to its number among the output's batches.
  lower::Digits output_digits_;  ///< From an output's number to its offset in the target.
  std::int64_t batch_outputs_;
  std::int64_t outputs_;
  std::array<std::int64_t, 3> slot_strides_{};
  std::int64_t slots_ = 1;
  std::int64_t progress_at_;
  std::int64_t states_at_;
  std::optional<TransposedTile> transposed_;
};

}  // namespace fusemm::cpu
