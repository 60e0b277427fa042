#include "cache/binaries.hpp"

#include <cstdlib>

#include "core/text.hpp"
#include "core/words.hpp"
#include "fusemm/error.hpp"

namespace fusemm::cache {
namespace {

std::int64_t max_binary_bytes() {
  const char* value = std::getenv("FUSEMM_CACHE_MB");
  const std::string_view given = value != nullptr && *value != '\0' ? value : "1024";
  const std::optional<std::uint32_t> megabytes = to_number<std::uint32_t>(given);
  if (!megabytes) {
    throw InvalidArgument(text("FUSEMM_CACHE_MB is '{}', but it must be a whole number of megabytes", given));
  }
  return std::int64_t{*megabytes} << 20;
}

}  // namespace

const DiskStore& binaries() {
  static const auto* const store =
      new DiskStore(root().empty() ? "" : root() + "/binaries", max_binary_bytes());
  return *store;
}

}  // namespace fusemm::cache
