#include "lower/factors.hpp"

#include <algorithm>

#include "core/dtype.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/shapes.hpp"

namespace fusemm::lower {
namespace {

/// A column of scales, times nodes that need no reduction.
struct Monomial {
  Value scale;
  /// Sorted. With `mul` the factor is the node itself, and with `exp` it is exp(node - shift).
  std::vector<std::pair<ir::Op, ir::NodeId>> factors;
  bool is_zero = false;
};

/// A sum of terms that differ in their factors. It is empty for a node of any other form.
using Polynomial = std::vector<Monomial>;

constexpr std::size_t kMostTerms = 2;
constexpr std::size_t kMostFactors = 8;

bool is_column(const Polynomial& terms) { return terms.size() == 1 && terms[0].factors.empty(); }

Polynomial negated(Polynomial terms) {
  for (Monomial& term : terms) term.scale = -term.scale;
  return terms;
}

Polynomial added(Polynomial terms, const Polynomial& others) {
  for (const Monomial& other : others) {
    const auto like = std::ranges::find_if(terms, [&](const Monomial& term) {
      return term.is_zero || other.is_zero || term.factors == other.factors;
    });
    if (like == terms.end())
      terms.push_back(other);
    else
      *like = {like->scale + other.scale, (like->is_zero ? other : *like).factors};
  }
  return terms.size() <= kMostTerms ? terms : Polynomial{};
}

Polynomial multiplied(Polynomial terms, const Monomial& other) {
  for (Monomial& term : terms) {
    term = {term.scale * other.scale, term.factors};
    std::ranges::copy(other.factors, std::back_inserter(term.factors));
    std::ranges::sort(term.factors);
    if (term.factors.size() > kMostFactors) return {};
  }
  return terms;
}

Polynomial divided(Polynomial terms, const Value& column) {
  for (Monomial& term : terms) term = {term.scale / column, term.factors};
  return terms;
}

/// A node that needs no reduction, plus a column.
struct Shifted {
  ir::NodeId node;
  Value offset;
};

class RowFactorer {
 public:
  RowFactorer(const ir::Graph& graph, const std::vector<Value>& values, ir::NodeId matrix, const Value& shift)
      : nodes_(graph.nodes),
        values_(values),
        shift_(shift),
        rows_(shift.size(0)),
        columns_(values[matrix].size(-1)),
        is_needed_(matrix + 1) {
    is_needed_[matrix] = true;
    for (ir::NodeId id = matrix; id >= 0; --id) {
      if (!is_needed_[id] || ir::info(nodes_[id].op).kind == ir::OpKind::reduction) continue;
      for (const ir::NodeId operand : operands_of(nodes_[id])) is_needed_[operand] = true;
    }
    for (ir::NodeId id = 0; id <= matrix; ++id) visit(id);
  }

  [[nodiscard]] std::optional<RowFactors> factors() const {
    Polynomial terms = polynomials_.back();
    const std::optional<RankOne> offset = mask_ ? take_rank_one(terms) : std::nullopt;
    if (terms.size() != 1 || !is_late_.back() || has_other_mask_) return std::nullopt;
    std::optional<ir::NodeId> exponent;
    Value rest = 1;
    for (const auto& [op, id] : terms[0].factors) {
      if (op == ir::Op::exp && std::exchange(exponent, id)) return std::nullopt;
      if (op == ir::Op::mul) rest = rest * matrix_of(id);
    }
    if (!exponent) return std::nullopt;
    RowFactors found{values_[*exponent], amax(values_[*exponent], {-1}, true), rest, terms[0].scale, offset};
    for (ir::NodeId id = 0; id < std::ssize(nodes_); ++id) {
      if (!reduces_rows_of(nodes_[id], *exponent)) continue;
      const ir::Op op = nodes_[id].op;
      if (op == ir::Op::amax) found.largest = values_[id];  // A softmax has it already.
      if (op == ir::Op::sumexp || op == ir::Op::logsumexp) found.normalisers.push_back(id);
    }
    if (mask_) found.exception = {values_[*mask_], column_of(label_of(*mask_).value())};
    return found;
  }

