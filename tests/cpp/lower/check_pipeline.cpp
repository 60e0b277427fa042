#include <stdexcept>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "lower/interpret.hpp"
#include "lower/pipeline.hpp"

namespace fusemm::test {
namespace {

using ir::Op;
using lower::Step;

void check_axis(const lower::Digits& digits, std::int64_t extent) {
  std::int64_t product = 1;
  for (std::size_t i = 0; i < digits.size(); ++i) {
    require(digits[i].extent > 1, "no digit has extent 1");
    require(i == 0 || digits[i - 1].stride != digits[i].extent * digits[i].stride, "digits are merged");
    product *= digits[i].extent;
  }
  require(product == extent, "digits multiply to their axis");
}

void check_map(const lower::IndexMap& map, std::int64_t batches, std::int64_t rows, std::int64_t columns) {
  check_axis(map.batch, batches);
  check_axis(map.row, rows);
  check_axis(map.column, columns);
}

void check_map(const lower::IndexMap& map, const Step& step) {
  check_map(map, step.batches, step.rows, step.columns);
}

void check_access(const lower::Access& access, const Step& step) {
  for_each_map(access, [&](const lower::IndexMap& map) { check_map(map, step); });
  if (access.lookup) check_axis(access.lookup->digits, access.lookup->extent);
}

void check_operand(const lower::Operand& operand, const lower::Operand& first, std::int64_t batches,
                   std::int64_t rows, std::int64_t k) {
  require(!operand.panels.empty() && operand.panels.size() == first.panels.size(),
          "segments have as many panels");
  for (const lower::Access& panel : operand.panels) {
    for_each_map(panel, [&](const lower::IndexMap& map) { check_map(map, batches, rows, k); });
    require(panel.dtype == first.dtype(), "the panels of one side have one type");
  }
}

void check_product(const Step& step, const lower::Capabilities& capabilities) {
  const std::vector<lower::Segment>& segments = step.product->segments;
  require(!segments.empty() && std::ssize(segments) <= capabilities.segments,
          "segments are within the limit");
  require(step.product->panels() <= capabilities.panels, "panels are within the limit");
  const lower::Groups* const groups = groups_of(step);
  require(groups == nullptr || segments.size() == 1, "only a lone segment has groups");
  const auto batches = [&](lower::Groups::Axis axis) {
    return groups != nullptr && groups->axis == axis ? groups->count : step.batches;
  };
  for (const lower::Segment& segment : segments) {
    require(segment.k > 0, "no segment is empty");
    check_operand(segment.left, segments[0].left, batches(lower::Groups::Axis::columns), step.rows,
                  segment.k);
    check_operand(segment.right, segments[0].right, batches(lower::Groups::Axis::rows), step.columns,
                  segment.k);
    require(is_floating(segment.left.dtype()) || segment.scale == lower::Scale{}, "integers have no scale");
    require(&segment == segments.data() || segment.scale == lower::Scale{}, "only the first has a scale");
  }
}

void check_instruction(const Step& step, int position, const lower::Capabilities& capabilities) {
  const lower::Instruction& instruction = step.program[position];
  const Op op = instruction.op;
  require(ir::info(op).kind != ir::OpKind::layout && op != Op::argmax && op != Op::argmin,
          "the op may be in a program");
  require(op == Op::cast || instruction.dtype == register_type(instruction.dtype), "values are in registers");
  if (op == Op::input)
    require(register_type(step.loads.at(instruction.slot).dtype) == instruction.dtype,
            "a load keeps its type");
  if (ir::info(op).kind == ir::OpKind::reduction) {
    const auto panels = step.product ? step.product->panels() : 1;
    require(step.columns * panels <=
                std::max(capabilities.row_span, step.product ? 0 : capabilities.long_row_span),
            "a reduced row is within the span");
  }
  const bool is_abrupt = op == Op::cast || op == Op::floor || op == Op::round ||
                         instruction.dtype == DType::boolean || ir::info(op).kind == ir::OpKind::reduction;
  const bool converts = op == Op::cast || op == Op::promote || (op >= Op::less && op <= Op::not_equal);
  for (int i = 0; i < operand_count(instruction); ++i) {
    require(instruction.operands[i] >= 0 && instruction.operands[i] < position, "operands come first");
    const lower::Instruction& operand = step.program[instruction.operands[i]];
    const DType wanted = op == Op::where && i == 0 ? DType::boolean : instruction.dtype;
    require(converts || lower::type_of(operand) == wanted, "operands have the instruction's type");
    require(!operand.may_approximate || (instruction.may_approximate && !is_abrupt),
            "approximations stay harmless");
  }
}

void check_reduction(const lower::Reduction& reduction, const Step& step) {
  const auto check_folding = [](const lower::Digits& digits, bool folded) {
    for (const lower::Digit& digit : digits)
      require((digit.stride == 0) == folded, "an axis is folded whole or not at all");
  };
  check_map(reduction.target.map, step);
  check_folding(reduction.target.map.row, reduction.over_rows);
  check_folding(reduction.target.map.column, reduction.over_columns);
  require(reduction.over_rows || reduction.over_columns, "a reduction folds rows or columns");
  require(reduction.may_approximate || !step.program.at(reduction.value).may_approximate,
          "reduced values are exact");
  if (reduction.op == Op::argmax || reduction.op == Op::argmin) {
    require(step.program.at(reduction.position).dtype == DType::i64, "positions are int64");
  }
}

}  // namespace

void require(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(text("broken rule: {}", rule));
}

void check_pipeline(const lower::Pipeline& pipeline, const lower::Capabilities& capabilities) {
  require(pipeline.workspace_bytes % lower::kWorkspaceAlignment == 0,
          "the workspace is a whole number of blocks");
  for (const Step& step : pipeline.steps) {
    for (const lower::Access& write : writes_of(step)) {
      if (write.buffer.kind != lower::Buffer::Kind::temporary) continue;
      const std::int64_t offset = pipeline.temporary_offsets[write.buffer.index];
      require(offset >= 0 && offset % lower::kWorkspaceAlignment == 0, "temporaries are aligned");
    }
    require(step.batches > 0 && step.rows > 0 && step.columns > 0, "no extent is 0");
    require(!writes_of(step).empty(), "a step writes something");
    if (step.product) check_product(step, capabilities);
    for (const lower::Access& load : step.loads) check_access(load, step);
    for (const lower::IndexMap& index : step.indices) check_map(index, step);
    for (int i = 0; i < std::ssize(step.program); ++i) check_instruction(step, i, capabilities);
    for (const lower::Store& store : step.stores) {
      check_access(store.target, step);
      require(bits_of(store.target.dtype) <= 16 || !step.program.at(store.value).may_approximate,
              "wide stores are exact");
    }
    for (const lower::Reduction& reduction : step.reductions) check_reduction(reduction, step);
  }
}

std::string first_fault(const lower::Pipeline& pipeline, const lower::Capabilities& capabilities, Call call) {
  std::string fault;
  try {
    check_pipeline(pipeline, capabilities);
    run_pipeline(pipeline, call);
    fault = call.first_fault();
  } catch (const std::logic_error& error) {
    fault = error.what();
  }
  if (fault.empty()) return fault;
  for (const Step& step : pipeline.steps) fault += "\n" + lower::describe(step, call.graph);
  return fault + "\n" + list_nodes(call.graph);
}

}  // namespace fusemm::test
