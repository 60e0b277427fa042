#pragma once

#include <cerrno>
#include <cstdio>
#include <string>
#include <string_view>
#include <system_error>

#include "core/files.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"

namespace fusemm::cli {

/// To standard output, at once. Throws if that fails, so that a full disk is not taken for success.
inline void print(std::string_view lines) {
  if (std::fwrite(lines.data(), 1, lines.size(), stdout) == lines.size() && std::fflush(stdout) == 0) return;
  throw Error(text("cannot write to standard output: {}", std::generic_category().message(errno)));
}

}  // namespace fusemm::cli
