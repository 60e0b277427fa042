// One step, shared out among threads.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "cpu/call.hpp"
#include "cpu/fold.hpp"
#include "cpu/product.hpp"
#include "cpu/program.hpp"
#include "cpu/tile_accumulators.hpp"

namespace fusemm::cpu {

class StepRunner {
 public:
  /// Keeps a reference to the step.
  StepRunner(const lower::Step& step, const Machine& machine, const Schedule& schedule);

  /// For all threads together.
  [[nodiscard]] std::int64_t scratch_bytes() const { return scratch_.bytes() * schedule_.threads; }
  /// What the threads need of Call::shared.
  [[nodiscard]] std::int64_t shared_bytes() const { return shared_.bytes(); }

  void run(const Call& call, std::byte* scratch) const;

 private:
  /// Its tiles are numbered so that neighbours have the same resident lines.
  struct Task {
    std::array<std::int64_t, 3> share;
    Range batches;
    Range down;
    Range across;

    [[nodiscard]] std::int64_t tiles() const { return batches.count * down.count * across.count; }
  };

  /// What a thread does before its first task.
  [[nodiscard]] auto starter(std::byte* scratch) const;
  [[nodiscard]] Task task_at(std::int64_t index) const;
  [[nodiscard]] Block tile_at(const Task& task, std::int64_t index) const;
  void run_task(const Call& call, const Task& task, std::byte* scratch) const;
  void run_split(const Call& call, std::byte* scratch) const;
  [[nodiscard]] std::byte* partial_sums(const Call& call, std::int64_t task, std::int64_t split) const;
  void finish_split_tile(const Call& call, std::int64_t task, const Block& tile, std::byte* scratch) const;

  const lower::Step& step_;
  Schedule schedule_;
  MemoryPlan scratch_;
  MemoryPlan shared_;
  StripProgram program_;
  std::unique_ptr<TileProduct> product_;
  StepFolds folds_;
  std::int64_t tiles_down_;
  std::int64_t tiles_across_;

  // Only when K is split.
  std::optional<TileAccumulators::Geometry> partials_;
  std::int64_t partials_at_ = 0;
};

}  // namespace fusemm::cpu
