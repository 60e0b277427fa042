// An access's elements in checked memory, as step.hpp defines them.
#pragma once

#include <optional>

#include "core/convert.hpp"
#include "target/model/memory.hpp"

namespace fusemm::model {

struct Coordinates {
  std::int64_t batch = 0;
  std::int64_t row = 0;
  std::int64_t column = 0;
};

/// Nothing, if a store skips the element. The access's lookup is not a `list`.
std::optional<std::int64_t> offset_at(GlobalMemory& memory, const lower::Access& access, Coordinates at);

Element load_at(GlobalMemory& memory, const lower::Access& access, Coordinates at);

/// Lets the step's next kernel write once more to the elements that it is meant to overwrite. With `all`,
/// that is every element that it writes.
void reopen_outputs(const lower::Step& step, GlobalMemory& memory, bool all = false);

}  // namespace fusemm::model
