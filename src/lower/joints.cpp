// Which neighbouring steps may be one kernel.
#include <algorithm>

#include "lower/passes.hpp"

namespace fusemm::lower {
namespace {

/// Each is a main loop of its own to compile.
constexpr std::ptrdiff_t kMostSiblings = 4;

/// An update is its argument's memory.
Buffer memory_of(const Problem& problem, Buffer buffer) {
  if (buffer.kind != Buffer::Kind::result) return buffer;
  const std::optional<int>& argument = problem.results[buffer.index].updates;
  return argument ? Buffer{Buffer::Kind::argument, *argument} : buffer;
}

/// Whether `other` reads, or scatters into, a tensor that `writer` writes.
bool depends_on(const Problem& problem, const Step& other, const Step& writer) {
  std::vector<Access> touched = other_reads_of(other);
  touched.insert(touched.end(), other.loads.begin(), other.loads.end());
  for (const Store& store : other.stores) {
    if (store.target.lookup) touched.push_back(store.target);
  }
  return std::ranges::any_of(writes_of(writer), [&](const Access& write) {
    return std::ranges::any_of(touched, [&](const Access& access) {
      return memory_of(problem, access.buffer) == memory_of(problem, write.buffer);
    });
  });
}

/// The left operand of the step's last segment. Null if it has no product, or a grouped one.
const Access* left_operand_of(const Step& step) {
  return step.product && !step.product->groups ? &step.product->segments.back().left.panels.front() : nullptr;
}

bool is_prologue_of(const Problem& problem, const Step& norm, const Step& step) {
  const auto is_left = [&](const Store& store) {
    return store.target.buffer == left_operand_of(step)->buffer;
  };
  const auto can_repeat = [&](const Store& store) {
    return !store.target.lookup && memory_of(problem, store.target.buffer).kind != Buffer::Kind::argument;
  };
  const auto is_scattered_into = [&](const Store& store) {
    return store.target.lookup &&
           std::ranges::count(writes_of(norm), store.target.buffer, &Access::buffer) > 0;
  };
  return !norm.product && reduces_in_program(norm) && norm.reductions.empty() &&
         std::ranges::any_of(norm.stores, is_left) && std::ranges::all_of(norm.stores, can_repeat) &&
         std::ranges::none_of(step.stores, is_scattered_into) && !depends_on(problem, norm, step);
}

bool is_sibling_of(const Problem& problem, const Step& other, const Step& step) {
  const Access* const left = left_operand_of(other);
  return left != nullptr && left->buffer == left_operand_of(step)->buffer &&
         left->map.offset == left_operand_of(step)->map.offset && !depends_on(problem, step, other) &&
         !depends_on(problem, other, step);
}

}  // namespace

void mark_joints(const Problem& problem, std::vector<Step>& steps) {
  auto first = steps.begin();  // Of those that are joined so far.
  for (auto step = steps.begin(); step != steps.end(); ++step) {
    const auto suits = [&](const Step& earlier) {
      return (earlier.product ? is_sibling_of : is_prologue_of)(problem, earlier, *step);
    };
    const auto siblings = step - first - (first->product ? 0 : 1);
    if (step == first || left_operand_of(*step) == nullptr || siblings == kMostSiblings ||
        !std::all_of(first, step, suits)) {
      first = step;
    } else {
      step->joint = siblings > 0 ? Joint::sibling : Joint::prologue;
    }
  }
}

}  // namespace fusemm::lower
