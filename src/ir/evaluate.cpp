// Runs a parsed program on the values of one trace.
#include <algorithm>
#include <iterator>

#include "core/dtype.hpp"
#include "core/naming.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/arguments.hpp"
#include "ir/indexing.hpp"
#include "ir/parse.hpp"
#include "ir/shapes.hpp"
#include "ir/syntax.hpp"
#include "ir/tokens.hpp"

namespace fusemm::ir {
namespace {

/// A short program can name a long list many times. This keeps the time linear in the text.
constexpr std::size_t kMaxListItems = std::size_t{1} << 19;

constexpr std::string_view kQueries[] = {"shape", "size", "ndim", "dim", "numel", "dtype"};

Term answer_query(const std::string& name, const std::vector<Term>& positional, const Keywords& keywords) {
  const BoundArguments arguments(name, name == "size" ? "input dim|axis" : "input", positional, keywords);
  const Value x = arguments.value(0);
  const Dims shape = x.shape();
  if (name == "dtype") return x.dtype();
  if (name == "numel") return element_count(shape);
  if (name == "ndim" || name == "dim") return std::int64_t{shape.size()};
  if (name == "size" && arguments.has(1)) return x.size(arguments.integer(1));
  return Integers(shape.begin(), shape.end());
}

Value value_for(std::string_view role, const Term& term) {
  if (const auto value = as_value(term)) return *value;
  throw InvalidArgument(text("{} must be a tensor or a number, not {}", role, kind_name(term)));
}

Term list_of(const std::vector<Term>& items) {
  Integers integers;
  for (const Term& item : items) {
    if (const auto* integer = std::get_if<std::int64_t>(&item)) integers.push_back(*integer);
  }
  if (integers.size() == items.size()) return integers;
  Values values;
  for (const Term& item : items) values.push_back(value_for("an item of a list", item));
  return values;
}

std::optional<std::vector<Term>> items_of(const Term& list) {
  if (const auto* integers = std::get_if<Integers>(&list))
    return std::vector<Term>(integers->begin(), integers->end());
  const auto* values = std::get_if<Values>(&list);
  if (values == nullptr) return std::nullopt;
  std::vector<Term> items;
  std::transform(values->begin(), values->end(), std::back_inserter(items), as_term);
  return items;
}

std::size_t length_of(const Term& term) {
  if (const auto* integers = std::get_if<Integers>(&term)) return integers->size();
  if (const auto* values = std::get_if<Values>(&term)) return values->size();
  const auto* string = std::get_if<std::string>(&term);
  return string == nullptr ? 0 : string->size();
}

/// One entry of a subscript, with its terms. An index is in `start`, and None there adds an axis.
struct Selection {
  Selector selector = Selector::index;
  std::optional<std::int64_t> start;
  std::optional<std::int64_t> stop;
  std::int64_t step = 1;
  std::optional<Value> tensor;  ///< In place of an integer index.

  [[nodiscard]] bool takes_an_axis() const {
    return selector == Selector::slice || (selector == Selector::index && (start || tensor));
  }
};

Term select_from_list(const std::vector<Term>& items, const std::vector<Selection>& selections) {
  const Selection& only = selections.front();
  if (selections.size() > 1 || !only.takes_an_axis() || only.tensor)
    throw InvalidArgument("a list takes one index or one slice");
  if (only.selector == Selector::index) return items[index_in(std::ssize(items), only.start.value_or(0))];
  const Progression taken = slice_of(std::ssize(items), only.start, only.stop, only.step);
  std::vector<Term> chosen;
  for (std::int64_t item = 0; item < taken.count; ++item)
    chosen.push_back(items[taken.start + item * taken.step]);
  return list_of(chosen);
}

Value select_from_tensor(Value x, const std::vector<Selection>& selections) {
  std::int64_t spare_axes = x.rank();
  int ellipses = 0;
  for (const Selection& selection : selections) {
    spare_axes -= selection.takes_an_axis() ? 1 : 0;
    ellipses += selection.selector == Selector::ellipsis ? 1 : 0;
  }
  if (ellipses > 1) throw InvalidArgument("a subscript may have only one '...'");
  if (spare_axes < 0) {
    throw InvalidArgument(
        text("{} indices are too many for shape {}", x.rank() - spare_axes, to_string(x.shape())));
  }
  std::int64_t axis = 0;
  TensorSubscript tensors;
  for (const Selection& selection : selections) {
    if (selection.selector == Selector::ellipsis) {
      axis += spare_axes;
    } else if (selection.selector == Selector::slice) {
      x = slice(x, axis++, selection.start, selection.stop, selection.step);
    } else if (selection.tensor) {
      tensors.axes.push_back(axis++);
      tensors.indices.push_back(*selection.tensor);
    } else {
      x = selection.start ? select(x, axis, *selection.start) : unsqueeze(x, axis++);
    }
  }
  return tensors.axes.empty() ? x : index(x, tensors);
}

class Evaluator {
 public:
  explicit Evaluator(std::vector<Term> variables) : variables_(std::move(variables)) {}

