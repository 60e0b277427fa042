// A launch's program as CUDA text.
#include <algorithm>
#include <bit>
#include <optional>
#include <set>
#include <vector>

#include "core/text.hpp"
#include "gpu/codegen/codegen.hpp"
#include "gpu/codegen/spelling.hpp"
#include "gpu/plan/program_analysis.hpp"
#include "lower/interpret.hpp"

namespace fusemm::gpu {
namespace {

using ir::Op;
using lower::Instruction;

bool is_reduction(Op op) { return ir::info(op).kind == ir::OpKind::reduction; }
bool is_positional(Op op) { return op == Op::argmax || op == Op::argmin; }

/// Whether the value comes from outside the program.
bool is_source(Op op) {
  return op == Op::matmul || op == Op::input || op == Op::arange || op == Op::scalar || is_reduction(op);
}

/// Whether the exact form takes tens of instructions.
bool is_long(Op op) {
  return op == Op::div || op == Op::pow ||
         (op >= Op::sqrt && op <= Op::cos && op != Op::floor && op != Op::round);
}

/// The compiler's time grows faster than a function's length. So if inlining the program for each of a
/// thread's elements would be too long, it becomes a __noinline__ function, and so do its long primitives.
bool is_called(const Launch& launch) {
  constexpr int kLongestInlinedProgram = 10'000;
  const auto& [rows, columns] = launch.shape.map;
  return rows.per_thread() * columns.per_block() * program_weight(launch.work->step) > kLongestInlinedProgram;
}

std::string_view class_of(PortKind kind) {
  constexpr std::string_view kClasses[] = {
      "DirectLoad",     "DecodedLoad",    "GatheredLoad",    "SummedLoad",      "RealignedLoad",
      "RowLoad",        "FoldedLoad",     "ColumnLoad",      "StagedLoad",      "Indices",
      "DirectStore",    "ScatteredStore", "RowStore",        "TransposedStore", "StagedStore",
      "CoalescedStore", "RowReduction",   "ColumnReduction", "TileReduction",   "TopKSelection"};
  return kClasses[static_cast<int>(kind)];
}

bool has_buffers(PortKind kind) {
  return kind == PortKind::column_load || kind == PortKind::staged_load || kind == PortKind::staged_store ||
         kind == PortKind::coalesced_store;
}

/// Writes the constant's bits, so that the compiler cannot round it.
std::string spell_constant(const Instruction& instruction) {
  const Element value = lower::evaluate(instruction, {}, {});
  switch (lower::type_of(instruction)) {
    case DType::f32:
      return text("__uint_as_float({:#x}) /* {} */",
                  std::bit_cast<std::uint32_t>(static_cast<float>(value.real)),
                  static_cast<float>(value.real));
    case DType::f64:
      return text("bit_cast<f64>(u64{{{:#x}}}) /* {} */", std::bit_cast<std::uint64_t>(value.real),
                  value.real);
    default:
      return text("static_cast<{}>({:#x}UL)", register_name(instruction.dtype),
                  static_cast<std::uint64_t>(value.integer));
  }
}

class ProgramWriter {
 public:
  explicit ProgramWriter(const Launch& launch)
      : launch_(launch),
        step_(launch.work->step),
        program_(step_.program),
        is_called_(is_called(launch)),
        uses_(lower::count_uses(step_)),
        passes_(lower::passes_of(step_)),
        scalar_slots_(program_.size()) {
    int scalar_slot = launch.first_scalar_slot;
    for (std::size_t at = 0; at < program_.size(); ++at) {
      if (program_[at].op == Op::scalar) scalar_slots_[at] = scalar_slot++;
      last_pass_ = std::max(last_pass_, passes_[at]);
    }
  }

  std::string write() {
    const std::string members = declare_ports();
    std::string functions = is_called_ ? long_primitives() : "";
    std::string visits;
    std::string bodies;
    for (int pass = 0; pass <= last_pass_; ++pass) {
      std::vector<std::string> ports;
      const std::string body = write_pass(pass, ports, functions);
      visits += text("    if constexpr (kPass == {}) {{ {} }}\n", pass, visit_all(ports));
      bodies += text("    if constexpr (kPass == {}) {{\n{}    }}\n", pass, body);
    }
    return functions +
           text(
               "struct Program {{\n  static constexpr int kPasses = {};\n  static constexpr bool "
               "kReadsProducts = {};\n{}\n"
               "  template <class Visit>\n  FUSEMM_INLINE void each_port(Visit visit) {{ {} }}\n\n"
               "  template <int kPass, class Visit>\n  FUSEMM_INLINE void each_port_of(Visit visit) {{\n{}  "
               "}}\n\n"
               "  template <int kPass>\n"
               "  FUSEMM_INLINE void compute(const ThreadContext<Spec>& here, ElementCoord at, const "
               "Spec::Accumulator* "
               "products) {{\n"
               "{}  }}\n}};\n",
               last_pass_ + 1, step_.product || launch_.work->parts > 0, members, visit_all(all_ports_),
               visits, bodies);
  }

