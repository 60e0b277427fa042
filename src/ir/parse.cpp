#include "ir/parse.hpp"

#include <algorithm>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>

#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/graph.hpp"
#include "ir/syntax.hpp"
#include "ir/tokens.hpp"

namespace fusemm::ir {
namespace {

/// Room for any printed graph, whose constants take calls too.
constexpr int kMaxCalls = 8 * kMaxNodes;

constexpr std::string_view kHowToContinue = "put brackets around an expression of several lines";

struct Operator {
  std::string_view symbol;
  std::string_view function;
  int precedence = 0;
};

constexpr int kComparison = 1;
constexpr Operator kInfixOperators[] = {{"<", "lt", kComparison},
                                        {"<=", "le", kComparison},
                                        {">", "gt", kComparison},
                                        {">=", "ge", kComparison},
                                        {"==", "eq", kComparison},
                                        {"!=", "ne", kComparison},
                                        {"|", "or", 2},
                                        {"^", "xor", 3},
                                        {"&", "and", 4},
                                        {"<<", "bitwise_left_shift", 5},
                                        {">>", "bitwise_right_shift", 5},
                                        {"+", "add", 6},
                                        {"-", "sub", 6},
                                        {"*", "mul", 7},
                                        {"/", "div", 7},
                                        {"@", "matmul", 7},
                                        {"//", "floor_divide", 7},
                                        {"%", "remainder", 7}};
constexpr Operator kPrefixOperators[] = {{"-", "neg"}, {"+", "pos"}, {"~", "invert"}};
constexpr std::string_view kAttributes[] = {"T", "mT", "shape", "ndim", "dtype"};

const Operator* find_operator(std::span<const Operator> operators, const Token& token) {
  const auto found = std::find_if(operators.begin(), operators.end(),
                                  [&](const Operator& op) { return token.is(op.symbol); });
  return found == operators.end() ? nullptr : &*found;
}

bool is_name(const Token& token) {
  return token.kind == Token::Kind::name || token.kind == Token::Kind::quoted_name;
}
bool is_return(const Token& token) { return token.kind == Token::Kind::name && token.spelling == "return"; }

/// Recursive descent over Python's grammar of expressions.
class Parser {
 public:
  explicit Parser(Syntax& syntax) : syntax_(syntax), tokens_(syntax.source), token_(tokens_.next()) {}

  void program() {
    skip_separators();
    if (token_.kind == Token::Kind::end) fail(token_, "the program is empty");
    std::optional<Statement> previous;
    while (true) {
      const Statement current = statement();
      if (!at_statement_end()) expected("an operator or the end of the statement");
      skip_separators();
      if (token_.kind == Token::Kind::end) {
        const bool is_bare = current.role == Role::declaration || current.role == Role::expression;
        if (previous && is_bare) check_stands_alone(current, *previous);
        break;
      }
      if (current.role == Role::result) fail(token_, "nothing may follow the return statement");
      const bool may_declare = !previous || previous->role == Role::declaration;
      if (current.role == Role::expression || (current.role == Role::declaration && !may_declare)) {
        fail(current.first, text("this statement has no effect: assign its value, or {}", kHowToContinue));
      }
      emit({.kind = Kind::drop}, token_);
      previous = current;
    }
    syntax_.variable_count = variables_.size();
  }

 private:
  using Kind = Command::Kind;

  struct Targets {
    std::vector<Token> names;
    bool several = false;
  };

  /// A declaration is a new name on its own. Those that open a program fix the order of its arguments.
  enum class Role : std::uint8_t { assignment, result, declaration, expression };

  struct Statement {
    Role role = Role::expression;
    Token first;
    std::size_t first_command = 0;
  };

  Statement statement() {
    Statement parsed{Role::expression, token_, syntax_.commands.size()};
    const std::size_t known_arguments = syntax_.argument_names.size();
    const Targets targets = assignment_targets();
    if (!targets.names.empty()) {
      parsed.role = Role::assignment;
    } else if (is_return(token_)) {
      parsed.role = Role::result;
      advance();
    }
    items("", false);
    assign(targets, parsed.first);
    const bool is_new_name = syntax_.commands.size() == parsed.first_command + 1 &&
                             syntax_.argument_names.size() > known_arguments;
    if (parsed.role == Role::expression && is_new_name) parsed.role = Role::declaration;
    return parsed;
  }

  /// A last expression is the result, unless it looks like the rest of the statement before it.
  void check_stands_alone(const Statement& last, const Statement& previous) const {
    const bool is_indented = indentation(last.first) > indentation(previous.first);
    const bool is_unrelated = !reads_from(last, previous);
    const bool seems_to_continue = last.first.is("+") || (last.first.is("-") ? is_indented || is_unrelated
                                                                             : is_indented && is_unrelated);
    if (!seems_to_continue) return;
    fail(last.first,
         text("this statement does not continue the one before it: write 'return' before it, or {}",
              kHowToContinue));
  }

