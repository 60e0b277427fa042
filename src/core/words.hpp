// Taking short text apart.
#pragma once

#include <charconv>
#include <optional>
#include <string_view>
#include <vector>

namespace fusemm {

/// What lies between any of the separators, empty parts too.
inline std::vector<std::string_view> split(std::string_view whole, std::string_view separators) {
  std::vector<std::string_view> parts;
  for (std::size_t end = 0; end != std::string_view::npos; whole.remove_prefix(end + 1)) {
    end = whole.find_first_of(separators);
    parts.push_back(whole.substr(0, end));
  }
  return parts;
}

/// Nothing, unless all of `word` is a number that T holds.
template <class T, class... Base>
std::optional<T> to_number(std::string_view word, Base... base) {
  T number{};
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number, base...);
  if (error != std::errc() || end != word.data() + word.size()) return std::nullopt;
  return number;
}

}  // namespace fusemm
