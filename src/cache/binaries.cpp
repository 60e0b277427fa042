// Where compiled kernels are kept.
#include "cache/store.hpp"
#include "core/environment.hpp"
#include "core/text.hpp"
#include "core/words.hpp"
#include "fusemm/error.hpp"

namespace fusemm::cache {
namespace {

std::int64_t max_binary_bytes() {
  const std::string given = environment("FUSEMM_CACHE_MB");
  const std::optional<std::uint32_t> megabytes = to_number<std::uint32_t>(given.empty() ? "1024" : given);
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
