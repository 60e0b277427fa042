#include "target/indices.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <unordered_map>
#include <utility>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "lower/digits.hpp"

namespace fusemm::target {
namespace {

using lower::Lookup;

/// All of a map's digits and `more` as one axis, without the broadcasts.
lower::Digits moving_digits(const lower::IndexMap& map, const lower::Digits& more = {}) {
  lower::Digits digits = lower::joined(lower::joined(more, map.batch), lower::joined(map.row, map.column));
  std::erase_if(digits, [](const lower::Digit& digit) { return digit.stride == 0; });
  return lower::normalized(digits);
}

void list_members(std::span<const std::int64_t> places, std::int32_t first, std::span<std::int32_t> starts,
                  std::int32_t* members) {
  std::ranges::fill(starts, 0);
  for (const std::int64_t place : places) ++starts[place];
  starts[0] += first;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (auto column = static_cast<std::int32_t>(places.size()); column-- > 0;)
    members[--starts[places[column]]] = column;
}

void mark_winners(std::span<const std::int64_t> places, std::int64_t* winners) {
  std::unordered_map<std::int64_t, std::size_t> last;
  for (std::size_t column = 0; column < places.size(); ++column) last[places[column]] = column;
  for (std::size_t column = 0; column < places.size(); ++column)
    winners[column] = last[places[column]] == column ? places[column] : -1;
}

}  // namespace

std::string name_of_index(lower::Buffer buffer, const lower::Pipeline& pipeline, const ir::Graph& graph) {
  const auto name_of = [&](lower::Buffer argument) {
    return text("argument '{}'", graph.argument_names[argument.index]);
  };
  if (buffer.kind == lower::Buffer::Kind::argument) return name_of(buffer);
  const auto writer = std::ranges::find_if(pipeline.steps, [&](const lower::Step& step) {
    return std::ranges::any_of(step.stores,
                               [&](const lower::Store& store) { return store.target.buffer == buffer; });
  });
  std::set<std::string> sources;
  if (writer != pipeline.steps.end()) {
    for (const lower::Access& load : writer->loads) {
      if (load.buffer.kind == lower::Buffer::Kind::argument && is_integer(load.dtype))
        sources.insert(name_of(load.buffer));
    }
  }
  return "a tensor that the function computes" + (sources.empty() ? "" : " from " + join(sources, " and "));
}

std::string describe_bad_index(std::string_view name, std::int64_t index, std::int64_t extent) {
  return text("{} holds the index {}, which is out of range for a size of {}", name, index, extent);
}

std::string describe_bad_end(std::string_view name, std::int64_t end, std::int64_t extent) {
  return text("{} ends a group at {}, but ends may not fall, and must lie from 0 to {}", name, end, extent);
}

std::int64_t table_bytes(const lower::Step& step) {
  const lower::Inversion& inversion = step.inversion.value();
  return step.batches * (inversion.members ? 4 * (inversion.lookup.extent + 1) : 8 * step.columns);
}

void invert(const lower::Step& step, const std::function<std::int64_t(std::int64_t)>& index, std::byte* table,
            std::byte* members) {
  const Lookup& lookup = step.inversion.value().lookup;
  const lower::IndexMap& map = lookup.index.map;
  std::vector<std::int64_t> places(step.columns);
  for (std::int64_t batch = 0; batch < step.batches; ++batch) {
    for (std::int64_t column = 0; column < step.columns; ++column) {
      const std::int64_t offset = map.offset + offset_of(map.batch, batch) + offset_of(map.column, column);
      places[column] = std::max<std::int64_t>(place_of(lookup, index(offset)), 0);
    }
    if (members == nullptr) {
      mark_winners(places, reinterpret_cast<std::int64_t*>(table) + batch * step.columns);
    } else {
      const auto count = static_cast<std::size_t>(lookup.extent + 1);
      list_members(places, static_cast<std::int32_t>(batch * step.columns),
                   {reinterpret_cast<std::int32_t*>(table) + batch * count, count},
                   reinterpret_cast<std::int32_t*>(members));
    }
  }
}

IndexGuard::IndexGuard(const lower::Pipeline& pipeline, const ir::Graph& graph)
    : pipeline_(pipeline), graph_(graph) {
  std::map<std::pair<lower::Buffer::Kind, int>, std::size_t> complete_from;
  for (std::size_t step = 0; step < pipeline.steps.size(); ++step) {
    for (const lower::Access& write : writes_of(pipeline.steps[step]))
      complete_from[{write.buffer.kind, write.buffer.index}] = step + 1;
  }
  const auto first_step_with = [&](lower::Buffer buffer) {
    return complete_from[{buffer.kind, buffer.index}];
  };
  for (const lower::Step& step : pipeline.steps) {
    if (const lower::Groups* groups = groups_of(step))
      checks_.push_back({first_step_with(groups->ends.buffer), &step});
    for (const Lookup* lookup : lookups_of(step)) {
      if (lookup->kind == Lookup::Kind::checked || lookup->kind == Lookup::Kind::wrapping)
        checks_.push_back({first_step_with(lookup->index.buffer), &step, lookup});
    }
  }
}

void IndexGuard::prepare(std::size_t step, const Arguments& arguments, Backup& backup) const {
  for (const IndexCheck& check : checks_) {
    const std::string fault = check.before == step ? fault_of(check, arguments) : "";
    if (fault.empty()) continue;
    const std::byte* end = backup.bytes.data() + backup.bytes.size();
    for (auto run = backup.runs.rbegin(); run != backup.runs.rend(); ++run)
      std::memcpy(run->first, end -= run->second, run->second);
    throw InvalidArgument(fault);
  }
  if (std::ranges::max(checks_, {}, &IndexCheck::before).before <= step) return;
  for (const lower::Access& write : writes_of(pipeline_.steps[step])) {
    // A total has been saved by the chunk that started it.
    const bool is_saved =
        pipeline_.steps[step].overwrites &&
        std::ranges::count(pipeline_.steps[step].loads, write.buffer, &lower::Access::buffer) > 0;
    if (write.buffer.kind == lower::Buffer::Kind::result && !is_saved) save(write, arguments, backup);
  }
}

void IndexGuard::save(const lower::Access& write, const Arguments& arguments, Backup& backup) const {
  lower::Digits digits = moving_digits(write.map, write.lookup ? write.lookup->digits : lower::Digits{});
  const std::int64_t size = bytes_of(write.dtype);
  std::size_t length = size;
  if (!digits.empty() && digits.back().stride == 1) {
    length *= digits.back().extent;
    digits.pop_back();
  }
  for (std::int64_t run = 0; run < lower::extent_of(digits); ++run) {
    std::byte* const start =
        address_of(write.buffer, pipeline_, arguments) + (write.map.offset + offset_of(digits, run)) * size;
    backup.runs.emplace_back(start, length);
    backup.bytes.insert(backup.bytes.end(), start, start + length);
  }
}

std::string IndexGuard::fault_of(const IndexCheck& check, const Arguments& arguments) const {
  const lower::Groups* const groups = groups_of(*check.step);
  const auto& [buffer, dtype, map] = check.lookup != nullptr ? check.lookup->index : groups->ends;
  const std::byte* const base = address_of(buffer, pipeline_, arguments);
  const lower::Digits digits = check.lookup != nullptr ? moving_digits(map) : map.batch;
  for (std::int64_t at = 0, count = lower::extent_of(digits), previous = 0; at < count; ++at) {
    const std::int64_t value = read_index(base, dtype, map.offset + offset_of(digits, at));
    if (check.lookup != nullptr) {
      if (place_of(*check.lookup, value) < 0)
        return describe_bad_index(name_of_index(buffer, pipeline_, graph_), value, check.lookup->extent);
    } else if (value < std::exchange(previous, value) || value > grouped_extent(*check.step)) {
      return describe_bad_end(name_of_index(buffer, pipeline_, graph_), value, grouped_extent(*check.step));
    }
  }
  return "";
}

}  // namespace fusemm::target
