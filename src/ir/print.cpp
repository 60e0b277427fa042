// Writes the text form.
#include <cmath>
#include <limits>
#include <unordered_set>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "core/words.hpp"
#include "ir/graph.hpp"
#include "ir/quantizing.hpp"
#include "ir/shapes.hpp"
#include "ir/tokens.hpp"

namespace fusemm::ir {
namespace {

/// The shortest digits that read back as `number`. The text form reads a double, and only then rounds it.
std::string spell_real(double number, DType registers) {
  std::string digits = text("{}", number);
  if (registers == DType::f32) {
    const std::string shorter = text("{}", static_cast<float>(number));
    if (static_cast<float>(to_number<double>(shorter).value_or(0)) == number) digits = shorter;
  }
  return std::isfinite(number) && digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits;
}

std::string spell_literal(const Node& constant) {
  const std::int64_t integer = constant.literal.integer;
  if (is_floating(constant.dtype)) return spell_real(constant.literal.real, register_type(constant.dtype));
  if (constant.dtype == DType::boolean) return integer != 0 ? "True" : "False";
  // The digits of the lowest int64 do not fit without their sign.
  return integer == std::numeric_limits<std::int64_t>::min() ? text("({} - 1)", integer + 1)
                                                             : text("{}", integer);
}

std::string_view infix_symbol(Op op) {
  switch (op) {
    case Op::matmul: return "@";
    case Op::add: return "+";
    case Op::sub: return "-";
    case Op::mul: return "*";
    case Op::div: return "/";
    case Op::less: return "<";
    case Op::less_equal: return "<=";
    case Op::equal: return "==";
    case Op::not_equal: return "!=";
    default: return "";
  }
}

/// One past the last term of a progression, in its own direction.
std::int64_t stop_of(std::int64_t start, std::int64_t step, std::int64_t count) {
  return start + (count - 1) * step + (step > 0 ? 1 : -1);
}

/// Writes a statement for each node, but leaves out the broadcasts and constants that parsing puts back.
class Printer {
 public:
  explicit Printer(const Graph& graph) : graph_(graph), names_(graph.nodes.size()) {}

  std::string program() {
    name_statements();
    // Arguments are numbered by first use, so naming them here fixes their order and keeps the unused ones.
    std::string lines =
        graph_.argument_names.empty() ? "" : join(graph_.argument_names, "; ", spell_name) + "\n";
    for (NodeId id = 0; id < std::ssize(names_); ++id) {
      if (!names_[id].empty()) lines += text("{} = {}\n", names_[id], definition(node(id)));
    }
    return lines + text("return {}\n", join(graph_.results, ", ", [&](NodeId id) { return mention(id); }));
  }

 private:
  [[nodiscard]] const Node& node(NodeId id) const { return graph_.nodes[id]; }

  /// What `id` is a broadcast of.
  [[nodiscard]] NodeId unbroadcast(NodeId id) const {
    if (node(id).op == Op::expand) id = node(id).operands[0];
    const Node& padded = node(id);
    const bool pads = padded.op == Op::reshape && !is_detach(padded) &&
                      with_rank(node(padded.operands[0]).shape, padded.shape.size()) == padded.shape;
    return pads ? padded.operands[0] : id;
  }

  [[nodiscard]] bool is_constant(NodeId id) const { return node(unbroadcast(id)).op == Op::constant; }

  /// The operands as they are written: before their broadcasts, if those follow from the others.
  [[nodiscard]] std::vector<NodeId> written_operands(const Node& user) const {
    std::vector<NodeId> operands(user.operands.begin(), user.operands.begin() + info(user.op).operands);
    if (info(user.op).kind != OpKind::pointwise || operands.size() < 2) return operands;
    std::vector<NodeId> sources;
    Dims shape;
    for (const NodeId operand : operands) {
      sources.push_back(unbroadcast(operand));
      shape = broadcast(info(user.op).name, shape, node(sources.back()).shape);
    }
    return shape == user.shape ? sources : operands;
  }

  void name_statements() {
    std::vector<bool> mentioned(names_.size());
    for (const NodeId result : graph_.results) mentioned[result] = true;
    for (auto id = static_cast<NodeId>(names_.size()); id-- > 0;) {
      if (node(id).op == Op::input || is_constant(id)) mentioned[id] = false;
      if (!mentioned[id]) continue;
      for (const NodeId operand : written_operands(node(id))) mentioned[operand] = true;
    }
    const std::unordered_set<std::string> taken(graph_.argument_names.begin(), graph_.argument_names.end());
    int count = 0;
    for (std::size_t id = 0; id < names_.size(); ++id) {
      while (mentioned[id] && (names_[id].empty() || taken.contains(names_[id])))
        names_[id] = text("t{}", count++);
    }
  }

