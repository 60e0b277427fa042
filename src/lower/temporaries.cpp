// Where temporaries lie.
#include <algorithm>
#include <limits>
#include <map>

#include "core/integers.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "lower/passes.hpp"
#include "lower/views.hpp"

namespace fusemm::lower {
namespace {

/// Steps that may be one kernel. Lifetimes are counted in these, and not in steps.
using Joined = std::span<const Step>;

/// The workspace, a result or a spent argument.
struct Arena {
  std::optional<Buffer> lender;
  std::int64_t bytes = std::numeric_limits<std::int64_t>::max();
  std::ptrdiff_t last_read = -1;
  std::ptrdiff_t first_written = std::numeric_limits<std::ptrdiff_t>::max();
  std::map<std::int64_t, std::int64_t> live;  ///< From start to end.

  [[nodiscard]] std::int64_t first_gap(std::int64_t size) const {
    std::int64_t start = 0;
    for (auto next = live.begin(); next != live.end() && next->first < start + size; ++next)
      start = next->second;
    return start;
  }
};

std::vector<Buffer> buffers_of(Joined steps) {
  std::vector<Buffer> buffers;
  for (const Step& step : steps) {
    for (const std::vector<Access>& accesses : {other_reads_of(step), step.loads, writes_of(step)}) {
      for (const Access& access : accesses) buffers.push_back(access.buffer);
    }
  }
  return buffers;
}

/// Whether the steps read each element of the argument only where they then store one of the temporary.
bool can_overwrite(Joined steps, Buffer argument, Buffer temporary) {
  return std::ranges::all_of(steps, [&](const Step& step) {
    const auto is_harmless = [&](const Access& load) {
      if (load.buffer != argument) return true;
      const auto replaces_it = [&](const Store& store) {
        const Access& target = store.target;
        return target.buffer == temporary && target.map == load.map && !target.lookup &&
               bytes_of(target.dtype) == bytes_of(load.dtype);
      };
      return steps.size() == 1 && !load.lookup && std::ranges::any_of(step.stores, replaces_it);
    };
    return std::ranges::all_of(step.loads, is_harmless) &&
           std::ranges::count(other_reads_of(step), argument, &Access::buffer) == 0;
  });
}

/// All the memory that may hold temporaries, in order of preference. The workspace comes last.
std::vector<Arena> arenas_of(const Problem& problem, const std::vector<std::vector<Buffer>>& used) {
  const auto uses = [](Buffer buffer) {
    return [buffer](const std::vector<Buffer>& buffers) { return std::ranges::count(buffers, buffer) > 0; };
  };
  const auto bytes_in = [](const ir::Node& node) { return element_count(node.shape) * bytes_of(node.dtype); };
  std::vector<Arena> arenas;
  for (const ir::Node& node : problem.graph.nodes) {
    if (node.op != ir::Op::input) continue;
    const Buffer argument{Buffer::Kind::argument, argument_position(node)};
    const Layout& layout = problem.arguments[argument.index];
    if (!layout.is_spent || layout.alignment < kMaxAlignment ||
        broadcast_strides(node.shape, layout.strides) !=
            broadcast_strides(node.shape, contiguous_strides(node.shape)))
      continue;
    arenas.push_back({argument, bytes_in(node),
                      used.rend() - std::find_if(used.rbegin(), used.rend(), uses(argument)) - 1});
  }
  for (int index = 0; problem.has_new_results && index < std::ssize(problem.results); ++index) {
    if (problem.results[index].updates || problem.results[index].alignment < kMaxAlignment) continue;
    const Buffer result{Buffer::Kind::result, index};
    arenas.push_back({.lender = result,
                      .bytes = bytes_in(problem.graph.nodes[problem.graph.results[index]]),
                      .first_written = std::ranges::find_if(used, uses(result)) - used.begin()});
  }
  arenas.emplace_back();
  return arenas;
}

}  // namespace

Buffer add_temporary_to(std::vector<std::int64_t>& sizes, const Dims& shape, DType dtype) {
  constexpr std::int64_t kMostBytes = std::int64_t{1} << 48;
  if (element_count(shape) > kMostBytes / bytes_of(dtype)) {
    throw Unsupported(text("a temporary of shape {} and type {} would be past the limit of {} bytes",
                           to_string(shape), to_string(dtype), kMostBytes));
  }
  sizes.push_back(element_count(shape) * bytes_of(dtype));
  return {Buffer::Kind::temporary, static_cast<int>(sizes.size()) - 1};
}

void place_temporaries(const Problem& problem, const std::vector<std::int64_t>& sizes, Pipeline& pipeline) {
  std::vector<Joined> kernels;
  std::vector<std::vector<Buffer>> used;
  for (Joined rest = pipeline.steps; !rest.empty(); rest = rest.subspan(kernels.back().size()))
    used.push_back(buffers_of(kernels.emplace_back(leading_joined(rest))));
  std::vector<Arena> arenas = arenas_of(problem, used);

  std::vector<std::ptrdiff_t> last_use(sizes.size());
  for (std::ptrdiff_t time = 0; time < std::ssize(used); ++time) {
    std::erase_if(used[time], [](Buffer buffer) { return buffer.kind != Buffer::Kind::temporary; });
    for (const Buffer temporary : used[time]) last_use[temporary.index] = time;
  }

  std::vector<Arena*> homes(sizes.size());
  std::vector<std::int64_t>& offsets = pipeline.temporary_offsets;
  offsets.assign(sizes.size(), -1);
  for (std::ptrdiff_t time = 0; time < std::ssize(used); ++time) {
    for (const Buffer temporary : used[time]) {
      const int index = temporary.index;
      if (homes[index] != nullptr) continue;
      const std::int64_t size = round_up(sizes[index], kWorkspaceAlignment);
      Arena& home = *std::ranges::find_if(arenas, [&](const Arena& arena) {
        const bool is_free =
            arena.last_read < time || (arena.last_read == time && arena.live.empty() &&
                                       can_overwrite(kernels[time], arena.lender.value(), temporary));
        return is_free && last_use[index] < arena.first_written &&
               arena.first_gap(size) + size <= arena.bytes;
      });
      homes[index] = &home;
      const std::int64_t start = offsets[index] = home.first_gap(size);
      home.live[start] = start + size;
      if (home.lender) {
        pipeline.lenders[index] = *home.lender;
      } else {
        pipeline.workspace_bytes = std::max(pipeline.workspace_bytes, start + size);
      }
    }
    for (const Buffer temporary : used[time]) {
      if (last_use[temporary.index] == time) homes[temporary.index]->live.erase(offsets[temporary.index]);
    }
  }
}

}  // namespace fusemm::lower
