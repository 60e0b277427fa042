#pragma once

#include "core/text.hpp"
#include "fusemm/error.hpp"

namespace fusemm::model {

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(fmt::format_string<const Args&...> pattern,
                                                 const Args&... arguments) {
  throw LaunchError(text(pattern, arguments...));
}

template <class... Args>
void require(bool holds, fmt::format_string<const Args&...> pattern, const Args&... arguments) {
  if (!holds) fail(pattern, arguments...);
}

/// Runs `action`, and puts `place` before the message of any fault in it.
template <class Action>
void within(std::string_view place, Action action) {
  try {
    action();
  } catch (const LaunchError& error) {
    fail("{}: {}", place, error.what());
  }
}

}  // namespace fusemm::model
