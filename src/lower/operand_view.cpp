#include "lower/operand_view.hpp"

#include <utility>

#include "lower/coded_operand.hpp"
#include "lower/digits.hpp"

namespace fusemm::lower {
namespace {

Operand computed_operand(const OperandView& view, const IndexMap& starts) {
  const ComputedCodes& codes = view.computed.value();
  Decoding decoding{codes.type, view.dtype, codes.group};
  if (codes.scales) {
    const std::int64_t k = extent_of(view.k);
    IndexMap table = with_pitch(starts, k, 1);
    table.column = normalized({{k / codes.group, codes.pitch}});
    decoding.scales = {{*codes.scales, DType::f32, table}};
  }
  return {{{view.buffer, DType::u8, starts}}, decoding};
}

}  // namespace

Operand make_operand(const OperandView& view, IndexMap starts, IndexMap index_starts) {
  starts.column = view.k;
  if (!view.groups.empty()) starts.batch = view.groups;
  if (view.computed) return computed_operand(view, starts);
  if (view.form == nullptr) {
    Access panel{view.buffer, view.dtype, std::move(starts)};
    if (view.lookup) {
      index_starts.column = view.lookup->k;
      panel.lookup.emplace(view.lookup->lookup).index.map = std::move(index_starts);
    }
    return {{panel}};
  }
  return coded_operand(view.buffer, view.dtype, *view.form, starts, view.is_grouped);
}

}  // namespace fusemm::lower