 private:
  [[nodiscard]] bool is_matrix(ir::NodeId id) const {
    return element_count(nodes_[id].shape) == rows_ * columns_ && row_length(nodes_[id]) == columns_;
  }

  [[nodiscard]] bool repeats_column(ir::NodeId id) const {
    return nodes_[id].op == ir::Op::expand && values_[nodes_[id].operands[0]].size(-1) == 1;
  }

  [[nodiscard]] bool repeats_row(ir::NodeId id) const {
    const ir::Node& node = nodes_[unaliased(id)];
    return node.op == ir::Op::expand && row_length(nodes_[node.operands[0]]) == columns_ &&
           element_count(nodes_[node.operands[0]].shape) == columns_;
  }

  [[nodiscard]] Value matrix_of(ir::NodeId id) const {
    return ir::promote(reshape(values_[id], {rows_, columns_}), shift_.dtype());
  }

  /// Removes a term whose factors are the same in every row.
  std::optional<RankOne> take_rank_one(Polynomial& terms) const {
    const auto found = std::ranges::find_if(terms, [&](const Monomial& term) {
      return std::ranges::all_of(term.factors, [&](const auto& factor) {
        return factor.first == ir::Op::mul && repeats_row(factor.second);
      });
    });
    if (found == terms.end()) return std::nullopt;
    RankOne term{found->scale, full({1, 1}, 1, shift_.dtype())};
    for (const auto& [op, id] : found->factors)
      term.by_column = term.by_column * slice(matrix_of(id), 0, 0, 1);
    terms.erase(found);
    return term;
  }

  /// The column that the node repeats.
  [[nodiscard]] Value column_of(ir::NodeId id) const {
    return reshape(slice(values_[id], -1, 0, 1), {rows_, 1});
  }

  /// Whether the node has its operand's values, with only another shape or nominal type.
  [[nodiscard]] bool is_alias(ir::NodeId id) const {
    const ir::Node& node = nodes_[id];
    return (node.op == ir::Op::reshape || node.op == ir::Op::promote) && is_matrix(node.operands[0]) &&
           register_type(nodes_[node.operands[0]].dtype) == register_type(node.dtype);
  }

  [[nodiscard]] ir::NodeId unaliased(ir::NodeId id) const {
    while (is_alias(id)) id = nodes_[id].operands[0];
    return id;
  }

  [[nodiscard]] bool reduces_rows_of(const ir::Node& node, ir::NodeId matrix) const {
    return ir::info(node.op).kind == ir::OpKind::reduction &&
           node.attributes == Dims{node.shape.size() - 1} && is_matrix(node.operands[0]) &&
           unaliased(node.operands[0]) == matrix;
  }

  [[nodiscard]] bool numbers_columns(ir::NodeId id) const {
    const auto keeps_numbers = [](const ir::Node& node) {
      return node.op == ir::Op::expand || node.op == ir::Op::reshape ||
             (node.op == ir::Op::cast && node.dtype == DType::i32);
    };
    for (; keeps_numbers(nodes_[id]); id = nodes_[id].operands[0]) {
      if (values_[nodes_[id].operands[0]].rank() == 0 || values_[nodes_[id].operands[0]].size(-1) != columns_)
        return false;
    }
    return nodes_[id].op == ir::Op::arange && nodes_[id].attributes == Dims{0, 1};
  }

  /// If the mask is `arange == labels`, and so holds in one column of each row: the node of the labels.
  [[nodiscard]] std::optional<ir::NodeId> label_of(ir::NodeId mask) const {
    const ir::Node& node = nodes_[mask];
    for (int side = 0; side < 2 && node.op == ir::Op::equal; ++side) {
      if (numbers_columns(node.operands.at(side)) && repeats_column(node.operands.at(1 - side)))
        return node.operands.at(1 - side);
    }
    return std::nullopt;
  }

