// A step's program, made ready to run over strips: each instruction gets its routine and its memory.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "cpu/fold.hpp"
#include "cpu/machine.hpp"
#include "cpu/memory.hpp"
#include "cpu/mover.hpp"
#include "lower/step.hpp"

namespace fusemm::cpu {

/// The type of a strip that holds values of `dtype`.
DType strip_type(DType dtype);

struct Operation {
  const lower::Instruction* instruction = nullptr;
  std::vector<int> operands;  ///< The instruction's, unless it has absorbed one of them.
  DType type = DType::f32;    ///< Of its strip.
  /// A value is computed only along the axes on which it varies.
  bool by_row = false;
  bool by_column = false;
  bool is_uniform = false;   ///< The same in the whole step, so it is computed once for each task.
  bool is_absorbed = false;  ///< Its only reader computes it.
  bool may_borrow = false;   ///< A load whose strip can be the tensor's own memory.
  std::int64_t at = 0;       ///< Where its strip lies in scratch memory.

  simd::Pointwise pointwise = nullptr;
  Mover read;                  ///< Into its strip.
  std::optional<Mover> round;  ///< Of a cast, to a type that strips do not hold.
  std::optional<Summariser> summariser;
};

struct StripProgram {
  /// A side input or output that is too large to stay in cache, and so is worth prefetching.
  struct Prefetched {
    const lower::Access* access;
    std::int64_t element_bytes;
  };

  /// Keeps references into the step.
  StripProgram(const lower::Step& step, const Machine& machine, const Schedule& schedule,
               MemoryPlan& scratch);

  Extent strip;  ///< The largest, which is small enough for all live values to stay in L1.
  std::vector<Operation> operations;
  std::vector<int> varying;   ///< The positions of those that run for each strip.
  std::vector<Mover> stores;  ///< For each of the step's.
  std::vector<Prefetched> prefetched;
  bool only_copies;  ///< It stores one product as it is, in rows of adjacent elements.
  std::int64_t accumulator_bytes;
  std::int64_t strips_at;   ///< In scratch memory: a simd::Strip for each operation.
  std::int64_t rounded_at;  ///< Room for one strip of any type.
};

}  // namespace fusemm::cpu
