#pragma once

#include <optional>
#include <string_view>

#include "core/files.hpp"

namespace fusemm::cache {

/// Lets one thread or process at a time make what belongs under a key, so that the others can find it ready:
/// look, claim, look again, and only then make it. A claim ends with its owner, even one that is killed.
///
/// It only saves work. Where the cache has no locks, or after a long wait, it holds nothing.
class Claim {
 public:
  /// Throws Interrupted if that ends the wait.
  explicit Claim(std::string_view key);
  ~Claim();
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;

 private:
  std::optional<File> file_;
};

}  // namespace fusemm::cache
