// Whether an update can be made in place.
#include <algorithm>

#include "lower/passes.hpp"

namespace fusemm::lower {
namespace {

/// Whether one of `steps` may read from `argument` what the first of them writes.
bool is_read_afterwards(const Access& write, bool is_store, Buffer argument, std::span<const Step> steps) {
  const auto written = reach_of(write);
  const auto meets = [&](const Access& read) {
    const auto [least, most] = reach_of(read);
    return read.buffer == argument && least <= written.second && written.first <= most;
  };
  return std::ranges::any_of(steps, [&](const Step& step) {
    const auto is_too_late = [&](const Access& load) {
      const bool is_own_element =
          is_store && &step == steps.data() && load.map == write.map && !load.lookup && !write.lookup;
      return meets(load) && !is_own_element;
    };
    return std::ranges::any_of(step.loads, is_too_late) || std::ranges::any_of(other_reads_of(step), meets);
  });
}

}  // namespace

bool mark_early_updates(const Problem& problem, const std::vector<Step>& steps, std::vector<bool>& buffered) {
  bool any = false;
  for (std::size_t at = 0; at < steps.size(); ++at) {
    for (std::size_t index = 0; const Access& write : writes_of(steps[at])) {
      const bool is_store = index++ < steps[at].stores.size();
      if (write.buffer.kind != Buffer::Kind::result || buffered[write.buffer.index]) continue;
      const std::optional<int> argument = problem.results[write.buffer.index].updates;
      if (argument && is_read_afterwards(write, is_store, {Buffer::Kind::argument, *argument},
                                         std::span(steps).subspan(at)))
        any = buffered[write.buffer.index] = true;
    }
  }
  return any;
}

}  // namespace fusemm::lower
