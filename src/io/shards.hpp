#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>

#include "io/safetensors.hpp"

namespace fusemm::io {

/// The safetensors files of a folder, as one. Every error is an InvalidArgument.
class Shards {
 public:
  /// Throws if two files have one tensor, or if the folder lacks a file that its index names.
  explicit Shards(const std::string& folder);

  [[nodiscard]] const std::map<std::string, const Safetensors*>& holders() const { return holders_; }

  /// As its file spells it. Empty if there is no such tensor.
  [[nodiscard]] std::string type_of(const std::string& name) const;
  /// Powers of two of the type F8_E8M0 come as their bits.
  [[nodiscard]] std::optional<Array> find(const std::string& name) const;
  [[nodiscard]] Array read(const std::string& name) const;

 private:
  std::deque<Safetensors> files_;
  std::map<std::string, const Safetensors*> holders_;
};

}  // namespace fusemm::io
