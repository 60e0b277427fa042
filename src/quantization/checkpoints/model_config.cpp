#include "quantization/checkpoints/model_config.hpp"

#include <cctype>
#include <filesystem>

#include "core/files.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/arguments.hpp"

namespace fusemm::quantization {
namespace {

using nlohmann::json;

/// Python writes Infinity and NaN, which are not JSON. No setting that we read has them, so they become null.
std::string without_nonfinite_numbers(std::string_view source) {
  std::string strict;
  bool is_in_string = false;
  while (!source.empty()) {
    for (const std::string_view word : {"-Infinity", "Infinity", "NaN"}) {
      if (is_in_string || !source.starts_with(word)) continue;
      strict += "null";
      source.remove_prefix(word.size());
    }
    const std::string_view next = source.substr(0, source.starts_with('\\') ? 2 : 1);
    if (next == "\"") is_in_string = !is_in_string;
    strict += next;
    source.remove_prefix(next.size());
  }
  return strict;
}

/// Null if there is no such file.
json read_config_file(const std::filesystem::path& path) {
  std::error_code error;
  if (!exists(symlink_status(path, error))) return {};
  return io::parse_json(without_nonfinite_numbers(read_file(path))).get<json::object_t>();
}

/// Early releases of two tools named none.
std::string method_of(const json& settings) {
  if (const json named = member_of(settings, "quant_method"); !named.is_null()) return in_lower_case(named);
  if (settings.contains("quant_algo")) return "modelopt";
  return settings.contains("config_groups") ? "compressed-tensors" : "";
}

void add_settings(const json& object, const std::string& prefix, std::map<std::string, std::string>& found) {
  for (const auto& member : object.items()) {
    const json& value = member.value();
    if (value.is_object()) {
      add_settings(value, prefix + member.key() + ".", found);
    } else if (!value.is_null()) {
      found.emplace(prefix + member.key(), value.is_string() ? value.get<std::string>() : value.dump());
    }
  }
}

}  // namespace

json member_of(const json& object, const std::string& name) {
  return object.is_null() ? json() : object.value(name, json());
}

json in_lower_case(json value) {
  if (!value.is_string()) return value;
  for (char& letter : value.get_ref<std::string&>())
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return value;
}

std::int64_t integer_setting(const char* name, const json& value) {
  return naming([&] { return text("for {}, ", name); }, [&] { return io::integer_of(value); });
}

ModelConfig::ModelConfig(const std::string& folder) {
  io::naming_json("in config.json, ", [&] { read_model(folder); });
  for (const auto& tool : {std::pair("quantize_config.json", "gptq"), std::pair("quant_config.json", "awq"),
                           std::pair("hf_quant_config.json", "modelopt")}) {
    if (!method_.empty() && method_ != tool.second) continue;
    io::naming_json(text("in {}, ", tool.first), [&] { read_tool_file(folder, tool.first, tool.second); });
  }
  if (method_.empty() && !files_.empty()) throw Unsupported("its quantization_config names no quant_method");
}

void ModelConfig::read_model(const std::string& folder) {
  model_ = read_config_file(std::filesystem::path(folder) / "config.json");
  if (const json name = of_model({"dtype", "torch_dtype"}); name.is_string()) {
    const std::optional<DType> named = ir::dtype_named(name.get<std::string>());
    if (named >= DType::f16) dtype_ = named;
  }
  const json settings = of_model({"quantization_config", "compression_config"});
  if (settings.empty()) return;
  method_ = method_of(settings);
  files_.push_back({"config.json", settings});
}

void ModelConfig::read_tool_file(const std::string& folder, const char* file, const char* method) {
  const json whole = read_config_file(std::filesystem::path(folder) / file);
  if (whole.is_null()) return;
  const json settings = whole.value("quantization", whole);
  const std::string named = method_of(settings);
  if (method_.empty()) method_ = named.empty() ? method : named;
  files_.push_back({file, settings});
}

json ModelConfig::of_model(Spellings names) const {
  // A model of several parts keeps the settings of its language model apart.
  for (const char* holder : {"", "/text_config"}) {
    for (const char* name : names) {
      const json::json_pointer place(text("{}/{}", holder, name));
      if (model_.contains(place) && !model_[place].is_null()) return model_[place];
    }
  }
  return {};
}

std::map<std::string, std::string> ModelConfig::flattened() const {
  std::map<std::string, std::string> found;
  add_settings(model_, "", found);
  return found;
}

json ModelConfig::find(Spellings names) const {
  json found;
  std::string first;
  for (const FileSettings& file : files_) {
    for (const char* name : names) {
      json value = in_lower_case(member_of(file.settings, name));
      if (value.is_structured() && found.is_null()) return value;
      if (value.is_null() || value == found) continue;
      const std::string stated = text("{} is {} in {}", name, printable(value.dump()), file.file);
      if (!found.is_null()) throw InvalidArgument(text("{}, but {}", first, stated));
      found = value;
      first = stated;
    }
  }
  return found;
}

json ModelConfig::get(Spellings names) const {
  if (json found = find(names); !found.is_null()) return found;
  throw InvalidArgument(text("{} is missing", *names.begin()));
}

std::int64_t ModelConfig::integer(Spellings names) const {
  return integer_setting(*names.begin(), get(names));
}

bool ModelConfig::flag(Spellings names) const {
  const json value = find(names);
  return io::naming_json(text("for {}, ", *names.begin()),
                         [&] { return !value.is_null() && value.get<bool>(); });
}

}  // namespace fusemm::quantization
