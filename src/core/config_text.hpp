// Options from text, for the command line, C and tuning records.
#pragma once

#include <array>
#include <string_view>

#include "fusemm/options.hpp"

namespace fusemm {

inline constexpr std::array<std::string_view, 10> kOptionNames = {
    "precision", "strategy", "level",           "config",     "backend",
    "platform",  "max_sms",  "batch_invariant", "chunk_rows", "rounds_intermediates"};

/// Throws InvalidArgument for a count that is never right.
void check_config(const Config& config);

/// Reads what to_string() writes, with spaces or commas between the fields. Throws InvalidArgument.
Config parse_config(std::string_view fields);

/// Sets the option of that name. Throws InvalidArgument.
void set_option(Options& options, std::string_view name, std::string_view value);

}  // namespace fusemm
