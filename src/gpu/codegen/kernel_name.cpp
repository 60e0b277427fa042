#include <algorithm>

#include "core/text.hpp"
#include "gpu/codegen/codegen.hpp"
#include "gpu/plan/main_loop.hpp"

namespace fusemm::gpu {
namespace {

/// Words for how the step gets its operands.
std::vector<std::string_view> traits_of(const lower::Step& step) {
  std::vector<std::string_view> words;
  if (groups_of(step) != nullptr) words.emplace_back("grouped");
  if (!lookups_of(step).empty() && !step.inversion) words.emplace_back("indexed");
  if (!step.product) return words;
  const lower::Segment& first = step.product->segments.front();
  if (first.left.decoding || first.right.decoding) words.emplace_back("quantized");
  if (step.product->segments.size() > 1) words.emplace_back("segments");
  if (step.product->panels() > 1) words.emplace_back("paired");
  return words;
}

std::vector<ir::Op> operations_of(const lower::Step& step) {
  std::vector<ir::Op> operations;
  for (const lower::Instruction& instruction : step.program) {
    const bool converts = instruction.op == ir::Op::promote || instruction.op == ir::Op::cast;
    if (operand_count(instruction) > 0 && !converts) operations.push_back(instruction.op);
  }
  for (const lower::Reduction& reduction : step.reductions) operations.push_back(reduction.op);
  return operations;
}

}  // namespace

std::string kernel_name(const JoinedLaunches& kernel) {
  constexpr std::size_t kMostWords = 9;
  const std::string count = text("x{}", kernel.siblings.size());
  std::vector<std::string_view> words{kernel.siblings.front()->loop->name};
  const auto add = [&](std::string_view word) {
    if (words.size() < kMostWords && std::ranges::find(words, word) == words.end()) words.push_back(word);
  };
  if (kernel.prologue != nullptr) add("prologue");
  if (kernel.siblings.size() > 1) add(count);
  std::vector<ir::Op> operations;
  for (const Launch* sibling : kernel.siblings) {
    std::ranges::for_each(traits_of(sibling->work->step), add);
    std::ranges::copy(operations_of(sibling->work->step), std::back_inserter(operations));
  }
  // Functions and reductions tell steps apart better than arithmetic does.
  std::stable_partition(operations.begin(), operations.end(), [](ir::Op op) {
    return (op >= ir::Op::sqrt && op <= ir::Op::cos) || ir::info(op).kind != ir::OpKind::pointwise;
  });
  for (const ir::Op op : operations) add(ir::info(op).name);
  return "fusemm_" + join(words, "_");
}

}  // namespace fusemm::gpu