  /// Whether `last` reads a name that `previous` assigned, or one of the declarations that end there.
  [[nodiscard]] bool reads_from(const Statement& last, const Statement& previous) const {
    const bool declares = previous.role == Role::declaration;
    std::vector<bool> is_given(variables_.size());
    for (std::size_t at = declares ? 0 : previous.first_command; at < syntax_.commands.size(); ++at) {
      const Command& command = syntax_.commands[at];
      if (at < last.first_command) {
        if (command.kind == (declares ? Kind::load : Kind::store)) is_given[command.number] = true;
      } else if (command.kind == Kind::load && is_given[command.number]) {
        return true;
      }
    }
    return false;
  }

  /// The blanks that begin the token's line.
  [[nodiscard]] std::size_t indentation(const Token& token) const {
    const std::size_t line = syntax_.source.find_last_of("\r\n", token.offset) + 1;
    return syntax_.source.find_first_not_of(" \t", line) - line;
  }

  void assign(const Targets& targets, const Token& first) {
    if (!targets.several) {
      for (const Token& name : targets.names) store(name);
      return;
    }
    emit({.kind = Kind::unpack, .number = targets.names.size()}, first);
    for (auto name = targets.names.rbegin(); name != targets.names.rend(); ++name) {
      store(*name);
      emit({.kind = Kind::drop}, *name);
    }
  }

  /// Takes `a =`, `a, b =` or `(a, b) =` if the statement starts so.
  Targets assignment_targets() {
    const Tokenizer saved_tokens = tokens_;
    const Token saved_token = token_;
    Targets targets;
    const bool bracketed = accept("(");
    while (is_name(token_)) {
      targets.names.push_back(advance());
      if (!accept(",")) break;
      targets.several = true;
    }
    if (!targets.names.empty() && (!bracketed || accept(")")) && accept("=")) return targets;
    tokens_ = saved_tokens;
    token_ = saved_token;
    return {};
  }

  void store(const Token& name) {
    if (name.kind == Token::Kind::name && (is_return(name) || reserved_word(name.spelling))) {
      fail(name, text("'{}' is a reserved word: choose another name, or put it in backticks", name.spelling));
    }
    const auto entry = variables_.try_emplace(tokens_.text_of(name), variables_.size()).first;
    emit({.kind = Kind::store, .number = entry->second}, name);
  }

  void load(const Token& name) {
    const auto [entry, free] = variables_.try_emplace(tokens_.text_of(name), variables_.size());
    if (free) {
      syntax_.argument_names.push_back(entry->first);
      syntax_.argument_variables.push_back(entry->second);
    }
    emit({.kind = Kind::load, .number = entry->second}, name);
  }

  /// Expressions with commas between them, up to `closer` or else the end of the statement.
  void items(std::string_view closer, bool is_list) {
    const Token first = token_;
    std::size_t count = 0;
    while (closer.empty() ? count == 0 || !at_statement_end() : !token_.is(closer)) {
      expression();
      ++count;
      if (!accept(",")) break;
      is_list = true;
    }
    if (is_list || count == 0) emit({.kind = Kind::list, .number = count}, first);
  }

  void expression(int lowest_precedence = kComparison) {
    prefixed();
    bool compared = false;
    while (const Operator* op = find_operator(kInfixOperators, token_)) {
      if (op->precedence < lowest_precedence) return;
      if (op->precedence == kComparison && std::exchange(compared, true)) {
        fail(token_, "comparisons do not chain: write (a < b) & (b < c)");
      }
      const Token symbol = advance();
      expression(op->precedence + 1);
      emit_call(op->function, 2, symbol);
    }
  }

  void prefixed() {
    if (const Operator* op = find_operator(kPrefixOperators, token_)) {
      const Token symbol = advance();
      nested([&] { prefixed(); });
      emit_call(op->function, 1, symbol);
      return;
    }
    atom();
    while (token_.is(".") || token_.is("[")) token_.is(".") ? member() : subscript();
    if (token_.is("**")) {
      const Token symbol = advance();
      nested([&] { prefixed(); });
      emit_call("pow", 2, symbol);
    }
  }

  void atom() {
    if (token_.is("(") || token_.is("[")) {
      const bool square = advance().is("[");
      nested([&] { items(square ? "]" : ")", square); });
      expect(square ? "]" : ")");
    } else if (token_.kind == Token::Kind::number) {
      push(tokens_.number_of(token_));
      advance();
    } else if (token_.kind == Token::Kind::string) {
      push(tokens_.text_of(token_));
      advance();
    } else if (is_name(token_) && !is_return(token_)) {
      word(advance());
    } else {
      expected("a value");
    }
  }

