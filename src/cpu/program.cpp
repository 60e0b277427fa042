#include "cpu/program.hpp"

#include <algorithm>
#include <span>
#include <utility>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "cpu/operand.hpp"
#include "cpu/roles.hpp"
#include "cpu/sum_order.hpp"
#include "fusemm/error.hpp"

namespace fusemm::cpu {
namespace {

using ir::Op;
using simd::kChunk;

Extent choose_strip(const lower::Step& step, const Machine& machine, const Schedule& schedule) {
  const std::int64_t elements = machine.l1_bytes / 10;
  // Folding columns gains from tall strips, and everything else from wide ones.
  const bool tall = std::any_of(step.reductions.begin(), step.reductions.end(),
                                [](const lower::Reduction& reduction) { return !reduction.over_columns; });
  const std::int64_t widest = tall ? elements / simd::kPanelLines : elements;
  const bool spans_tile = lower::reduces_in_program(step) || ordered_axes(step, schedule.order)[2];
  const std::int64_t strips = spans_tile ? 1 : ceil_div(schedule.tile_columns, widest);
  const std::int64_t columns = round_up(ceil_div(schedule.tile_columns, strips), kChunk);
  return {std::clamp<std::int64_t>(elements / columns, 1, step.rows), columns};
}

void find_variation(const lower::Step& step, std::span<const Operation> earlier, Operation& operation) {
  const lower::Instruction& instruction = *operation.instruction;
  if (instruction.op == Op::input || instruction.op == Op::arange) {
    const auto note = [&](const lower::IndexMap& map) {
      operation.by_row |= !lower::is_broadcast(map.row);
      operation.by_column |= !lower::is_broadcast(map.column) || step.columns < kChunk;
    };
    instruction.op == Op::input ? for_each_map(step.loads[instruction.slot], note)
                                : note(step.indices[instruction.slot]);
    return;
  }
  operation.by_row = operation.by_column = instruction.op == Op::matmul;
  operation.is_uniform = instruction.op != Op::matmul;
  for (const int operand : operands_of(instruction)) {
    operation.by_row |= earlier[operand].by_row;
    operation.by_column |= earlier[operand].by_column;
    operation.is_uniform &= earlier[operand].is_uniform;
  }
  if (ir::info(instruction.op).kind == ir::OpKind::reduction)
    operation.by_column = operation.is_uniform = false;
}

void find_routine(const lower::Step& step, const simd::Routines& routines, SumOrder order,
                  Operation& operation) {
  const lower::Instruction& instruction = *operation.instruction;
  if (instruction.op == Op::input) {
    const DType stored = step.loads[instruction.slot].dtype;
    operation.read = Mover(routines, stored, operation.type);
    operation.may_borrow = stored == operation.type && operation.by_column;
  }
  if (ir::info(instruction.op).kind != ir::OpKind::pointwise) return;
  const DType operand = strip_type(step.program[operands_of(instruction).back()].dtype);
  if (is_conversion(instruction.op)) {
    if (instruction.dtype != operation.type) operation.round = Mover(routines, operand, instruction.dtype);
    operation.read = Mover(routines, operation.round ? instruction.dtype : operand, operation.type);
    return;
  }
  // Which elements share a vector depends on the number of rows.
  const auto find = order == SumOrder::fixed ? routines.lanewise : routines.pointwise;
  operation.pointwise = find(instruction.op, operand);
  if (operation.pointwise == nullptr) {
    throw Unsupported(text("{} of {} values", ir::info(instruction.op).name, to_string(operand)));
  }
}

/// Lets an f32 operation also do the one before it, if nothing else reads that. It saves a pass over a strip.
void absorb_operand(const lower::Step& step, const simd::Routines& routines, SumOrder order,
                    std::span<const int> uses, std::span<Operation> earlier, Operation& operation) {
  const lower::Instruction& second = *operation.instruction;
  if (operation.type != DType::f32 || operation.operands.size() != 2) return;
  for (const int side : {0, 1}) {
    Operation& first = earlier[second.operands[side]];
    if (uses[second.operands[side]] != 1 || first.operands.size() != 2 || !first.by_row || !first.by_column)
      continue;
    const bool contracts = first.instruction->op == Op::mul && second.op != Op::mul;
    // With one row nothing varies by row, so only larger batches would contract, and their bits would differ.
    if (contracts && (order == SumOrder::fixed || lower::contracted_side(step, uses, second) != side))
      continue;
    const simd::Pointwise both = routines.chain(first.instruction->op, second.op, side);
    if (both == nullptr) continue;
    operation.pointwise = both;
    operation.operands = std::exchange(first.operands, {});
    operation.operands.push_back(second.operands[1 - side]);
    first.is_absorbed = true;
    return;
  }
}

std::vector<StripProgram::Prefetched> find_prefetched(const lower::Step& step, const Machine& machine) {
  std::vector<StripProgram::Prefetched> prefetched;
  const auto consider = [&](const lower::Access& access) {
    const std::int64_t bytes = bytes_of(access.dtype);
    if (!access.lookup && !lower::is_broadcast(access.map.row) && !lower::is_broadcast(access.map.column) &&
        step.batches * step.rows * step.columns > machine.l2_bytes / bytes) {
      prefetched.push_back({&access, bytes});
    }
  };
  for (const lower::Access& load : step.loads) consider(load);
  for (const lower::Store& store : step.stores) consider(store.target);
  return prefetched;
}

bool is_copy_of_product(const lower::Step& step) {
  if (!step.product || step.product->panels() != 1 || step.stores.size() != 1) return false;
  const lower::Access& target = step.stores[0].target;
  return !target.lookup && step.reductions.empty() && step.program[step.stores[0].value].op == Op::matmul &&
         target.dtype == accumulator_type(*step.product) && target.map.row.size() <= 1 &&
         target.map.column.size() <= 1 && is_dense(target.map.column);
}

/// For each value, the position of the last instruction that reads it; past the end if it is an output.
std::vector<int> last_uses(const lower::Step& step, std::span<const Operation> operations) {
  const int count = static_cast<int>(step.program.size());
  std::vector<int> last(count);
  for (int position = 0; position < count; ++position) {
    for (const int operand : operations[position].operands) last[operand] = position;
  }
  for (const lower::Store& store : step.stores) last[store.value] = count;
  for (const lower::Reduction& reduction : step.reductions)
    last[reduction.value] = last[reduction.position] = count;
  return last;
}

/// A dead value's memory goes to the next one that needs any, while it is still in cache.
void place_strips(const lower::Step& step, std::int64_t strip_bytes, std::vector<Operation>& operations,
                  MemoryPlan& scratch) {
  std::vector<int> last = last_uses(step, operations);
  std::vector<std::int64_t> vacant;
  for (int position = 0; position < std::ssize(operations); ++position) {
    Operation& operation = operations[position];
    if (operation.is_absorbed) continue;
    if (operation.is_uniform || operation.instruction->op == Op::matmul) {
      operation.at = scratch.reserve(kChunk * bytes_of(operation.type));
      last[position] = -1;
    } else if (vacant.empty()) {
      operation.at = scratch.reserve(strip_bytes);
    } else {
      operation.at = vacant.back();
      vacant.pop_back();
    }
    for (const int operand : operation.operands) {
      if (last[operand] != position) continue;
      vacant.push_back(operations[operand].at);
      last[operand] = -1;
    }
  }
}

}  // namespace

DType strip_type(DType dtype) { return dtype == DType::boolean ? DType::i32 : register_type(dtype); }

StripProgram::StripProgram(const lower::Step& step, const Machine& machine, const Schedule& schedule,
                           MemoryPlan& scratch)
    : strip(choose_strip(step, machine, schedule)),
      prefetched(find_prefetched(step, machine)),
      only_copies(is_copy_of_product(step)),
      accumulator_bytes(step.product ? bytes_of(accumulator_type(*step.product)) : 0),
      strips_at(scratch.reserve(std::ssize(step.program) * std::int64_t{sizeof(simd::Strip)})) {
  const simd::Routines& routines = *machine.simd.routines;
  const std::vector<int> uses = lower::count_uses(step);
  for (const lower::Instruction& instruction : step.program) {
    const std::span<const int> operands = operands_of(instruction);
    Operation operation{.instruction = &instruction,
                        .operands = {operands.begin(), operands.end()},
                        .type = strip_type(instruction.dtype)};
    find_variation(step, operations, operation);
    find_routine(step, routines, schedule.order, operation);
    absorb_operand(step, routines, schedule.order, uses, operations, operation);
    if (ir::info(instruction.op).kind == ir::OpKind::reduction) {
      operation.summariser.emplace(routines, instruction.op, operation.type, strip.rows, scratch);
    }
    if (!operation.is_uniform) varying.push_back(static_cast<int>(operations.size()));
    operations.push_back(operation);
  }
  std::erase_if(varying, [&](int position) { return operations[position].is_absorbed; });
  for (const lower::Store& store : step.stores) {
    stores.emplace_back(routines, operations[store.value].type, store.target.dtype);
    // An earlier store may overwrite the tensor in place.
    operations[store.value].may_borrow = false;
  }
  // The extra lines keep strips from starting in the same cache set.
  const std::int64_t strip_bytes = strip.rows * strip.columns * bytes_of(DType::f64) + 5 * kCacheLine;
  rounded_at = scratch.reserve(strip_bytes);
  place_strips(step, strip_bytes, operations, scratch);
}

}  // namespace fusemm::cpu
