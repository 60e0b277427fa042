#include "gpu/plan/program_analysis.hpp"

#include <algorithm>
#include <limits>

#include "core/dtype.hpp"
#include "lower/digits.hpp"

namespace fusemm::gpu {
namespace {

using ir::Op;

/// About how many machine instructions it takes.
int weight_of(const lower::Instruction& instruction) {
  const bool is_fast = instruction.may_approximate;
  switch (instruction.op) {
    case Op::matmul:
    case Op::constant:
    case Op::scalar: return 0;
    case Op::arange: return 4;
    case Op::rsqrt: return 6;
    case Op::floor_divide:
    case Op::remainder: return 30;
    case Op::exp: return is_fast ? 5 : 10;
    case Op::div:
    case Op::sqrt: return is_fast ? 6 : 14;
    case Op::sigmoid: return is_fast ? 9 : 26;
    case Op::log:
    case Op::tanh:
    case Op::expm1:
    case Op::erf: return 22;
    case Op::log1p: return 30;
    case Op::log10: return 60;
    case Op::erfc: return is_fast ? 18 : 45;
    case Op::sin:
    case Op::cos:
    case Op::pow: return 100;
    case Op::topk_positions: return 2;
    case Op::argmax:
    case Op::argmin:
    case Op::logsumexp:
    case Op::sumexp: return 7;
    default: return 1;
  }
}

/// Whether the value is the same for all elements of a tile. `is_uniform` has the answers for earlier
/// instructions.
bool is_same_throughout(const lower::Step& step, const lower::Instruction& instruction,
                        const std::vector<bool>& is_uniform) {
  if (instruction.op == Op::input) {
    const lower::Access& load = step.loads[instruction.slot];
    return !load.lookup && is_broadcast(load.map.row) && is_broadcast(load.map.column);
  }
  return instruction.op != Op::matmul && instruction.op != Op::arange &&
         std::ranges::all_of(operands_of(instruction), [&](int operand) { return is_uniform[operand]; });
}

/// For each instruction: whether it runs for every element, and not only for a picked column.
std::vector<bool> runs_for_each_element(const lower::Step& step) {
  std::vector<bool> runs(step.program.size());
  for (const lower::Store& store : step.stores) runs[store.value] = true;
  for (const lower::Reduction& reduction : step.reductions) {
    if (!picked_column(step, reduction)) runs[reduction.value] = runs[reduction.position] = true;
  }
  for (std::size_t at = runs.size(); at-- > 0;) {
    for (const int operand : operands_of(step.program[at])) runs[operand] = runs[operand] || runs[at];
  }
  return runs;
}

}  // namespace

std::vector<bool> row_values_of(const lower::Step& step) {
  std::vector<bool> found;
  for (const lower::Instruction& instruction : step.program) {
    const bool varies =
        instruction.op == Op::matmul || instruction.op == Op::arange || instruction.op == Op::input;
    found.push_back(
        ir::info(instruction.op).kind == ir::OpKind::reduction ||
        (!varies && std::ranges::all_of(operands_of(instruction), [&](int at) { return found[at]; })));
  }
  return found;
}

bool divides_by_constant(const lower::Step& step, const lower::Instruction& instruction) {
  constexpr double kLargestDivisor = 1 << 24;
  if (instruction.op != Op::div || instruction.dtype != DType::f32) return false;
  const lower::Instruction& divisor = step.program[instruction.operands[1]];
  return divisor.op == Op::constant && divisor.literal.real > 1 && divisor.literal.real <= kLargestDivisor;
}

std::optional<PickedColumn> picked_column(const lower::Step& step, const lower::Reduction& reduction) {
  const std::vector<lower::Instruction>& program = step.program;
  const lower::Instruction& masked = program[reduction.value];
  if (reduction.op != Op::sum || reduction.over_rows || masked.op != Op::where) return std::nullopt;
  const lower::Instruction& mask = program[masked.operands[0]];
  const lower::Instruction& filler = program[masked.operands[2]];
  if (mask.op != Op::equal || filler.op != Op::constant || filler.literal != ir::Literal{})
    return std::nullopt;
  const auto uncast = [&](int at) -> const lower::Instruction& {
    const bool is_cast = program[at].op == Op::cast && program[at].dtype == DType::i32 &&
                         step.columns <= std::numeric_limits<int>::max();
    return program[is_cast ? program[at].operands[0] : at];
  };
  for (const int side : {0, 1}) {
    const lower::Instruction& columns = uncast(mask.operands.at(side));
    const lower::Instruction& label = uncast(mask.operands.at(1 - side));
    if (columns.op != Op::arange || label.op != Op::input) continue;
    const auto& [offset, batch, row, column] = step.indices[columns.slot];
    const lower::Access& load = step.loads[label.slot];
    if (offset == 0 && is_broadcast(batch) && is_broadcast(row) &&
        column == lower::Digits{{step.columns, 1}} && !load.lookup && is_broadcast(load.map.column))
      return PickedColumn{masked.operands[1], mask.operands.at(1 - side)};
  }
  return std::nullopt;
}

int program_weight(const lower::Step& step) {
  const int repeats = reduces_in_program(step) ? 2 : 1;

  int weight = static_cast<int>(step.stores.size()) * repeats;
  // The compiler works out once what is the same for all elements, such as dropout's keys.
  std::vector<bool> is_uniform;
  const std::vector<bool> runs = runs_for_each_element(step);
  // It also computes a row's quantization scale once for the row.
  const auto is_for_a_row = [](const lower::Store& store) { return is_broadcast(store.target.map.column); };
  const bool stores_scales = repeats > 1 && std::ranges::any_of(step.stores, is_for_a_row);
  const std::vector<bool> is_scale = stores_scales ? row_values_of(step) : std::vector<bool>(runs.size());
  const std::vector<int> passes = stores_scales ? passes_of(step) : std::vector<int>();
  for (const lower::Instruction& instruction : step.program) {
    is_uniform.push_back(is_same_throughout(step, instruction, is_uniform));
    const std::size_t at = is_uniform.size() - 1;
    if (!runs[at] || (is_scale[at] && ir::info(instruction.op).kind != ir::OpKind::reduction)) continue;
    // Codes are made in the second pass alone.
    const int times = stores_scales && passes[at] > 0 ? 1 : repeats;
    if (divides_by_constant(step, instruction)) {
      weight += 5 * times;
    } else if (is_floating(instruction.dtype) || !is_uniform.back()) {
      weight += weight_of(instruction) * (instruction.dtype == DType::f64 ? 3 : 1) * times;
    }
  }
  for (const lower::Reduction& reduction : step.reductions) {
    if (picked_column(step, reduction)) continue;
    weight += weight_of({.op = reduction.op}) * (reduction.over_columns ? 1 : 2) * repeats;
  }
  return weight;
}

}  // namespace fusemm::gpu
