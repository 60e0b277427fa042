#include "target/model/memory.hpp"

#include <algorithm>

#include "core/dtype.hpp"
#include "target/indices.hpp"
#include "target/model/fault.hpp"

namespace fusemm::model {
namespace {

Region region_of_input(const std::string& name, void* address, const ir::Node& node,
                       const lower::Layout& layout) {
  auto* const origin = static_cast<std::byte*>(address);
  if (layout.quantized)
    return {name, origin, DType::u8, {layout.quantized->bytes()}, {1}, Region::Use::input};
  return {name, origin, node.dtype, node.shape, layout.strides, Region::Use::input};
}

}  // namespace

GlobalMemory::GlobalMemory(const lower::Problem& problem, const lower::Pipeline& pipeline,
                           const target::Arguments& arguments)
    : problem_(problem),
      pipeline_(pipeline),
      given_(arguments),
      own_workspace_(arguments.workspace == nullptr ? allocate(pipeline.workspace_bytes) : nullptr),
      arguments_(problem.arguments.size()) {
  if (own_workspace_) given_.workspace = own_workspace_.get();
  const ir::Graph& graph = problem.graph;
  for (const ir::Node& node : graph.nodes) {
    if (node.op != ir::Op::input) continue;
    const int at = argument_position(node);
    arguments_[at] = region_of_input("argument " + graph.argument_names[at], arguments.tensors[at], node,
                                     problem.arguments[at]);
  }
  for (std::size_t i = 0; i < graph.results.size(); ++i) {
    const ir::Node& node = graph.nodes[graph.results[i]];
    results_.emplace_back(text("result {}", i), static_cast<std::byte*>(arguments.results[i]), node.dtype,
                          node.shape, problem.results[i].strides,
                          problem.results[i].updates ? Region::Use::input : Region::Use::output);
  }
}

Region& GlobalMemory::region(lower::Buffer buffer) {
  const auto index = static_cast<std::size_t>(buffer.index);
  if (buffer.kind == lower::Buffer::Kind::argument) {
    require(index < arguments_.size() && arguments_[index], "there is no tensor argument {}", buffer.index);
    return *arguments_[index];
  }
  if (buffer.kind == lower::Buffer::Kind::result) {
    require(index < results_.size(), "there is no result {}", buffer.index);
    return results_[index];
  }
  auto found = temporaries_.find(buffer.index);
  if (found == temporaries_.end()) found = temporaries_.emplace(buffer.index, make_temporary(buffer)).first;
  return found->second.region;
}

GlobalMemory::Temporary GlobalMemory::make_temporary(lower::Buffer buffer) const {
  require(buffer.index < std::ssize(pipeline_.temporary_offsets), "there is no temporary {}", buffer.index);
  std::int64_t bytes = pipeline_.workspace_bytes;
  const Region* lender = nullptr;
  if (const auto lent = pipeline_.lenders.find(buffer.index); lent != pipeline_.lenders.end()) {
    const auto [kind, index] = lent->second;
    const bool is_argument = kind == lower::Buffer::Kind::argument;
    require(!is_argument || problem_.arguments[index].is_spent,
            "temporary {} lies in an argument that is not spent", buffer.index);
    const std::vector<ir::Node>& nodes = problem_.graph.nodes;
    const auto is_lender = [position = index](const ir::Node& node) {
      return node.op == ir::Op::input && argument_position(node) == position;
    };
    const ir::Node& node =
        is_argument ? *std::ranges::find_if(nodes, is_lender) : nodes[problem_.graph.results[index]];
    bytes = element_count(node.shape) * bytes_of(node.dtype);
    lender = is_argument ? &arguments_[index].value() : &results_[index];
  }
  const std::int64_t offset = pipeline_.temporary_offsets[buffer.index];
  require(offset >= 0 && offset <= bytes, "temporary {} starts out of bounds, at byte {} of {}", buffer.index,
          offset, bytes);
  return {{text("temporary {}", buffer.index), target::address_of(buffer, pipeline_, given_), bytes - offset},
          offset,
          lender};
}

double GlobalMemory::scalar(std::int64_t position) const {
  require(position >= 0 && position < std::ssize(given_.scalars), "there is no scalar argument {}", position);
  return given_.scalars[position];
}

std::int64_t GlobalMemory::index_at(lower::Buffer buffer, DType dtype, std::int64_t offset) {
  const std::int64_t size = bytes_of(dtype);
  return target::read_index(region(buffer).read(offset * size, size, size), dtype, 0);
}

void GlobalMemory::invert(const lower::Step& step) {
  const auto& [lookup, table, members] = step.inversion.value();
  const lower::IndexTensor& index = lookup.index;
  target::invert(
      step, [&](std::int64_t offset) { return index_at(index.buffer, index.dtype, offset); },
      region(table).write(0, target::table_bytes(step), 8),
      members ? region(*members).write(0, 4 * step.batches * step.columns, 4) : nullptr);
  end_kernel();
}

bool GlobalMemory::overwrites(const lower::Access& write) const {
  return write.lookup ||
         (write.buffer.kind == lower::Buffer::Kind::result && problem_.results[write.buffer.index].updates);
}

void GlobalMemory::end_kernel() {
  for (auto& [index, writer] : temporaries_) {
    const IndexRange written = writer.in_workspace(writer.region.was_written());
    const bool is_used = !written.empty() || !writer.region.was_read().empty();
    require(!is_used || writer.lender == nullptr || writer.lender->was_written().empty(),
            "temporary {} lies in a result that has been written", index);
    if (written.empty()) continue;
    writer.filled.include(written);
    for (auto& [other_index, other] : temporaries_) {
      if (other.lender != writer.lender) continue;
      const bool reads_it = written.meets(other.in_workspace(other.region.was_read()));
      if (index == other_index) {
        require(!reads_it || std::ranges::count(exchanged_, &writer.region) > 0,
                "one kernel both writes and reads temporary {}", index);
        continue;
      }
      require(!reads_it && !written.meets(other.in_workspace(other.region.was_written())),
              "temporaries {} and {} overlap in the workspace", index, other_index);
      if (written.meets(other.filled))
        other.region.vacate({written.begin - other.offset, written.end - other.offset});
    }
  }
  for (auto& [index, temporary] : temporaries_) temporary.region.forget_accesses();
  exchanged_.clear();
}

void GlobalMemory::end_call() const {
  for (std::size_t index = 0; index < results_.size(); ++index) {
    // The memory of a Quantized has gaps.
    if (problem_.graph.nodes[problem_.graph.results[index]].op != ir::Op::quantize)
      results_[index].check_all_written();
  }
}

}  // namespace fusemm::model
