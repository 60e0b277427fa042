#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "io/safetensors.hpp"

namespace fusemm::io {

/// The safetensors files of a folder, as one: those that its index names, or all if it has none.
class Shards {
 public:
  /// Throws InvalidArgument if a file is missing or damaged, or if two have one tensor.
  explicit Shards(const std::string& folder);

  /// Sorted.
  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] bool contains(const std::string& name) const { return holders_.contains(name); }
  /// Whether there is such a tensor, in a floating-point type of 16 bits or more.
  [[nodiscard]] bool is_wide_float(const std::string& name) const;

  /// A view with no address. Powers of two of the type F8_E8M0 come as their bits.
  [[nodiscard]] TensorView describe(const std::string& name) const;
  [[nodiscard]] Array read(const std::string& name) const;
  /// `memory` has room for what describe() gives.
  void read_into(const std::string& name, void* memory) const;

 private:
  [[nodiscard]] const Safetensors& holder(const std::string& name) const;

  std::deque<Safetensors> files_;
  std::map<std::string, const Safetensors*> holders_;
};

}  // namespace fusemm::io
