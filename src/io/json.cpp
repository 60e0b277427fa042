#include "io/json.hpp"

#include <set>
#include <utility>

#include "core/text.hpp"
#include "fusemm/error.hpp"

namespace fusemm::io {
namespace {

/// The library would keep the last of two equal names, and it copies values by recursion. A callback of
/// parse() could check both, but takes time quadratic in the number of a file's tensors.
class JsonChecker {
 public:
  static bool null() { return true; }
  static bool boolean(bool /*flag*/) { return true; }
  static bool number_integer(std::int64_t /*number*/) { return true; }
  static bool number_unsigned(std::uint64_t /*number*/) { return true; }
  static bool number_float(double /*number*/, const std::string& /*source*/) { return true; }
  static bool string(const std::string& /*string*/) { return true; }
  static bool binary(const nlohmann::json::binary_t& /*bytes*/) { return true; }
  bool start_array(std::size_t size) { return start_object(size); }
  bool end_array() { return end_object(); }

  bool start_object(std::size_t /*size*/) {
    constexpr std::size_t kMaxLevels = 32;
    if (names_.size() == kMaxLevels) throw InvalidArgument(text("JSON is nested past {} levels", kMaxLevels));
    names_.emplace_back();
    return true;
  }

  bool key(const std::string& name) {
    if (names_.back().insert(name).second) return true;
    throw InvalidArgument(text("the name '{}' occurs twice", printable(name)));
  }

  bool end_object() {
    names_.pop_back();
    return true;
  }

  static bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                          const nlohmann::json::exception& error) {
    refuse_json(error);
  }

 private:
  std::vector<std::set<std::string>> names_;  ///< For each level that is open.
};

}  // namespace

nlohmann::json parse_json(std::string_view source) {
  // The parser would take a zero byte for the end.
  if (source.find('\0') != std::string_view::npos) throw InvalidArgument("JSON cannot hold a zero byte");
  JsonChecker checker;
  nlohmann::json::sax_parse(source, &checker);
  return nlohmann::json::parse(source);
}

std::int64_t integer_of(const nlohmann::json& value) {
  const bool fits = value.is_number_unsigned() ? std::in_range<std::int64_t>(value.get<std::uint64_t>())
                                               : value.is_number_integer();
  if (fits) return value.get<std::int64_t>();
  throw InvalidArgument(
      text("type must be int64, but is {}", value.is_number() ? value.dump() : value.type_name()));
}

std::vector<std::int64_t> integers_of(const nlohmann::json& list) {
  std::vector<std::int64_t> integers;
  for (const auto& item : list.get<nlohmann::json::array_t>()) integers.push_back(integer_of(item));
  return integers;
}

void refuse_json(const nlohmann::json::exception& error) {
  const std::string_view message = error.what();  // It starts with the library's code, in brackets.
  throw InvalidArgument(printable(message.substr(message.find(' ') + 1, 300)));
}

}  // namespace fusemm::io
