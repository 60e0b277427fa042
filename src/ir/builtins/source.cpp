// Tensors that are made from numbers.
#include "ir/builtins/table.hpp"
#include "ir/types.hpp"

namespace fusemm::ir {
namespace {

template <int number>
Outcome filled_with(Args a) {
  return full(a.dims(0), number, a.dtype(1, DType::f32));
}

Value full_like(Args a, const Value& number, int dtype) {
  return full(a.value(0).shape(), number, a.dtype(dtype, settled(a.value(0)).dtype()));
}

Outcome call_arange(Args a) {
  if (a.is<double>(0) || a.is<double>(1) || a.is<double>(2)) {
    const double first = a.real(0, 0);
    return arange(a.has(1) ? first : 0, a.real(1, first), a.real(2, 1), a.dtype(3, DType::f32));
  }
  const Value indices = a.has(1) ? arange(a.integer(0, 0), a.integer(1), a.integer(2, 1))
                                 : arange(0, a.integer(0), a.integer(2, 1));
  return cast(indices, a.dtype(3, DType::i64));
}

// clang-format off
constexpr Builtin kSourceTable[] = {
    {"arange", "start end|stop step dtype", call_arange},
    {"eye", "n m dtype", FUSEMM_BUILD(eye(a.integer(0), a.integer(1, a.integer(0)), a.dtype(2, DType::f32)))},
    {"full", "size|shape fill_value dtype", FUSEMM_BUILD(full(a.dims(0), a.value(1), a.dtype(2, settled(a.value(1)).dtype())))},
    {"zeros", "size|shape... * dtype", filled_with<0>},
    {"ones", "size|shape... * dtype", filled_with<1>},
    {"full_like", "input|a fill_value dtype", FUSEMM_BUILD(full_like(a, a.value(1), 2))},
    {"zeros_like", "input|a dtype", FUSEMM_BUILD(full_like(a, 0, 1))},
    {"ones_like", "input|a dtype", FUSEMM_BUILD(full_like(a, 1, 1))},
};
// clang-format on

}  // namespace

Builtins source_builtins() { return kSourceTable; }

}  // namespace fusemm::ir
