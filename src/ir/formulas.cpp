#include "ir/formulas.hpp"

#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/shapes.hpp"

namespace fusemm::ir {

void require_floating(std::string_view function, const Value& x) {
  if (!is_floating(x.dtype()))
    throw InvalidArgument(
        text("{} takes a floating type, not {}: cast first", function, to_string(x.dtype())));
}

Value flat_at_zero(const Value& x) { return where(x == 0, 0, x); }

Value at_least_vector(const Value& x) { return reshape(x, with_rank(x.shape(), 1)); }

}  // namespace fusemm::ir
