// The best few elements along an axis.

#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "fusemm/value.hpp"
#include "ir/shapes.hpp"

namespace fusemm {

std::pair<Value, Value> topk(const Value& x, std::int64_t k, std::int64_t axis, bool largest) {
  if (k != 1) throw Unsupported(text("topk takes only k = 1, not {}", k));
  const Value position = largest ? argmax(x, {axis}, true) : argmin(x, {axis}, true);
  return {gather(x, axis, position), position};
}

}  // namespace fusemm