  void run(const Command& command) {
    switch (command.kind) {
      case Command::Kind::push: return push(command.term);
      case Command::Kind::load: return push(variables_[command.number]);
      case Command::Kind::store: variables_[command.number] = stack_.back(); return;
      case Command::Kind::drop: return stack_.pop_back();
      case Command::Kind::list: return push(list_of(pop(command.number)));
      case Command::Kind::unpack: return unpack(command.number);
      case Command::Kind::call: return apply(command);
      case Command::Kind::subscript: return subscript(command.selectors);
    }
  }

  [[nodiscard]] Values results() const {
    Values values;
    for (const Term& item : items_of(stack_.back()).value_or(stack_))
      values.push_back(value_for("a result", item));
    return values;
  }

 private:
  void push(Term term) {
    list_items_ += length_of(term);
    if (list_items_ > kMaxListItems) {
      throw InvalidArgument(text("the program's lists are past the limit of {} items in all", kMaxListItems));
    }
    stack_.push_back(std::move(term));
  }

  std::vector<Term> pop(std::size_t count) {
    const auto first = stack_.end() - static_cast<std::ptrdiff_t>(count);
    std::vector<Term> terms(std::make_move_iterator(first), std::make_move_iterator(stack_.end()));
    stack_.erase(first, stack_.end());
    return terms;
  }

  std::optional<std::int64_t> pop_bound() {
    const Term term = pop(1).front();
    if (const auto* integer = std::get_if<std::int64_t>(&term)) return *integer;
    if (std::holds_alternative<None>(term)) return std::nullopt;
    throw Unsupported(text("a slice or an index of {} is not in fusemm's language", kind_name(term)));
  }

  void unpack(std::size_t count) {
    const auto items = items_of(stack_.back());
    if (!items) throw InvalidArgument(text("{} names need a list, not {}", count, kind_name(stack_.back())));
    if (items->size() != count)
      throw InvalidArgument(text("{} names cannot take {} values", count, items->size()));
    stack_.insert(stack_.end(), items->begin(), items->end());
  }

  void apply(const Command& command) {
    Keywords keywords;
    for (Term& term : pop(command.keywords.size()))
      keywords.emplace_back(command.keywords[keywords.size()], std::move(term));
    const std::vector<Term> positional = pop(command.number - keywords.size());
    if (is_query(command.name)) return push(answer_query(command.name, positional, keywords));
    const Outcome outcome = call(command.name, positional, keywords);
    const auto* value = std::get_if<Value>(&outcome);
    push(value != nullptr ? as_term(*value) : Term(std::get<Values>(outcome)));
  }

  void subscript(const std::vector<Selector>& selectors) {
    std::vector<Selection> selections(selectors.size());
    for (std::size_t index = selectors.size(); index-- > 0;) {
      Selection& selection = selections[index];
      selection.selector = selectors[index];
      if (selection.selector == Selector::slice) {
        selection.step = pop_bound().value_or(1);
        selection.stop = pop_bound();
      }
      if (selection.selector == Selector::index && std::holds_alternative<Value>(stack_.back())) {
        selection.tensor = std::get<Value>(pop(1).front());
      } else if (selection.selector != Selector::ellipsis) {
        selection.start = pop_bound();
      }
    }
    const Term object = pop(1).front();
    const auto items = items_of(object);
    push(items ? select_from_list(*items, selections)
               : select_from_tensor(value_for("what is indexed", object), selections));
  }

  std::vector<Term> variables_;
  std::vector<Term> stack_;
  std::size_t list_items_ = 0;
};

}  // namespace

bool is_query(std::string_view name) {
  return std::find(std::begin(kQueries), std::end(kQueries), name) != std::end(kQueries);
}

Values ParsedProgram::evaluate(const std::vector<Term>& arguments) const {
  const Syntax& syntax = *syntax_;
  if (arguments.size() != syntax.argument_names.size()) {
    throw InvalidArgument(text("the program takes {} arguments ({}), not {}", syntax.argument_names.size(),
                               join(syntax.argument_names, ", "), arguments.size()));
  }
  std::vector<Term> variables(syntax.variable_count);
  for (std::size_t index = 0; index < arguments.size(); ++index)
    variables[syntax.argument_variables[index]] = arguments[index];
  Evaluator evaluator(std::move(variables));
  std::size_t offset = 0;
  return naming([&] { return located(syntax.source, offset, ""); },
                [&] {
                  for (const Command& command : syntax.commands) {
                    offset = command.offset;
                    evaluator.run(command);
                  }
                  return evaluator.results();
                });
}

}  // namespace fusemm::ir
