#include "core/text.hpp"

#include <algorithm>

#include "fusemm/error.hpp"

namespace fusemm {

std::string format_packed(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

std::string printable(std::string_view bytes) {
  return join(bytes, "", [](char byte) {
    return byte >= ' ' && byte <= '~' ? std::string(1, byte) : text("\\x{:02x}", byte & 0xff);
  });
}

int find_name(std::string_view what, std::string_view name, std::span<const std::string_view> known) {
  const auto found = std::find(known.begin(), known.end(), name);
  if (found == known.end()) {
    throw InvalidArgument(text("unknown {} '{}': the known ones are {}", what, name, join(known, ", ")));
  }
  return static_cast<int>(found - known.begin());
}

}  // namespace fusemm
