// What a folder's config files say about its quantization.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "fusemm/tensor.hpp"
#include "io/json.hpp"

namespace fusemm::quantization {

/// Null if it is missing, or if `object` is null.
nlohmann::json member_of(const nlohmann::json& object, const std::string& name);

/// Anything but text stays as it is.
nlohmann::json in_lower_case(nlohmann::json value);

/// As io::integer_of(), with an error that names the setting.
std::int64_t integer_setting(const char* name, const nlohmann::json& value);

/// config.json, and the file that some tools keep their settings in.
class ModelConfig {
 public:
  /// The names that tools have had for one setting.
  using Spellings = std::initializer_list<const char*>;

  explicit ModelConfig(const std::string& folder);

  /// Empty if the model is not quantized.
  [[nodiscard]] const std::string& method() const { return method_; }
  [[nodiscard]] std::optional<DType> dtype() const { return dtype_; }
  /// A setting of the model itself, such as hidden_size. Null if it is missing.
  [[nodiscard]] nlohmann::json of_model(Spellings names) const;
  /// What Checkpoint::settings() gives.
  [[nodiscard]] std::map<std::string, std::string> flattened() const;

  /// A setting of the quantization, with text in lower case. Null if it is missing. Throws InvalidArgument if
  /// it is given twice, with different values.
  [[nodiscard]] nlohmann::json find(Spellings names) const;
  /// These two throw if it is missing.
  [[nodiscard]] nlohmann::json get(Spellings names) const;
  [[nodiscard]] std::int64_t integer(Spellings names) const;
  /// False if it is missing.
  [[nodiscard]] bool flag(Spellings names) const;

 private:
  struct FileSettings {
    std::string file;
    nlohmann::json settings;
  };

  void read_model(const std::string& folder);
  void read_tool_file(const std::string& folder, const char* file, const char* method);

  nlohmann::json model_;
  std::vector<FileSettings> files_;
  std::string method_;
  std::optional<DType> dtype_;
};

}  // namespace fusemm::quantization