  void word(const Token& name) {
    if (name.kind == Token::Kind::quoted_name) return load(name);
    if (token_.is("(")) return arguments(name, 0);
    if (const auto term = reserved_word(name.spelling)) return push(*term);
    load(name);
  }

  void member() {
    advance();
    if (token_.kind != Token::Kind::name) expected("the name of a method or an attribute");
    const Token name = advance();
    if (token_.is("(")) return arguments(name, 1);
    if (std::find(std::begin(kAttributes), std::end(kAttributes), name.spelling) == std::end(kAttributes)) {
      fail(name,
           text("unknown attribute '{:.40}': the known ones are {}", name.spelling, join(kAttributes, ", ")));
    }
    emit_call(name.spelling, 1, name);
  }

  /// The brackets of a call that already has `count` arguments.
  void arguments(const Token& function, std::size_t count) {
    if (!is_known(function.spelling) && !is_query(function.spelling)) {
      throw Unsupported(located(syntax_.source, function.offset,
                                text("'{:.40}' is not in fusemm's language", function.spelling)));
    }
    std::vector<std::string> keywords;
    advance();
    while (!token_.is(")")) {
      if (token_.kind == Token::Kind::name && Tokenizer(tokens_).next().is("=")) {
        keywords.emplace_back(advance().spelling);
        advance();
      } else if (!keywords.empty()) {
        fail(token_, "a positional argument may not follow a keyword argument");
      }
      nested([&] { expression(); });
      ++count;
      if (!accept(",")) break;
    }
    expect(")");
    emit_call(function.spelling, count, function);
    syntax_.commands.back().keywords = std::move(keywords);
  }

  void subscript() {
    const Token bracket = advance();
    std::vector<Selector> selectors;
    do {
      nested([&] { selectors.push_back(selector()); });
    } while (accept(",") && !token_.is("]"));
    expect("]");
    count_call(bracket);
    emit({.kind = Kind::subscript, .selectors = std::move(selectors)}, bracket);
  }

  Selector selector() {
    if (accept("...")) return Selector::ellipsis;
    token_.is(":") ? push(None()) : expression();
    if (!accept(":")) return Selector::index;
    optional_bound();
    accept(":") ? optional_bound() : push(None());
    return Selector::slice;
  }

  void optional_bound() { token_.is(":") || token_.is(",") || token_.is("]") ? push(None()) : expression(); }

  template <class Rule>
  void nested(Rule rule) {
    if (++depth_ > kMaxNesting) fail(token_, text("nesting is past the limit of {} levels", kMaxNesting));
    rule();
    --depth_;
  }

  void emit(Command command, const Token& where) {
    command.offset = where.offset;
    syntax_.commands.push_back(std::move(command));
  }

  void push(const Term& term) { emit({.kind = Kind::push, .term = term}, token_); }

  void emit_call(std::string_view function, std::size_t count, const Token& where) {
    count_call(where);
    emit({.kind = Kind::call, .number = count, .name = std::string(function)}, where);
  }

  void count_call(const Token& where) {
    if (++calls_ > kMaxCalls) {
      fail(where, text("over {} operations are too many for the limit of {} nodes", kMaxCalls, kMaxNodes));
    }
  }

  Token advance() { return std::exchange(token_, tokens_.next()); }

  bool accept(std::string_view symbol) {
    if (!token_.is(symbol)) return false;
    advance();
    return true;
  }

  void expect(std::string_view symbol) {
    if (!accept(symbol)) expected(text("'{}'", symbol));
  }

  void skip_separators() {
    while (token_.kind == Token::Kind::separator) advance();
  }

  [[nodiscard]] bool at_statement_end() const {
    return token_.kind == Token::Kind::separator || token_.kind == Token::Kind::end;
  }

  [[noreturn]] void expected(std::string_view what) const {
    const std::string found =
        at_statement_end() ? "the end of the statement" : text("'{:.40}'", token_.spelling);
    fail(token_, text("expected {}, but found {}", what, found));
  }

  [[noreturn]] void fail(const Token& where, std::string_view message) const {
    throw InvalidArgument(located(syntax_.source, where.offset, message));
  }

  Syntax& syntax_;
  Tokenizer tokens_;
  Token token_;
  std::unordered_map<std::string, std::size_t> variables_;
  int depth_ = 0;
  int calls_ = 0;
};

}  // namespace

ParsedProgram::ParsedProgram(std::string_view source) {
  if (source.size() > kMaxTextBytes) {
    throw InvalidArgument(text("the program has {} bytes, past the limit of 1 MiB", source.size()));
  }
  auto syntax = std::make_shared<Syntax>();
  syntax->source = source;
  Parser(*syntax).program();
  syntax_ = std::move(syntax);
}

const std::vector<std::string>& ParsedProgram::argument_names() const { return syntax_->argument_names; }

}  // namespace fusemm::ir