  [[nodiscard]] std::string argument_name(const Node& argument) const {
    return spell_name(graph_.argument_names.at(argument_position(argument)));
  }

  [[nodiscard]] std::string mention(NodeId id) const {
    if (node(id).op == Op::input) return argument_name(node(id));
    if (!is_constant(id)) return names_[id];
    return text("full({}, {}, {})", to_string(node(id).shape), spell_literal(node(unbroadcast(id))),
                to_string(node(id).dtype));
  }

  [[nodiscard]] std::vector<std::string> spell_operands(const Node& user) const {
    const std::vector<NodeId> operands = written_operands(user);
    std::vector<std::string> words;
    for (const NodeId operand : operands) words.push_back(mention(operand));
    if (info(user.op).kind != OpKind::pointwise || operands.size() < 2) return words;
    // The last two operands share a type, so one of them may be a bare number.
    Tie implied = Tie::shared;
    for (const std::size_t index : {operands.size() - 1, operands.size() - 2}) {
      if (node(operands[index]).op != Op::constant) continue;
      words[index] = spell_literal(node(operands[index]));
      implied = Tie::flat;
      break;
    }
    const bool has_tie = (user.op == Op::maximum || user.op == Op::minimum) && is_floating(user.dtype);
    if (has_tie && tie_of(user) != implied)
      words.push_back(text("tie=\"{}\"", kTieNames[static_cast<int>(tie_of(user))]));
    return words;
  }

  [[nodiscard]] std::string definition(const Node& defined) const {
    const std::vector<std::string> words = spell_operands(defined);
    const std::string operands = join(words, ", ");
    const std::string_view name = is_as_stored(defined) ? "as_stored" : info(defined.op).name;
    const Dims& attributes = defined.attributes;
    if (!infix_symbol(defined.op).empty())
      return text("{} {} {}", words[0], infix_symbol(defined.op), words[1]);
    if (info(defined.op).kind == OpKind::reduction)
      return text("{}({}, {}, keepdim=True)", name, operands, to_string(attributes));
    if (is_detach(defined)) return text("detach({})", operands);
    if (info(defined.op).kind == OpKind::indexing) {
      return text("{}({}, axis={}{}{})", name, operands, attributes[0],
                  defined.op == Op::sum_along ? text(", size={}", defined.shape[attributes[0]]) : "",
                  attributes[1] != 0 ? ", wraps=True" : "");
    }
    switch (defined.op) {
      case Op::scalar: return text("promote({}, {})", argument_name(defined), to_string(defined.dtype));
      case Op::arange:
        return text("arange({}, {}, {})", attributes[0],
                    stop_of(attributes[0], attributes[1], defined.shape[0]), attributes[1]);
      case Op::reshape:
      case Op::expand: return text("{}({}, {})", name, operands, to_string(defined.shape));
      case Op::permute: return text("permute({}, {})", operands, to_string(attributes));
      case Op::slice: {
        const std::int64_t stop = stop_of(attributes[1], attributes[2], defined.shape[attributes[0]]);
        return text("slice({}, {}, {}, {}, {})", operands, attributes[0], attributes[1],
                    stop < 0 ? "None" : text("{}", stop), attributes[2]);
      }
      case Op::topk_positions:
        return text("topk({}, {}, largest={})[1]", operands, row_length(defined),
                    attributes[0] != 0 ? "True" : "False");
      case Op::quantize: {
        const QuantizedForm form = form_of(defined, {});
        const std::string call = text(R"(quantize({}, "{}", "{}", "{}"))", operands, to_string(form.type),
                                      to_string(form.block), to_string(form.scale_type));
        return role_of(defined) == QuantizedAs::values ? text("dequantize({})", call) : call;
      }
      case Op::update: return text("update({}, {})", words[1], words[0]);
      case Op::concat: return text("cat([{}], {})", operands, attributes[0]);
      case Op::promote:
      case Op::cast: return text("{}({}, {})", name, operands, to_string(defined.dtype));
      default: return text("{}({})", name, operands);
    }
  }

  const Graph& graph_;
  std::vector<std::string> names_;  ///< Of the nodes that have a statement.
};

}  // namespace

std::string to_text(const Graph& graph) { return Printer(graph).program(); }

}  // namespace fusemm::ir
