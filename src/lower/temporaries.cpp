// Where temporaries lie.
#include <algorithm>
#include <limits>
#include <map>

#include "core/dtype.hpp"
#include "core/integers.hpp"
#include "lower/passes.hpp"

namespace fusemm::lower {
namespace {

/// The workspace, or a result.
struct Arena {
  std::optional<int> result;
  std::int64_t bytes = std::numeric_limits<std::int64_t>::max();
  std::size_t free_steps = std::numeric_limits<std::size_t>::max();  ///< Those before it is written.
  std::map<std::int64_t, std::int64_t> live;                         ///< From start to end.

  [[nodiscard]] std::int64_t first_gap(std::int64_t size) const {
    std::int64_t start = 0;
    for (auto next = live.begin(); next != live.end() && next->first < start + size; ++next)
      start = next->second;
    return start;
  }
};

std::vector<int> temporaries_of(const Step& step) {
  std::vector<int> temporaries;
  for (const std::vector<Access>& accesses : {other_reads_of(step), step.loads, writes_of(step)}) {
    for (const Access& access : accesses) {
      if (access.buffer.kind == Buffer::Kind::temporary) temporaries.push_back(access.buffer.index);
    }
  }
  return temporaries;
}

/// The workspace is the last.
std::vector<Arena> arenas_of(const Problem& problem, const std::vector<Step>& steps) {
  std::vector<Arena> arenas;
  for (int result = 0; problem.has_new_results && result < std::ssize(problem.results); ++result) {
    if (problem.results[result].updates || problem.results[result].alignment < kMaxAlignment) continue;
    const auto writer = std::ranges::find_if(steps, [&](const Step& step) {
      return std::ranges::count(writes_of(step), Buffer{Buffer::Kind::result, result}, &Access::buffer) > 0;
    });
    const ir::Node& node = problem.graph.nodes[problem.graph.results[result]];
    arenas.push_back({result, element_count(node.shape) * bytes_of(node.dtype),
                      static_cast<std::size_t>(writer - steps.begin())});
  }
  arenas.emplace_back();
  return arenas;
}

}  // namespace

void place_temporaries(const Problem& problem, const std::vector<std::int64_t>& sizes, Pipeline& pipeline) {
  const std::vector<Step>& steps = pipeline.steps;
  std::vector<std::size_t> last_step(sizes.size());
  for (std::size_t step = 0; step < steps.size(); ++step) {
    for (const int temporary : temporaries_of(steps[step])) last_step[temporary] = step;
  }
  std::vector<Arena> arenas = arenas_of(problem, steps);
  std::vector<Arena*> homes(sizes.size());
  std::vector<std::int64_t>& offsets = pipeline.temporary_offsets;
  offsets.assign(sizes.size(), -1);
  for (std::size_t step = 0; step < steps.size(); ++step) {
    const std::vector<int> temporaries = temporaries_of(steps[step]);
    for (const int temporary : temporaries) {
      if (homes[temporary] != nullptr) continue;
      const std::int64_t size = round_up(sizes[temporary], kWorkspaceAlignment);
      Arena& home = *std::ranges::find_if(arenas, [&](const Arena& arena) {
        return last_step[temporary] < arena.free_steps && arena.first_gap(size) + size <= arena.bytes;
      });
      homes[temporary] = &home;
      const std::int64_t start = offsets[temporary] = home.first_gap(size);
      home.live[start] = start + size;
      if (home.result) {
        pipeline.lenders[temporary] = *home.result;
      } else {
        pipeline.workspace_bytes = std::max(pipeline.workspace_bytes, start + size);
      }
    }
    for (const int temporary : temporaries) {
      if (last_step[temporary] == step) homes[temporary]->live.erase(offsets[temporary]);
    }
  }
}

}  // namespace fusemm::lower
