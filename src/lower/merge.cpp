#include "lower/merge.hpp"

#include <bit>
#include <map>
#include <utility>

#include "core/dtype.hpp"

namespace fusemm::lower {
namespace {

using ir::Op;

/// Equal exactly when the things that they were made from are.
using Signature = std::vector<std::int64_t>;

Signature key_of(const IndexMap& map) {
  Signature key{map.offset};
  for (const Digits* axis : {&map.batch, &map.row, &map.column}) {
    key.push_back(std::ssize(*axis));
    for (const Digit& digit : *axis) key.insert(key.end(), {digit.extent, digit.stride});
  }
  return key;
}

Signature key_of(const Access& access) {
  Signature key = key_of(access.map);
  key.insert(key.end(), {static_cast<int>(access.buffer.kind), access.buffer.index,
                         static_cast<int>(access.dtype), access.is_decoded ? 1 : 0});
  if (!access.lookup) return key;
  const auto& [kind, index, extent, digits, members] = *access.lookup;
  for (const Signature& part :
       {key_of(Access{index.buffer, index.dtype, index.map}), key_of(IndexMap{extent, digits})})
    key.insert(key.end(), part.begin(), part.end());
  key.push_back(static_cast<int>(kind));
  return key;
}

Signature key_of(const Instruction& instruction) {
  const auto& [a, b, c] = instruction.operands;
  return {static_cast<int>(instruction.op),
          static_cast<int>(instruction.dtype),
          a,
          b,
          c,
          instruction.slot,
          std::bit_cast<std::int64_t>(instruction.literal.real),
          instruction.literal.integer,
          instruction.is_as_stored ? 1 : 0,
          instruction.is_rough ? 1 : 0,
          instruction.is_exact ? 1 : 0};
}

/// Adds to a list only what it does not yet hold.
template <class T>
class UniqueList {
 public:
  explicit UniqueList(std::vector<T>& items) : items_(items) {}

  int add(const T& item) {
    const auto [entry, is_new] = positions_.try_emplace(key_of(item), static_cast<int>(items_.size()));
    if (is_new) items_.push_back(item);
    return entry->second;
  }

 private:
  std::vector<T>& items_;
  std::map<Signature, int> positions_;
};

/// The lists that hold something for each panel.
std::vector<std::vector<Access>*> lists_by_panel(Operand& operand) {
  std::vector lists{&operand.panels};
  if (operand.decoding && !operand.decoding->scales.empty()) lists.push_back(&operand.decoding->scales);
  if (operand.decoding && !operand.decoding->zero_points.empty())
    lists.push_back(&operand.decoding->zero_points);
  return lists;
}

bool is_narrow_float(DType dtype) { return is_floating(dtype) && bits_of(dtype) <= 16; }

/// Whether a small error in an operand can become a large one, or add up.
bool needs_exact_operands(const Instruction& instruction) {
  const Op op = instruction.op;
  return !is_floating(instruction.dtype) || op == Op::cast || op == Op::floor || op == Op::round ||
         ir::info(op).kind == ir::OpKind::reduction;
}

void mark_approximations(Step& step) {
  std::vector<Instruction>& program = step.program;
  for (Instruction& instruction : program) instruction.may_approximate = !instruction.is_exact;
  for (const Store& store : step.stores)
    program[store.value].may_approximate &= is_narrow_float(store.target.dtype);
  for (const Reduction& reduction : step.reductions)
    program[reduction.value].may_approximate &= reduction.may_approximate;
  for (auto user = program.rbegin(); user != program.rend(); ++user) {
    if (user->may_approximate && !needs_exact_operands(*user)) continue;
    if (user->is_rough && user->op == Op::abs) continue;
    for (int i = 0; i < operand_count(*user); ++i) program[user->operands[i]].may_approximate = false;
  }
  for (Instruction& instruction : program) instruction.may_approximate |= instruction.is_rough;
}

}  // namespace

Product panel_of(Product product, int slot) {
  for (Segment& segment : product.segments) {
    for (std::vector<Access>* list : lists_by_panel(segment.right)) *list = {(*list)[slot]};
  }
  return product;
}

void add_panel(Product& product, const Product& other) {
  for (std::size_t segment = 0; segment < product.segments.size(); ++segment) {
    Operand added = other.segments[segment].right;
    const auto lists = lists_by_panel(product.segments[segment].right);
    for (std::size_t i = 0; i < lists.size(); ++i) lists[i]->push_back(lists_by_panel(added)[i]->front());
  }
}

Step merge(const std::vector<Step>& parts, const std::optional<Product>& product) {
  Step step{parts.front().batches, parts.front().rows, parts.front().columns, product};
  UniqueList loads(step.loads);
  UniqueList indices(step.indices);
  UniqueList program(step.program);
  for (const Step& part : parts) {
    std::vector<int> moved;
    for (Instruction instruction : part.program) {
      for (int i = 0; i < operand_count(instruction); ++i)
        instruction.operands[i] = moved[instruction.operands[i]];
      int& slot = instruction.slot;
      if (instruction.op == Op::input) slot = loads.add(part.loads[slot]);
      if (instruction.op == Op::arange) slot = indices.add(part.indices[slot]);
      if (instruction.op == Op::matmul) slot = panel_of(*part.product, slot) == panel_of(*product, 0) ? 0 : 1;
      moved.push_back(program.add(instruction));
    }
    for (const Store& store : part.stores) step.stores.push_back({moved[store.value], store.target});
    for (Reduction reduction : part.reductions) {
      reduction.value = moved[reduction.value];
      reduction.position = moved[reduction.position];
      step.reductions.push_back(std::move(reduction));
    }
  }
  mark_approximations(step);
  return step;
}

}  // namespace fusemm::lower
