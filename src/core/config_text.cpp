#include "core/config_text.hpp"

#include <algorithm>
#include <vector>

#include "core/config_fields.hpp"
#include "core/text.hpp"
#include "core/words.hpp"
#include "fusemm/error.hpp"

namespace fusemm {
namespace {

void check_count(std::string_view name, int count) {
  const int least = name == "epilogue_stages" ? 0 : 1;
  if (count < least)
    throw InvalidArgument(text("config {} has {}: it must be at least {}", name, count, least));
}

void read_field(std::string_view /*name*/, std::string_view value, Mainloop& field) {
  field = parse_mainloop(value);
}

void read_field(std::string_view name, std::string_view value, bool& field) {
  constexpr std::array<std::string_view, 2> kFlags = {"no", "yes"};
  field = find_name(name, value, kFlags) == 1;
}

void read_field(std::string_view name, std::string_view value, int& field) {
  const std::optional<int> number = to_number<int>(value);
  if (!number) throw InvalidArgument(text("{} has '{}': it must be a whole number", name, value));
  field = *number;
}

template <std::size_t kCount>
void read_field(std::string_view name, std::string_view value, std::array<int, kCount>& field) {
  const std::vector<std::string_view> sizes = split(value, "x");
  if (sizes.size() != kCount) {
    throw InvalidArgument(text("{} is '{}': it must be {} numbers joined by x", name, value, kCount));
  }
  for (std::size_t index = 0; index < kCount; ++index) read_field(name, sizes[index], field[index]);
}

}  // namespace

void check_config(const Config& config) {
  for_each_config_field([&]<class Field>(std::string_view name, std::optional<Field> Config::*member) {
    if (!(config.*member)) return;
    const Field& field = *(config.*member);
    if constexpr (std::is_same_v<Field, int>) {
      check_count(name, field);
    } else if constexpr (std::is_class_v<Field>) {
      for (const int count : field) check_count(name, count);
    }
  });
}

Config parse_config(std::string_view fields) {
  Config config;
  for (const std::string_view field : split(fields, " ,")) {
    if (field.empty()) continue;
    const std::string_view given = field.substr(0, field.find('='));
    const std::string_view value = field.substr(std::min(given.size() + 1, field.size()));
    std::vector<std::string_view> names;
    for_each_config_field([&](std::string_view name, auto member) {
      names.push_back(name);
      if (name != given) return;
      if (config.*member) throw InvalidArgument(text("config {} is given twice", name));
      read_field(name, value, (config.*member).emplace());
    });
    find_name("config field", given, names);
  }
  check_config(config);
  return config;
}

void set_option(Options& options, std::string_view name, std::string_view value) {
  find_name("option", name, kOptionNames);
  if (name == "precision") options.precision = parse_precision(value);
  if (name == "strategy") options.strategy = parse_strategy(value);
  if (name == "level") read_field(name, value, options.level);
  if (name == "config") options.config = parse_config(value);
  if (name == "backend") options.backend = parse_backend(value);
  if (name == "platform") options.platform = value;
  if (name == "max_sms") read_field(name, value, options.max_sms);
  if (name == "chunk_rows") read_field(name, value, options.chunk_rows);
  if (name == "batch_invariant") read_field(name, value, options.batch_invariant);
  if (name == "rounds_intermediates") read_field(name, value, options.rounds_intermediates);
}

}  // namespace fusemm
