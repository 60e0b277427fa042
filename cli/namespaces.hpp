#pragma once

#include <string_view>

namespace fusemm::cli {

/// Throws InvalidArgument unless a header can declare this namespace, as in "my::tiles", beside the standard
/// ones.
void check_namespace(std::string_view name);

}  // namespace fusemm::cli
