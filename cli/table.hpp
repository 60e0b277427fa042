// CSV files, as spreadsheets save them.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fusemm::cli {

struct CsvTable {
  struct Row {
    int line = 0;
    std::vector<std::string> cells;  ///< One for each column.
  };

  std::vector<std::string> columns;
  std::vector<Row> rows;
  char decimal_mark = '.';

  /// Whatever the case of its name.
  [[nodiscard]] std::optional<std::size_t> find_column(std::string_view name) const;
  /// The cell, with a number such as "4,096" or "0,5" written as a program would.
  [[nodiscard]] std::string value(const Row& row, std::size_t column) const;
};

/// The first row names the columns. Takes commas, semicolons or tabs, any line ends, quotes, empty rows, and
/// UTF-8, or UTF-16 with its byte order mark. Throws an InvalidArgument that gives the line.
CsvTable parse_table(std::string_view bytes);

}  // namespace fusemm::cli
