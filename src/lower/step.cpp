#include "lower/step.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/dtype.hpp"

namespace fusemm::lower {

std::int64_t Product::k() const {
  std::int64_t total = 0;
  for (const Segment& segment : segments) total += segment.k;
  return total;
}

bool reduces_in_program(const Step& step) {
  return std::any_of(step.program.begin(), step.program.end(), [](const Instruction& instruction) {
    return ir::info(instruction.op).kind == ir::OpKind::reduction;
  });
}

Step transposed(Step step) {
  const auto transpose = [](IndexMap& map) { std::swap(map.row, map.column); };
  std::swap(step.rows, step.columns);
  if (step.product) {
    for (Segment& segment : step.product->segments) std::swap(segment.left, segment.right);
  }
  for (Access& load : step.loads) transpose(load.map);
  for (IndexMap& index : step.indices) transpose(index);
  for (Store& store : step.stores) transpose(store.target.map);
  for (Reduction& reduction : step.reductions) {
    transpose(reduction.target.map);
    std::swap(reduction.over_rows, reduction.over_columns);
  }
  return step;
}

std::vector<int> count_uses(const Step& step) {
  std::vector<int> uses(step.program.size());
  for (const Instruction& instruction : step.program) {
    for (const int operand : operands_of(instruction)) ++uses[operand];
  }
  for (const Store& store : step.stores) ++uses[store.value];
  for (const Reduction& reduction : step.reductions) ++uses[reduction.value];
  return uses;
}

std::vector<int> passes_of(const Step& step) {
  std::vector<int> passes;
  for (const Instruction& instruction : step.program) {
    int pass = 0;
    for (const int operand : operands_of(instruction)) pass = std::max(pass, passes[operand]);
    passes.push_back(pass + (ir::info(instruction.op).kind == ir::OpKind::reduction ? 1 : 0));
  }
  return passes;
}

std::optional<int> contracted_side(const Step& step, std::span<const int> uses, const Instruction& sum) {
  using ir::Op;
  if (!step.may_contract || (sum.op != Op::add && sum.op != Op::sub) || !is_floating(sum.dtype))
    return std::nullopt;
  const auto is_power_of_two = [&](int factor) {
    int exponent = 0;
    return step.program[factor].op == Op::constant &&
           std::abs(std::frexp(step.program[factor].literal.real, &exponent)) == 0.5;
  };
  for (const int side : {0, 1}) {
    const Instruction& product = step.program[sum.operands[side]];
    if (product.op != Op::mul || uses[sum.operands[side]] != 1) continue;
    if (sum.op == Op::add || is_power_of_two(product.operands[0]) || is_power_of_two(product.operands[1]))
      return side;
  }
  return std::nullopt;
}

}  // namespace fusemm::lower
