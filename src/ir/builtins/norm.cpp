// Normalisations, norms and distances.
#include <limits>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/builder.hpp"
#include "ir/builtins/table.hpp"
#include "ir/shapes.hpp"
#include "ir/types.hpp"

namespace fusemm::ir {
namespace {

Outcome call_softmin(Args a) {
  const Value negated = -a.value(0);
  return softmax(a.has(2) ? cast(negated, a.dtype(2)) : negated, a.integer(1));
}

Dims normalized_axes(Args a) {
  const Dims shape = a.value(0).shape();
  const Dims sizes = a.dims(1);
  const int first = shape.size() - sizes.size();
  if (sizes.empty() || first < 0 || spliced(shape, 0, first) != sizes) {
    throw InvalidArgument(
        text("normalized_shape {} must be the last sizes of shape {}", to_string(sizes), to_string(shape)));
  }
  return spliced(all_axes(shape.size()), 0, first);
}

Outcome call_rms_norm(Args a) {
  const Value x = floating(a.value(0));
  const double epsilon = x.dtype() == DType::f64 ? std::numeric_limits<double>::epsilon()
                                                 : std::numeric_limits<float>::epsilon();
  return promote(rms_norm(x, normalized_axes(a), a.value(3, epsilon)) * a.value(2, 1), x.dtype());
}

Outcome call_layer_norm(Args a) {
  const Value x = floating(a.value(0));
  const Value scaled = layer_norm(x, normalized_axes(a), a.value(4, 1e-5)) * a.value(2, 1);
  return promote(a.has(3) ? scaled + a.value(3) : scaled, x.dtype());
}

Outcome call_group_norm(Args a) {
  const Value x = floating(a.value(0));
  const std::int64_t groups = a.integer(1);
  if (x.rank() < 2 || groups < 1 || x.size(1) % groups != 0) {
    throw InvalidArgument(
        text("group_norm: axis 1 of shape {} must divide into {} groups", to_string(x.shape()), groups));
  }
  const auto by_channel = [&](int index) {
    if (a.value(index).shape() != Dims{x.size(1)}) {
      throw InvalidArgument(text("group_norm: a weight or bias of shape {} must be a vector of {}",
                                 to_string(a.value(index).shape()), x.size(1)));
    }
    return reshape(a.value(index), spliced(with_rank({}, x.rank()), 1, 1, {x.size(1)}));
  };
  const Value grouped = flatten(unflatten(x, 1, {groups, x.size(1) / groups}), 2);
  const Value wide = promote(grouped, register_type(x.dtype()));
  Value result = reshape(layer_norm(wide, {2}, a.value(4, 1e-5)), x.shape());
  if (a.has(2)) result = result * by_channel(2);
  return promote(a.has(3) ? result + by_channel(3) : result, x.dtype());
}

constexpr std::string_view kNorm = "input|x|A ord dim|axis keepdim|keepdims * dtype";

Value norm_over_axes(Args a, double p) { return vector_norm(operand_as(a, 4), p, a.axes(2), a.flag(3)); }

/// Of the norms of matrices, only this one is that of their elements as a vector.
Value frobenius_norm(Args a, const Dims& axes) {
  if (a.has(1) && !(a.is<std::string>(1) && a.word(1) == "fro"))
    throw Unsupported("of the norms of a matrix, only 'fro' is in the language: see vector_norm for others");
  if (axes.size() > 2) throw InvalidArgument(text("the norm 'fro' takes two axes, not {}", to_string(axes)));
  return vector_norm(operand_as(a, 4), 2, axes, a.flag(3));
}

Outcome call_norm(Args a) {
  return a.is<std::string>(1) ? frobenius_norm(a, a.axes(2)) : norm_over_axes(a, a.real(1, 2));
}

Outcome call_linalg_norm(Args a) {
  if (!a.has(1) && !a.has(2)) return norm_over_axes(a, 2);
  const Dims axes = a.has(2) ? a.axes(2) : all_axes(a.value(0).rank());
  if (axes.size() == 1) return norm_over_axes(a, a.real(1, 2));
  if (axes.size() == 2) return frobenius_norm(a, axes);
  throw InvalidArgument(text("this norm takes one axis or two, not {}", to_string(axes)));
}

Outcome call_matrix_norm(Args a) {
  const Dims axes = a.has(2) ? a.axes(2) : Dims{-2, -1};
  if (axes.size() != 2) throw InvalidArgument(text("matrix_norm takes two axes, not {}", to_string(axes)));
  return frobenius_norm(a, axes);
}

Outcome call_cdist(Args a) {
  constexpr std::string_view kMethods[] = {"use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist",
                                           "donot_use_mm_for_euclid_dist"};
  const int method = a.has(3) ? find_name("compute_mode", a.word(3), kMethods) : 0;
  return cdist(a.value(0), a.value(1), a.real(2, 2), static_cast<DistanceMethod>(method));
}

constexpr std::string_view kSoftmax = "input|x dim|axis dtype";

// clang-format off
constexpr Builtin kNormTable[] = {
    {"softmax", kSoftmax, FUSEMM_BUILD(softmax(operand_as(a, 2), a.integer(1)))},
    {"log_softmax", kSoftmax, FUSEMM_BUILD(log_softmax(operand_as(a, 2), a.integer(1)))},
    {"softmin", kSoftmax, call_softmin},
    {"rms_norm", "input|x normalized_shape weight eps", call_rms_norm},
    {"layer_norm", "input|x normalized_shape weight bias eps", call_layer_norm},
    {"group_norm", "input|x num_groups weight bias eps cudnn_enabled", call_group_norm},
    {"normalize", "input|x p dim|axis eps",
     FUSEMM_BUILD(normalize(a.value(0), a.has(2) ? a.axes(2) : Dims{1}, a.real(1, 2), a.value(3, 1e-12)))},
    {"vector_norm", kNorm, FUSEMM_BUILD(norm_over_axes(a, a.real(1, 2)))},
    {"norm", "input|x p dim|axis keepdim|keepdims * dtype", call_norm},
    {"linalg_norm", kNorm, call_linalg_norm},
    {"matrix_norm", kNorm, call_matrix_norm},
    {"dist", "input other p", FUSEMM_BUILD(vector_norm(a.value(0) - a.value(1), a.real(2, 2)))},
    {"pairwise_distance", "x1 x2 p eps keepdim",
     FUSEMM_BUILD(vector_norm(a.value(0) - a.value(1) + a.value(3, 1e-6), a.real(2, 2), {-1}, a.flag(4)))},
    {"cosine_similarity", "x1 x2 dim|axis eps",
     FUSEMM_BUILD(cosine_similarity(a.value(0), a.value(1), a.integer(2, 1), a.value(3, 1e-8)))},
    {"cdist", "x1 x2 p compute_mode", call_cdist},
};
// clang-format on

}  // namespace

Builtins norm_builtins() { return kNormTable; }

}  // namespace fusemm::ir
