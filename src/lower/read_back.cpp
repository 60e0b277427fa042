// A step may write the same values to a result and to a temporary, as when a forward pass saves an operand.
// Later steps can then read the result, and the temporary goes.
#include <algorithm>

#include "lower/passes.hpp"

namespace fusemm::lower {
namespace {

bool writes_the_same(const Access& a, const Access& b) {
  return a.dtype == b.dtype && a.map == b.map && !a.lookup && !b.lookup;
}

bool are_twins(const Store& a, const Store& b) {
  return a.value == b.value && writes_the_same(a.target, b.target);
}

bool are_twins(const Reduction& a, const Reduction& b) {
  return a.op == b.op && a.value == b.value && writes_the_same(a.target, b.target);
}

template <class Output>
bool all_have_twins(const std::vector<Output>& outputs, Buffer temporary, Buffer result) {
  return std::ranges::all_of(outputs, [&](const Output& own) {
    // A scatter would change the result afterwards.
    if (own.target.buffer == result) return !own.target.lookup;
    return own.target.buffer != temporary || std::ranges::any_of(outputs, [&](const Output& other) {
             return other.target.buffer == result && are_twins(own, other);
           });
  });
}

void replace(Step& step, Buffer temporary, Buffer result) {
  const auto writes_it = [&](const auto& output) { return output.target.buffer == temporary; };
  std::erase_if(step.stores, writes_it);
  std::erase_if(step.reductions, writes_it);
  const auto redirect = [&](Access& access, bool /*is_left*/ = false) {
    if (access.buffer == temporary) access.buffer = result;
  };
  if (step.product) for_each_access(*step.product, redirect);
  std::ranges::for_each(step.loads, redirect);
}

}  // namespace

bool read_results_back(const Problem& problem, std::vector<Step>& steps, bool merges_temporaries) {
  const auto can_be_read = [&](Buffer buffer) {
    if (buffer.kind == Buffer::Kind::temporary) return merges_temporaries;
    const Layout& result = problem.results[buffer.index];
    return problem.has_new_results && !result.updates && result.alignment == kMaxAlignment;
  };
  bool any = false;
  for (const Step& writer : steps) {
    const std::vector<Access> writes = writes_of(writer);
    for (const Access& copy : writes) {
      // Integers may be indices.
      if (copy.buffer.kind != Buffer::Kind::temporary || !is_floating(copy.dtype)) continue;
      const auto twin = std::ranges::find_if(writes, [&](const Access& other) {
        return other.buffer != copy.buffer && can_be_read(other.buffer) && writes_the_same(copy, other) &&
               std::ranges::count(writes_of(writer), other.buffer, &Access::buffer) > 0 &&
               std::ranges::all_of(steps, [&](const Step& step) {
                 return all_have_twins(step.stores, copy.buffer, other.buffer) &&
                        all_have_twins(step.reductions, copy.buffer, other.buffer);
               });
      });
      if (twin == writes.end()) continue;
      for (Step& step : steps) replace(step, copy.buffer, twin->buffer);
      any = true;
    }
  }
  return any;
}

}  // namespace fusemm::lower
