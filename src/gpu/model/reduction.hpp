// One reduction of a step: the port that writes each warp's partial results, and the kernel that folds them.
#pragma once

#include <unordered_map>

#include "gpu/model/warp.hpp"
#include "target/model/interpreter.hpp"

namespace fusemm::model {

class ReductionPort {
 public:
  ReductionPort(const Parameters& parameters, const Interpreter& program, std::size_t index);

  /// Takes the values that the program has just given.
  void write_partials(const Warp& warp);
  /// Replays this reduction's blocks of the fold kernel.
  void fold() const;

 private:
  using State = lower::Reducer::State;

  struct KeptState {
    State state;
    WarpName warp;  ///< The only one that may add to it.
  };

  void check_plan() const;
  /// Reduces `count` of the program's values, `stride` apart.
  [[nodiscard]] State fold_run(std::int64_t first, std::int64_t count, std::int64_t stride) const;
  [[nodiscard]] tile::SweepSlot sweep_slot(const Warp& warp) const;
  void write(const Warp& warp, std::int64_t row, std::int64_t column, const State& state);
  [[nodiscard]] State fold_output(std::int64_t output) const;

  Parameters parameters_;
  const Interpreter& program_;
  std::size_t index_;
  const gpu::Port& port_;
  const gpu::FoldPlan& plan_;
  lower::Reducer reducer_;
  CheckedTensor partials_;
  /// The model's states are larger than the GPU's, so they are kept here, by their offsets on the GPU.
  std::unordered_map<std::int64_t, KeptState> states_;
};

}  // namespace fusemm::model
