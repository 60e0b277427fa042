#include "table.hpp"

#include <iconv.h>

#include <algorithm>
#include <cctype>
#include <cstdint>

#include "core/text.hpp"
#include "core/words.hpp"
#include "fusemm/error.hpp"

namespace fusemm::cli {
namespace {

std::string from_utf16(std::string bytes) {
  std::string utf8(2 * bytes.size(), '\0');
  char* in = bytes.data();
  char* out = utf8.data();
  std::size_t in_left = bytes.size();
  std::size_t out_left = utf8.size();
  auto* const converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<std::intptr_t>(converter) == -1)
    throw Unsupported("this system's iconv cannot read UTF-16");
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  if (in_left > 0) throw InvalidArgument(text("its UTF-16 is damaged at byte {}", bytes.size() - in_left));
  utf8.resize(utf8.size() - out_left);
  return utf8;
}

/// A file is UTF-8 unless its byte order mark says that it is UTF-16.
std::string to_utf8(std::string_view bytes) {
  if (bytes.starts_with("\xef\xbb\xbf")) bytes.remove_prefix(3);
  const bool is_utf16 = bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff");
  std::string utf8 = is_utf16 ? from_utf16(std::string(bytes)) : std::string(bytes);
  if (utf8.find('\0') == std::string::npos) return utf8;
  throw InvalidArgument(
      "it is not text in UTF-8, or in UTF-16 with a byte order mark: save it as CSV in UTF-8");
}

std::string trimmed(std::string_view cell) {
  cell.remove_prefix(std::min(cell.find_first_not_of(" \t"), cell.size()));
  return std::string(cell.substr(0, cell.find_last_not_of(" \t") + 1));
}

char find_separator(std::string_view source) {
  bool is_quoted = false;
  for (const char letter : source) {
    is_quoted ^= letter == '"';
    if (!is_quoted && (letter == ',' || letter == ';' || letter == '\t')) return letter;
  }
  return ',';
}

/// Those that are not empty.
std::vector<CsvTable::Row> split_rows(const std::string& source, char separator) {
  std::vector<CsvTable::Row> rows;
  CsvTable::Row row{.line = 1};
  std::string cell;
  int line = 1;
  bool is_quoted = false;
  for (std::size_t at = 0; at <= source.size(); ++at) {
    const char letter = at < source.size() ? source[at] : '\n';
    if (letter == '\r' && source[at + 1] == '\n') continue;
    const bool ends_line = letter == '\n' || letter == '\r';
    line += ends_line ? 1 : 0;
    if (letter == '"' && is_quoted && source[at + 1] == '"') {
      cell += source[++at];
    } else if (letter == '"' && (is_quoted || trimmed(cell).empty())) {
      is_quoted = !is_quoted;
    } else if (is_quoted || (letter != separator && !ends_line)) {
      cell += letter;
    } else {
      row.cells.push_back(trimmed(cell));
      cell.clear();
      if (!ends_line) continue;
      while (!row.cells.empty() && row.cells.back().empty()) row.cells.pop_back();
      if (!row.cells.empty()) rows.push_back(row);
      row = {.line = line};
    }
  }
  if (is_quoted) throw InvalidArgument(text("line {}: a quote is never closed", row.line));
  return rows;
}

bool is_digits(std::string_view word) {
  return !word.empty() && word.find_first_not_of("0123456789") == std::string_view::npos;
}

/// The digits of a whole number that may be grouped in threes.
std::optional<std::string> ungrouped(std::string whole, char decimal_mark) {
  for (const std::string_view space : {"\xc2\xa0", "\xe2\x80\xaf"}) {
    for (std::size_t at = 0; (at = whole.find(space)) != std::string::npos;)
      whole.replace(at, space.size(), " ");
  }
  const std::vector<std::string_view> groups = split(whole, decimal_mark == '.' ? ", '" : ". '");
  for (std::size_t index = 0; index < groups.size(); ++index) {
    if (!is_digits(groups[index]) || (index > 0 && (groups[index].size() != 3 || groups[0].starts_with('0'))))
      return std::nullopt;
  }
  return join(groups, "");
}

}  // namespace

std::optional<std::size_t> CsvTable::find_column(std::string_view name) const {
  const auto is_alike = [](unsigned char a, unsigned char b) { return std::tolower(a) == std::tolower(b); };
  std::optional<std::size_t> found;
  for (std::size_t index = 0; index < columns.size() && !name.empty(); ++index) {
    if (!std::equal(name.begin(), name.end(), columns[index].begin(), columns[index].end(), is_alike))
      continue;
    if (found) throw InvalidArgument(text("two columns are named '{}'", printable(name)));
    found = index;
  }
  return found;
}

std::string CsvTable::value(const Row& row, std::size_t column) const {
  const std::string& cell = row.cells[column];
  const std::size_t sign = cell.starts_with('-') ? 1 : 0;
  const std::size_t mark = std::min(cell.find(decimal_mark), cell.size());
  const std::optional<std::string> whole = ungrouped(cell.substr(sign, mark - sign), decimal_mark);
  if (!whole) return cell;
  const std::string fraction = cell.substr(std::min(mark + 1, cell.size()));
  // 32.000 is 32000 in some countries, so it must not pass for the size 32.
  const bool is_whole = fraction.find_first_not_of('0') == std::string::npos && fraction.size() != 3;
  return cell.substr(0, sign) + *whole + (is_whole ? "" : "." + fraction);
}

CsvTable parse_table(std::string_view bytes) {
  const std::string source = to_utf8(bytes);
  const char separator = find_separator(source);
  // Where semicolons part the cells, it is because commas are in the numbers.
  CsvTable table{.rows = split_rows(source, separator), .decimal_mark = separator == ';' ? ',' : '.'};
  if (!table.rows.empty() && table.rows[0].cells == std::vector<std::string>{"sep="})
    table.rows.erase(table.rows.begin());
  if (table.rows.size() < 2)
    throw InvalidArgument("it needs a row of column names, and then a row for each problem");
  table.columns = table.rows[0].cells;
  const int header_line = table.rows[0].line;
  table.rows.erase(table.rows.begin());
  for (CsvTable::Row& row : table.rows) {
    if (row.cells.size() > table.columns.size()) {
      throw InvalidArgument(text("line {} has {} cells, but line {}, which must name the columns, has {}",
                                 row.line, row.cells.size(), header_line, table.columns.size()));
    }
    row.cells.resize(table.columns.size());
  }
  return table;
}

}  // namespace fusemm::cli
