#include "ir/tokens.hpp"

#include <algorithm>
#include <limits>

#include "core/text.hpp"
#include "core/words.hpp"
#include "fusemm/error.hpp"
#include "ir/arguments.hpp"

namespace fusemm::ir {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
/// Longer ones first.
constexpr std::string_view kSymbols[] = {"...", "**", "//", "<<", ">>", "<=", ">=", "==", "!=", "+",
                                         "-",   "*",  "/",  "%",  "@",  "<",  ">",  "=",  "&",  "|",
                                         "^",   "~",  "(",  ")",  "[",  "]",  ",",  ":",  "."};

// <cctype> would depend on the locale.
bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }
bool is_word_part(char c) { return is_letter(c) || is_digit(c); }
bool is_printable(char c) { return c >= ' ' && c <= '~'; }
bool is_line_end(char c) { return c == '\n' || c == '\r'; }

std::string escaped(char c) { return text("\\x{:02x}", static_cast<unsigned char>(c)); }

}  // namespace

Tokenizer::Tokenizer(std::string_view source)
    : source_(source), offset_(source.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0) {}

char Tokenizer::peek(std::size_t ahead) const {
  return offset_ + ahead < source_.size() ? source_[offset_ + ahead] : '\0';
}

Token Tokenizer::next() {
  skip_blanks();
  const std::size_t start = offset_;
  const char first = peek();
  Token::Kind kind = Token::Kind::symbol;
  if (start == source_.size()) {
    kind = Token::Kind::end;
  } else if (first == ';' || is_line_end(first)) {
    kind = Token::Kind::separator;
    ++offset_;
  } else if (is_letter(first)) {
    kind = Token::Kind::name;
    while (is_word_part(peek())) ++offset_;
  } else if (is_digit(first) || (first == '.' && is_digit(peek(1)))) {
    kind = Token::Kind::number;
    skip_number();
  } else if (first == '`' || first == '"' || first == '\'') {
    kind = first == '`' ? Token::Kind::quoted_name : Token::Kind::string;
    skip_quoted();
  } else {
    skip_symbol();
  }
  return {kind, source_.substr(start, offset_ - start), start};
}

void Tokenizer::skip_blanks() {
  while (true) {
    if (peek() == '#') offset_ = std::min(source_.find_first_of("\r\n", offset_), source_.size());
    if (peek() != ' ' && peek() != '\t' && !(is_line_end(peek()) && open_brackets_ > 0)) return;
    ++offset_;
  }
}

// Takes letters too, so that 2x is one bad number and not a product.
void Tokenizer::skip_number() {
  while (is_word_part(peek()) || peek() == '.') {
    const bool signed_exponent = (peek() == 'e' || peek() == 'E') && (peek(1) == '+' || peek(1) == '-');
    offset_ += signed_exponent ? 2 : 1;
  }
}

void Tokenizer::skip_quoted() {
  const char stops[] = {peek(), '\n', '\r', '\0'};
  const std::size_t end = source_.find_first_of(stops, offset_ + 1);
  if (end == std::string_view::npos || source_[end] != peek()) {
    throw InvalidArgument(located(source_, offset_, "this quote is not closed on its line"));
  }
  offset_ = end + 1;
}

void Tokenizer::skip_symbol() {
  for (const std::string_view symbol : kSymbols) {
    if (!source_.substr(offset_).starts_with(symbol)) continue;
    if (symbol == "(" || symbol == "[") ++open_brackets_;
    if (symbol == ")" || symbol == "]") --open_brackets_;
    offset_ += symbol.size();
    return;
  }
  const std::string shown = is_printable(peek()) ? std::string(1, peek()) : escaped(peek());
  throw InvalidArgument(located(source_, offset_, text("unexpected character '{}'", shown)));
}

Term Tokenizer::number_of(const Token& token) const {
  std::string digits(token.spelling);
  std::erase(digits, '_');
  if (std::all_of(digits.begin(), digits.end(), is_digit)) {
    if (const auto integer = to_number<std::int64_t>(digits)) return *integer;
  } else if (const auto real = to_number<double>(digits)) {
    return *real;
  }
  throw InvalidArgument(located(source_, token.offset,
                                text("'{:.40}' is not a number that int64 or f64 holds", token.spelling)));
}

std::string Tokenizer::text_of(const Token& token) const {
  if (token.kind == Token::Kind::name) return std::string(token.spelling);
  const std::string_view inner = token.spelling.substr(1, token.spelling.size() - 2);
  std::string plain;
  for (std::size_t at = 0; at < inner.size(); ++at) {
    std::optional<unsigned char> byte = inner[at];
    if (byte == '\\') {
      const bool is_escape = at + 3 < inner.size() && inner[at + 1] == 'x';
      byte = is_escape ? to_number<unsigned char>(inner.substr(at + 2, 2), 16) : std::nullopt;
      if (!byte) {
        throw InvalidArgument(
            located(source_, token.offset + 1 + at, "the only escape is \\x and two hexadecimal digits"));
      }
      at += 3;
    }
    plain.push_back(static_cast<char>(*byte));
  }
  return plain;
}

std::string located(std::string_view source, std::size_t offset, std::string_view message) {
  int line = 1;
  int column = 1;
  for (std::size_t at = source.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0; at < offset; ++at) {
    if (is_line_end(source[at])) {
      line += source.substr(at).starts_with("\r\n") ? 0 : 1;
      column = 1;
    } else if ((source[at] & 0xC0) != 0x80) {  // The later bytes of a UTF-8 character take no column.
      ++column;
    }
  }
  return text("line {}, column {}: {}", line, column, message);
}

std::optional<Term> reserved_word(std::string_view word) {
  if (word == "True" || word == "False") return word == "True";
  if (word == "None") return None();
  if (word == "inf") return std::numeric_limits<double>::infinity();
  if (word == "nan") return std::numeric_limits<double>::quiet_NaN();
  if (const auto dtype = dtype_named(word)) return *dtype;
  return std::nullopt;
}

std::string spell_name(std::string_view name) {
  const bool plain =
      !name.empty() && is_letter(name[0]) && std::all_of(name.begin(), name.end(), is_word_part);
  if (plain && name != "return" && !reserved_word(name)) return std::string(name);
  std::string quoted = "`";
  for (const char c : name)
    quoted += is_printable(c) && c != '`' && c != '\\' ? std::string(1, c) : escaped(c);
  return quoted + "`";
}

}  // namespace fusemm::ir
