#include "tune/copies.hpp"

#include <algorithm>
#include <new>
#include <utility>

#include "core/integers.hpp"
#include "tune/footprint.hpp"

namespace fusemm::tune {

InputCopies copy_inputs(Rig& rig, const lower::Problem& problem, std::span<void* const> tensors) {
  const InputCopies none{.sets = {{tensors.begin(), tensors.end()}}};
  std::vector<std::pair<std::int64_t, Footprint>> inputs;
  std::int64_t total = 0;
  for (const ir::Node& node : problem.graph.nodes) {
    if (node.op != ir::Op::input) continue;
    const Footprint footprint(node, problem.arguments[node.attributes[0]]);
    total += footprint.span();
    if (footprint.span() > footprint.dense) return none;
    inputs.emplace_back(node.attributes[0], footprint);
  }

  InputCopies copies = none;
  try {
    while (std::ssize(copies.sets) < sets_to_rotate(rig, total)) {
      copies.sets.push_back(copies.sets.front());
      for (const auto& [position, footprint] : inputs) {
        if (footprint.dense == 0) continue;
        copies.memory.push_back(rig.allocate(footprint.origin + footprint.above));
        char* const address = static_cast<char*>(copies.memory.back().get()) + footprint.origin;
        rig.copy(address - footprint.below, static_cast<const char*>(tensors[position]) - footprint.below,
                 footprint.span());
        copies.sets.back()[position] = address;
      }
    }
  } catch (const std::bad_alloc&) {
    return none;
  }
  return copies;
}

std::int64_t sets_to_rotate(const Rig& rig, std::int64_t bytes) {
  constexpr std::int64_t kMostSets = 32;
  // Beyond this, a run takes so long that its start does not matter.
  constexpr std::int64_t kMostInputBytes = 256 << 20;
  if (bytes > kMostInputBytes) return 1;
  return std::clamp<std::int64_t>(ceil_div(rig.rotated_bytes(), std::max<std::int64_t>(bytes, 1)),
                                  rig.runs_in_a_row(), kMostSets);
}

std::function<void()> run_over(Rig& rig, const target::Kernel& kernel, const target::Arguments& arguments,
                               InputSets sets) {
  return rig.recorded(arguments, [&kernel, all = std::move(sets)](target::Arguments each) {
    for (const std::vector<void*>& tensors : all) {
      each.tensors = tensors;
      kernel.run(each);
    }
  });
}

}  // namespace fusemm::tune
