#include <string>
#include <vector>

#include "core/text.hpp"
#include "lower/lower.hpp"

namespace fusemm::lower {
namespace {

std::string name_of(Buffer buffer, const ir::Graph& graph) {
  const auto [kind, index] = buffer;
  if (kind == Buffer::Kind::argument) return graph.argument_names[index];
  return text("{} {}", kind == Buffer::Kind::result ? "result" : "temporary", index);
}

std::string name_of(const Access& access, const ir::Graph& graph) {
  const std::string name = text("{} ({})", name_of(access.buffer, graph), to_string(access.dtype));
  if (!access.lookup) return name;
  return text("{} {} {}", name, access.lookup->kind == Lookup::Kind::list ? "summed by" : "at",
              name_of(access.lookup->index.buffer, graph));
}

std::string name_of(const Operand& operand, const ir::Graph& graph) {
  return join(operand.panels, " paired with ", [&](const Access& panel) {
    const std::optional<Decoding>& decoding = operand.decoding;
    if (!decoding) return name_of(panel, graph);
    std::string form = text("{} codes", to_string(decoding->type));
    if (!decoding->scales.empty()) form += text(" in groups of {}", decoding->group);
    if (!decoding->zero_points.empty()) form += " with zero points";
    if (decoding->is_transposed) form += ", transposed";
    return text("{} ({}, decoded in the main loop)", name_of(panel.buffer, graph), form);
  });
}

std::string operands_of(const Product& product, const ir::Graph& graph) {
  return join(product.segments, ", plus ", [&](const Segment& segment) {
    const auto& [constant, scalar] = segment.scale;
    return text("{} times {}{}{}", name_of(segment.left, graph), name_of(segment.right, graph),
                constant != 1 ? text(", scaled by {}", constant) : "",
                scalar ? text(", scaled by {}", graph.argument_names[*scalar]) : "");
  });
}

std::string folded_axes(const Reduction& reduction) {
  std::vector<std::string_view> axes;
  for (const Digit& digit : reduction.target.map.batch) {
    if (digit.stride == 0) axes = {"batches"};
  }
  if (reduction.over_rows) axes.emplace_back("rows");
  if (reduction.over_columns) axes.emplace_back("columns");
  return join(axes, " and ");
}

}  // namespace

std::string describe(const Step& step, const ir::Graph& graph) {
  if (const auto& inversion = step.inversion) {
    return text("inverts {} x {} indices into {} places\n  reads {}\n  writes {}", step.batches, step.columns,
                inversion->lookup.extent, name_of(inversion->lookup.index.buffer, graph),
                name_of(inversion->table, graph));
  }
  const auto name = [&](const Access& access) { return name_of(access, graph); };
  std::string lines = text("{} {} x {}", step.product ? "product" : "pointwise", step.rows, step.columns);
  if (step.product) {
    const std::string ks =
        join(step.product->segments, " + ", [](const Segment& each) { return text("{}", each.k); });
    lines += step.product->segments.size() > 1 ? text(" x ({})", ks) : text(" x {}", ks);
  }
  if (step.batches > 1) lines += text(" in {} batches", step.batches);
  if (const Groups* groups = groups_of(step)) {
    constexpr std::string_view kAxes[] = {"rows", "columns", "K"};
    lines += text(", {} in {} groups by {}", kAxes[static_cast<int>(groups->axis)], groups->count,
                  name_of(groups->ends.buffer, graph));
  }
  if (step.product) lines += ": " + operands_of(*step.product, graph);
  if (step.condition) lines += text("\n  runs only if {} is not 0", name_of(*step.condition, graph));
  if (!step.loads.empty()) lines += "\n  reads " + join(step.loads, ", ", name);
  if (reduces_in_program(step)) lines += "\n  reduces each row and uses the result in place";
  if (!step.stores.empty()) {
    lines += "\n  writes " + join(step.stores, ", ", [&](const Store& store) { return name(store.target); });
  }
  for (const Reduction& reduction : step.reductions) {
    if (const auto& top = reduction.top) {
      lines += text("\n  writes {} and {}: the {} {} of each row, and their positions",
                    name_of(top->values, graph), name(reduction.target), top->count,
                    top->largest ? "largest" : "smallest");
      continue;
    }
    lines += text("\n  writes {}: {} over {}", name(reduction.target), ir::info(reduction.op).name,
                  folded_axes(reduction));
  }
  return lines;
}

std::string describe(const Pipeline& pipeline, std::size_t index, const ir::Graph& graph) {
  const std::span steps(pipeline.steps);
  const std::optional<std::size_t> original = steps[index].original;
  if (!original) return text("step {}: {}\n", index + 1, describe(steps[index], graph));
  if (steps[index - 1].original) return "";
  const auto count = static_cast<std::size_t>(
      std::ranges::find_if(steps.subspan(index), [](const Step& step) { return !step.original; }) -
      steps.subspan(index).begin());
  const std::size_t chunks = count / (index - *original);
  return text("steps {} to {}: as steps {} to {}, for {} more chunk{} of rows\n", index + 1, index + count,
              *original + 1, index, chunks, chunks == 1 ? "" : "s");
}

}  // namespace fusemm::lower
