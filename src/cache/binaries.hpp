// Compiled kernels, kept on disk. Any failure is a miss.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "cache/store.hpp"

namespace fusemm::cache {

/// It holds at most FUSEMM_CACHE_MB megabytes, 1,024 by default.
const DiskStore& binaries();

/// `key` is all that the binary depends on, of any length.
std::optional<std::string> find_binary(std::string_view key);
void store_binary(std::string_view key, std::string_view bytes);

}  // namespace fusemm::cache
