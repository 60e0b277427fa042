#include "lower/step.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/dtype.hpp"

namespace fusemm::lower {

std::int64_t grouped_extent(const Step& step) {
  const Groups::Axis axis = groups_of(step)->axis;
  return axis == Groups::Axis::k ? step.product->k() : axis == Groups::Axis::rows ? step.rows : step.columns;
}

std::vector<const Lookup*> lookups_of(const Step& step) {
  std::vector<const Lookup*> lookups;
  const auto note = [&](const Access& access, bool /*is_left*/ = false) {
    if (access.lookup) lookups.push_back(&*access.lookup);
  };
  if (step.product) for_each_access(*step.product, note);
  for (const Access& load : step.loads) note(load);
  for (const Store& store : step.stores) note(store.target);
  if (step.inversion) lookups.push_back(&step.inversion->lookup);
  return lookups;
}

std::vector<Access> other_reads_of(const Step& step) {
  std::vector<Access> reads;
  const auto note = [&](const IndexTensor& index) {
    reads.push_back({index.buffer, index.dtype, index.map});
  };
  if (step.product)
    for_each_access(*step.product, [&](const Access& access, bool) { reads.push_back(access); });
  if (const Groups* groups = groups_of(step)) note(groups->ends);
  for (const Lookup* lookup : lookups_of(step)) {
    note(lookup->index);
    if (lookup->kind == Lookup::Kind::list) note({lookup->members, DType::i32});
  }
  if (step.condition) reads.push_back({*step.condition, DType::i32});
  return reads;
}

std::vector<Access> writes_of(const Step& step) {
  std::vector<Access> writes;
  for (const Store& store : step.stores) writes.push_back(store.target);
  for (const Reduction& reduction : step.reductions) writes.push_back(reduction.target);
  for (const Reduction& reduction : step.reductions) {
    if (reduction.top) writes.push_back({reduction.top->values, step.program[reduction.value].dtype});
  }
  if (step.inversion) writes.push_back({step.inversion->table, DType::i32});
  if (step.inversion && step.inversion->members) writes.push_back({*step.inversion->members, DType::i32});
  return writes;
}

void for_each_buffer(Step& step, const std::function<void(Buffer&, std::int64_t&)>& visit) {
  const auto whole = [&](Buffer& buffer) {
    std::int64_t offset = 0;
    visit(buffer, offset);
  };
  const auto indexed = [&](Lookup& lookup) {
    visit(lookup.index.buffer, lookup.index.map.offset);
    if (lookup.kind == Lookup::Kind::list) whole(lookup.members);
  };
  const auto accessed = [&](Access& access, bool /*is_left*/ = false) {
    visit(access.buffer, access.map.offset);
    if (access.lookup) indexed(*access.lookup);
  };
  if (step.product) for_each_access(*step.product, accessed);
  if (step.product && step.product->groups) {
    IndexTensor& ends = step.product->groups->ends;
    visit(ends.buffer, ends.map.offset);
  }
  std::ranges::for_each(step.loads, accessed);
  for (Store& store : step.stores) accessed(store.target);
  for (Reduction& reduction : step.reductions) {
    accessed(reduction.target);
    if (reduction.top) whole(reduction.top->values);
  }
  if (step.condition) whole(*step.condition);
  if (!step.inversion) return;
  indexed(step.inversion->lookup);
  whole(step.inversion->table);
  if (step.inversion->members) whole(*step.inversion->members);
}

bool selects(const Step& step) {
  return std::ranges::any_of(step.reductions, [](const Reduction& each) { return each.top.has_value(); });
}

std::span<const Step> leading_joined(std::span<const Step> steps) {
  return {steps.begin(), std::ranges::find(steps.subspan(1), Joint::none, &Step::joint)};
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
    if (auto& groups = step.product->groups; groups && groups->axis != Groups::Axis::k)
      groups->axis = groups->axis == Groups::Axis::rows ? Groups::Axis::columns : Groups::Axis::rows;
  }
  for (Access& load : step.loads) for_each_map(load, transpose);
  for (IndexMap& index : step.indices) transpose(index);
  for (Store& store : step.stores) for_each_map(store.target, transpose);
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
