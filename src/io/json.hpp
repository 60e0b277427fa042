// nlohmann/json, with the checks that files from elsewhere need. It is slow to compile: include this only in
// the sources that read or write JSON.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "core/naming.hpp"

namespace fusemm::io {

/// Throws InvalidArgument, also for repeated names and deep nesting.
nlohmann::json parse_json(std::string_view source);

/// Throws InvalidArgument where get<std::int64_t>() would truncate or wrap.
std::int64_t integer_of(const nlohmann::json& value);
std::vector<std::int64_t> integers_of(const nlohmann::json& list);

[[noreturn]] void refuse_json(const nlohmann::json::exception& error);

/// Runs `work`. A missing member, a value of another type or text that is not UTF-8 is an InvalidArgument.
template <class Work>
auto with_json_errors(Work work) {
  try {
    return work();
  } catch (const nlohmann::json::exception& error) {
    refuse_json(error);
  }
}

/// The same, with `prefix` before any refusal.
template <class Work>
auto naming_json(const std::string& prefix, Work work) {
  return naming([&] { return prefix; }, [&] { return with_json_errors(work); });
}

}  // namespace fusemm::io