 private:
  static std::string visit_all(const std::vector<std::string>& ports) {
    return join(ports, " ", [](const std::string& port) { return text("visit({});", port); });
  }

  [[nodiscard]] std::string_view type_at(int at) const { return register_name(program_[at].dtype); }

  std::string declare_ports() {
    std::string members;
    const auto declare = [&](std::string_view role, std::size_t index, const std::string& type) {
      all_ports_.push_back(text("{}{}", role, index));
      members += text("  {} {};\n", type, all_ports_.back());
    };
    const auto port_type = [](const Port& port, DType dtype, std::string_view value) {
      return text("{}<Spec, {}{}{}{}>", class_of(port.kind), tensor_type(element_type(dtype), port.ref),
                  value.empty() ? "" : ", ", value,
                  has_buffers(port.kind)                ? text(", {}", port.shared_offset)
                  : port.kind == PortKind::decoded_load ? ", " + spell(port.coded)
                  : port.lookup.exists()                ? ", " + spell(port.lookup)
                                                        : "");
    };
    for (std::size_t i = 0; i < step_.loads.size(); ++i) {
      declare("load", i, port_type(launch_.loads[i], step_.loads[i].dtype, ""));
    }
    for (std::size_t i = 0; i < step_.indices.size(); ++i)
      declare("index", i, port_type(launch_.indices[i], DType::i64, ""));
    for (std::size_t at = 0; at < program_.size(); ++at) {
      if (!is_reduction(program_[at].op)) continue;
      declare("total", at,
              text("RowTotal<Spec, reducer::{0}<{1}>, {1}>", ir::info(program_[at].op).name,
                   register_name(program_[at].dtype)));
    }
    for (std::size_t i = 0; i < step_.stores.size(); ++i) {
      const lower::Store& store = step_.stores[i];
      // A pack only moves bits.
      const std::string_view value =
          launch_.work->is_pack ? element_type(store.target.dtype) : type_at(store.value);
      declare("store", i, port_type(launch_.stores[i], store.target.dtype, value));
    }
    for (std::size_t i = 0; i < step_.reductions.size(); ++i) {
      const Port& port = launch_.reductions[i];
      const std::string reducer = reducer_of(launch_, i);
      declare("reduction", i,
              text("{}<Spec, {}, {}>",
                   picked_column(step_, step_.reductions[i]) ? "RowPick" : class_of(port.kind), reducer,
                   tensor_type(reducer + "::State", port.ref)));
    }
    return members;
  }

  [[nodiscard]] std::string long_primitives() const {
    std::set<std::string_view> names;
    for (const Instruction& instruction : program_) {
      if (is_long(instruction.op)) names.insert(ir::info(instruction.op).name);
    }
    return join(names, "", [](std::string_view name) {
      return text("template <class... T>\n__noinline__ auto call_{0}(T... x) {{ return op::{0}(x...); }}\n\n",
                  name);
    });
  }

  /// A pass computes afresh all that its sinks, the stores and reductions, need. It adds the ports that it
  /// uses to `ports`, and what it calls to `functions`.
  std::string write_pass(int pass, std::vector<std::string>& ports, std::string& functions) const {
    std::vector<bool> is_output(program_.size());
    const std::string sinks = write_sinks(pass, is_output, ports);
    std::vector<bool> needed = is_output;
    for (std::size_t at = program_.size(); at-- > 0;) {
      if (!needed[at] || is_reduction(program_[at].op)) continue;
      for (const int operand : operands_of(program_[at])) needed[operand] = true;
    }
    std::vector<int> values;
    for (int at = 0; at < std::ssize(program_); ++at) {
      if (!needed[at]) continue;
      values.push_back(at);
      if (program_[at].op != Op::input) continue;
      const std::string port = text("load{}", program_[at].slot);
      if (std::find(ports.begin(), ports.end(), port) == ports.end()) ports.push_back(port);
    }
    return (is_called_ ? call(pass, values, is_output, functions) : define(values)) + sinks;
  }

  [[nodiscard]] std::string define(const std::vector<int>& values) const {
    return join(values, "",
                [&](int at) { return text("      const {} v{} = {};\n", type_at(at), at, expression(at)); });
  }

  /// The pass as a call: it reads the sources among `values` inline, and appends to `functions` one that
  /// computes the outputs from them.
  std::string call(int pass, const std::vector<int>& values, const std::vector<bool>& is_output,
                   std::string& functions) const {
    std::vector<int> sources;
    std::vector<int> computed;
    std::vector<int> results;
    for (const int at : values) {
      (is_source(program_[at].op) ? sources : computed).push_back(at);
      if (is_output[at] && !is_source(program_[at].op)) results.push_back(at);
    }
    if (results.empty()) return define(sources);
    const auto named = [](int at) { return text("v{}", at); };
    const auto typed = [&](int at) { return text("{} v{}", type_at(at), at); };
    functions += text(
        "struct Results{0} {{ {1}; }};\n\n__noinline__ Results{0} pass{0}({2}) {{\n{3}      return "
        "{{{4}}};\n}}\n\n",
        pass, join(results, "; ", typed), join(sources, ", ", typed), define(computed),
        join(results, ", ", named));
    return define(sources) + text("      const auto [{}] = pass{}({});\n", join(results, ", ", named), pass,
                                  join(sources, ", ", named));
  }

