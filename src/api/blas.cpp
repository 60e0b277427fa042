// matmul and addmm: ready-made functions, kept for each set of options.
#include "api/cache.hpp"
#include "core/config_fields.hpp"
#include "core/dtype.hpp"
#include "fusemm/function.hpp"

namespace fusemm {
namespace {

/// Takes a, b, alpha, beta and c, or the first few of them, and the output's type.
using Formula = Value (*)(std::span<const Value>, DType);

/// A scalar times an int32 product is f32, which has fewer bits than an integer or f64 output.
Value factor(const Value& scalar, DType out) {
  return is_integer(out) || out == DType::f64 ? cast(scalar, DType::f64) : scalar;
}

Value plain_product(std::span<const Value> x, DType /*out*/) { return matmul(x[0], x[1]); }
Value scaled_product(std::span<const Value> x, DType out) { return factor(x[2], out) * matmul(x[0], x[1]); }
Value updated_product(std::span<const Value> x, DType out) {
  return addmm(x[4], x[0], x[1], factor(x[2], out), factor(x[3], out));
}

void add_options(api::Key& key, const Options& options) {
  key.add(static_cast<int>(options.precision));
  key.add(options.strategy ? static_cast<int>(*options.strategy) : -1);
  key.add(options.level);
  key.add(options.max_sms);
  key.add(options.chunk_rows);
  key.add(options.batch_invariant ? 1 : 0);
  key.add(options.rounds_intermediates ? 1 : 0);
  key.add(static_cast<int>(options.backend));
  for_each_config_field([&]<class Field>(std::string_view /*name*/, std::optional<Field> Config::*member) {
    const std::optional<Field>& field = options.config.*member;
    key.add(field ? 1 : 0);
    if (!field) return;
    if constexpr (std::is_class_v<Field>) {
      for (const int count : *field) key.add(count);
    } else {
      key.add(static_cast<int>(*field));
    }
  });
  key.add(options.config.tiling ? to_string(*options.config.tiling) : std::string());
  key.add(options.platform);
}

/// The number of arguments tells the formulas apart.
void run_formula(Formula formula, List<Argument> arguments, const TensorView& out, const Options& options,
                 const CallOptions& call) {
  // Never destroyed: at exit, a GPU's driver may be gone before its kernels are.
  static const auto* const functions = new api::Cache<Function>(64);

  api::Key key;
  key.add(static_cast<std::int64_t>(arguments.size()));
  key.add(static_cast<int>(out.dtype));
  add_options(key, options);
  const auto function = functions->get(key, [&] {
    std::vector<std::string> names = {"a", "b", "alpha", "beta", "c"};
    names.resize(arguments.size());
    auto body = [formula, dtype = out.dtype](std::span<const Value> values) {
      const Value result = formula(values, dtype);
      return std::vector<Value>{result.dtype() == dtype ? result : cast(result, dtype)};
    };
    return std::make_shared<const Function>(std::move(names), std::move(body), options);
  });
  (*function)(arguments, {out}, call);
}

}  // namespace

void matmul(const Argument& a, const Argument& b, const TensorView& out, const Options& options,
            const CallOptions& call) {
  run_formula(plain_product, {a, b}, out, options, call);
}

void addmm(const TensorView& c, const Argument& a, const Argument& b, const TensorView& out, double alpha,
           double beta, const Options& options, const CallOptions& call) {
  if (beta == 0) return run_formula(scaled_product, {a, b, alpha}, out, options, call);
  run_formula(updated_product, {a, b, alpha, beta, c}, out, options, call);
}

void matmul(const TensorView& a, const TensorView& b, const TensorView& out, const Options& options,
            const CallOptions& call) {
  matmul(Argument(a), Argument(b), out, options, call);
}

void addmm(const TensorView& c, const TensorView& a, const TensorView& b, const TensorView& out, double alpha,
           double beta, const Options& options, const CallOptions& call) {
  addmm(c, Argument(a), Argument(b), out, alpha, beta, options, call);
}

}  // namespace fusemm