  void visit(ir::NodeId id) {
    const ir::Node& node = nodes_[id];
    const ir::OpKind kind = ir::info(node.op).kind;
    is_late_.push_back(kind == ir::OpKind::reduction || kind == ir::OpKind::selection ||
                       any_operand(node, is_late_));
    const bool counts = is_needed_[id] && is_matrix(id) && register_type(node.dtype) == shift_.dtype();
    Polynomial terms = counts ? polynomial_of(id) : Polynomial{};
    if (counts && terms.size() != 1 && !is_late_[id]) terms = {{ones(), {{ir::Op::mul, id}}}};
    polynomials_.push_back(std::move(terms));
    shifted_.push_back(counts ? shifted_of(id) : std::nullopt);
  }

  [[nodiscard]] Value ones() const { return full({rows_, 1}, 1, shift_.dtype()); }

  [[nodiscard]] std::optional<Shifted> shifted_of(ir::NodeId id) const {
    const ir::Node& node = nodes_[id];
    if (!is_late_[id]) return Shifted{unaliased(id), full({rows_, 1}, 0, shift_.dtype())};
    if (is_alias(id)) return shifted_[node.operands[0]];
    for (int side = 0; side < (node.op == ir::Op::add ? 2 : node.op == ir::Op::sub ? 1 : 0); ++side) {
      const std::optional<Shifted>& inner = shifted_[node.operands.at(side)];
      const Polynomial& other = polynomials_[node.operands.at(1 - side)];
      if (!inner || !is_column(other)) continue;
      const Value& column = other[0].scale;
      return Shifted{inner->node, node.op == ir::Op::add ? inner->offset + column : inner->offset - column};
    }
    return std::nullopt;
  }

  Polynomial polynomial_of(ir::NodeId id) {
    const ir::Node& node = nodes_[id];
    if (repeats_column(id)) {
      const std::optional<ir::Literal> literal = ir::literal_of(values_[id]);
      return {{ir::promote(column_of(id), shift_.dtype()), {}, literal && literal->real == 0}};
    }
    if (is_alias(id)) return polynomials_[node.operands[0]];
    if (node.op == ir::Op::where) {
      const ir::NodeId mask = unaliased(node.operands[0]);
      if (!label_of(mask)) return {};
      has_other_mask_ |= std::exchange(mask_, mask).value_or(mask) != mask;
      return polynomials_[node.operands[2]];
    }
    if (node.op == ir::Op::exp) {
      const std::optional<Shifted>& power = shifted_[node.operands[0]];
      if (!power || !is_late_[id]) return {};
      return {{exp(shift_ + power->offset), {{ir::Op::exp, power->node}}}};
    }
    if (ir::info(node.op).kind != ir::OpKind::pointwise) return {};
    const Polynomial& a = polynomials_[node.operands[0]];
    if (node.op == ir::Op::neg) return negated(a);
    if (ir::info(node.op).operands != 2 || a.empty() || polynomials_[node.operands[1]].empty()) return {};
    const Polynomial& b = polynomials_[node.operands[1]];
    if (node.op == ir::Op::add) return added(a, b);
    if (node.op == ir::Op::sub) return added(a, negated(b));
    if (node.op == ir::Op::mul)
      return a.size() == 1 ? multiplied(b, a[0]) : b.size() == 1 ? multiplied(a, b[0]) : Polynomial{};
    return node.op == ir::Op::div && is_column(b) ? divided(a, b[0].scale) : Polynomial{};
  }

  const std::vector<ir::Node>& nodes_;
  const std::vector<Value>& values_;
  Value shift_;
  std::int64_t rows_;
  std::int64_t columns_;
  /// These four are by node, up to the matrix.
  std::vector<bool> is_needed_;
  std::vector<bool> is_late_;  ///< It needs a reduction.
  std::vector<Polynomial> polynomials_;
  std::vector<std::optional<Shifted>> shifted_;
  std::optional<ir::NodeId> mask_;
  bool has_other_mask_ = false;
};

}  // namespace

std::optional<RowFactors> factor_rows(const ir::Graph& graph, const std::vector<Value>& values,
                                      ir::NodeId matrix, const Value& shift) {
  return RowFactorer(graph, values, matrix, shift).factors();
}

}  // namespace fusemm::lower