  std::string write_sinks(int pass, std::vector<bool>& needed, std::vector<std::string>& ports) const {
    std::string lines;
    const auto put = [&](std::string_view role, std::size_t index, int value,
                         std::optional<int> position = {}) {
      needed[value] = needed[position.value_or(value)] = true;
      ports.push_back(text("{}{}", role, index));
      lines += text("      {}.put(at, {});\n", ports.back(),
                    position ? text("{{v{}, v{}}}", value, *position) : text("v{}", value));
    };
    for (std::size_t at = 0; at < program_.size(); ++at) {
      if (is_reduction(program_[at].op) && passes_[at] == pass + 1)
        put("total", at, program_[at].operands[0]);
    }
    if (pass < last_pass_) return lines;
    for (std::size_t i = 0; i < step_.stores.size(); ++i) put("store", i, step_.stores[i].value);
    for (std::size_t i = 0; i < step_.reductions.size(); ++i) {
      const lower::Reduction& reduction = step_.reductions[i];
      if (const std::optional<PickedColumn> pick = picked_column(step_, reduction)) {
        put("reduction", i, pick->value, pick->column);
        continue;
      }
      put("reduction", i, reduction.value,
          is_positional(reduction.op) ? std::optional(reduction.position) : std::nullopt);
    }
    return lines;
  }

  [[nodiscard]] std::string expression(int at) const {
    const Instruction& instruction = program_[at];
    const int first = instruction.operands[0];
    if (is_reduction(instruction.op)) return text("total{}.get(here, at)", at);
    switch (instruction.op) {
      case Op::matmul: return text("products[{}]", instruction.slot);
      case Op::input: return text("load{}.get(here, at)", instruction.slot);
      case Op::arange: return text("index{}.get(here, at)", instruction.slot);
      case Op::scalar: return text("scalar<{}>(here.params, {})", type_at(at), scalar_slots_[at]);
      case Op::constant: return spell_constant(instruction);
      case Op::promote:
      case Op::cast: return text("widen(narrow<{}>(v{}))", element_type(instruction.dtype), first);
      default: break;
    }
    if (const auto fused = multiply_add(instruction)) return *fused;
    const bool is_fast =
        instruction.may_approximate && instruction.dtype == DType::f32 && has_fast_form(instruction.op);
    if (!is_fast && divides_by_constant(step_, instruction))
      return text("op::div_by_constant(v{0}, v{1}, 1 / v{1})", first, instruction.operands[1]);
    const std::string_view prefix = is_fast                                 ? "fast::"
                                    : is_called_ && is_long(instruction.op) ? "call_"
                                                                            : "op::";
    return text("{}{}({})", prefix, ir::info(instruction.op).name,
                join(operands_of(instruction), ", ", [](int operand) { return text("v{}", operand); }));
  }

  static bool has_fast_form(Op op) {
    return op == Op::div || op == Op::sqrt || op == Op::exp || op == Op::sigmoid || op == Op::erfc;
  }

  [[nodiscard]] std::optional<std::string> multiply_add(const Instruction& sum) const {
    const std::optional<int> side = lower::contracted_side(step_, uses_, sum);
    if (!side) return std::nullopt;
    const Instruction& product = program_[sum.operands[*side]];
    const bool subtracts = sum.op == Op::sub;
    return text("op::fma({}v{}, v{}, {}v{})", subtracts && side == 1 ? "-" : "", product.operands[0],
                product.operands[1], subtracts && side == 0 ? "-" : "", sum.operands[1 - *side]);
  }

  const Launch& launch_;
  const lower::Step& step_;
  const std::vector<Instruction>& program_;
  bool is_called_;
  std::vector<int> uses_;
  std::vector<int> passes_;  ///< For each value, the first pass that can compute it.
  std::vector<int> scalar_slots_;
  int last_pass_ = 0;
  std::vector<std::string> all_ports_;
};

}  // namespace

std::string program_of(const Launch& launch) { return ProgramWriter(launch).write(); }

std::string reducer_of(const Launch& launch, std::size_t index) {
  const lower::Step& step = launch.work->step;
  const lower::Reduction& reduction = step.reductions[index];
  if (const auto& top = reduction.top) {
    return text("TopOrder<{}, {}, {}, {}>", register_name(step.program[reduction.value].dtype),
                element_type(launch.folds[index].position), top->count, top->largest);
  }
  return text("reducer::{}<{}{}>", ir::info(reduction.op).name,
              register_name(step.program[reduction.value].dtype),
              is_positional(reduction.op) ? text(", {}", element_type(launch.folds[index].position)) : "");
}

}  // namespace fusemm::gpu
