// Formatting for messages and generated code.
#pragma once

#include <fmt/core.h>

#include <span>
#include <string>
#include <string_view>

namespace fusemm {

std::string format_packed(fmt::string_view pattern, fmt::format_args arguments);

/// fmt::format, with its machinery compiled once for the whole library.
template <class... Args>
std::string text(fmt::format_string<const Args&...> pattern, const Args&... arguments) {
  return format_packed(pattern, fmt::make_format_args(arguments...));
}

/// `spell` of every item, with `separator` between them.
template <class Range, class Spell>
std::string join(const Range& items, std::string_view separator, Spell spell) {
  std::string joined;
  std::string_view gap;
  for (const auto& item : items) {
    joined.append(gap).append(spell(item));
    gap = separator;
  }
  return joined;
}

template <class Range>
std::string join(const Range& items, std::string_view separator) {
  return join(items, separator, [](const auto& item) { return text("{}", item); });
}

/// The bytes, with those that are not printable ASCII as \xNN: for messages that quote a file.
std::string printable(std::string_view bytes);

/// The position of `name` among `known`. Throws an InvalidArgument that names `what` and lists them.
int find_name(std::string_view what, std::string_view name, std::span<const std::string_view> known);

}  // namespace fusemm
