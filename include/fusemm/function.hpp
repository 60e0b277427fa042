// Functions that run as fused kernels.
#pragma once

#include <cstddef>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "fusemm/options.hpp"
#include "fusemm/plan.hpp"
#include "fusemm/tensor.hpp"
#include "fusemm/value.hpp"

// The library's own types, which are not exported.
namespace fusemm {
struct QuantizedForm;
namespace api {
class BoundCall;
}
namespace cuda {
class Lease;
}
}  // namespace fusemm

#pragma GCC visibility push(default)
namespace fusemm {

class Packed;
class Quantized;

/// A tensor, plain, quantized or packed, or a scalar whose value may change from call to call.
class Argument {
 public:
  Argument(const TensorView& view) : tensor_(view) {}             // NOLINT(google-explicit-constructor)
  Argument(double number) : scalar_(number), is_scalar_(true) {}  // NOLINT(google-explicit-constructor)
  Argument(const Quantized& quantized);                           // NOLINT(google-explicit-constructor)
  Argument(const Packed& packed);                                 // NOLINT(google-explicit-constructor)

  [[nodiscard]] bool is_scalar() const { return is_scalar_; }
  [[nodiscard]] const TensorView& tensor() const { return tensor_; }
  [[nodiscard]] double scalar() const { return scalar_; }
  /// Null unless it is quantized, and then tensor() is only what it acts as.
  [[nodiscard]] const QuantizedForm* form() const { return form_.get(); }
  /// -1 unless it is packed, and then this axis of tensor() and the next act as one.
  [[nodiscard]] int split_axis() const { return split_axis_; }
  /// Null unless it is quantized and on a GPU.
  [[nodiscard]] cuda::Lease* lease() const { return lease_; }

 private:
  TensorView tensor_;
  std::shared_ptr<const QuantizedForm> form_;
  cuda::Lease* lease_ = nullptr;  ///< It lives as long as the form.
  double scalar_ = 0;
  int split_axis_ = -1;
  bool is_scalar_ = false;
};

/// A span that a braced list converts to. It is for parameters only, since it owns nothing.
template <class T>
class List : public std::span<const T> {
 public:
  using std::span<const T>::span;
  List(std::initializer_list<T> items) : std::span<const T>(items.begin(), items.size()) {}
};

struct TensorType {
  DType dtype = DType::f32;
  Dims shape;

  friend bool operator==(const TensorType&, const TensorType&) = default;
};

/// What a Quantized is, but for its memory.
struct QuantizedType {
  CodeType type = CodeType::int8;
  BlockShape block;
  ScaleType scale_type = ScaleType::f32;
  TensorType acts_as;

  friend bool operator==(const QuantizedType&, const QuantizedType&) = default;
};

/// The alignment of a caller's workspace, in bytes.
inline constexpr std::size_t kWorkspaceAlignment = 256;

struct CallOptions {
  void* stream = nullptr;  ///< A cudaStream_t of the tensors' device. The CPU ignores it.
  /// Scratch memory on the tensors' device, of at least Plan::workspace_bytes. Null: fusemm finds its own.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
};

/// A compiled call with its tensors and workspace bound. Running it neither allocates nor compiles. It may
/// run on any stream, and be dropped at any time: its own workspace and its quantized arguments last until
/// its runs, and the graphs that captured them, are done.
///
/// A copy has its own addresses and shares the workspace, so the runs of all copies must not overlap in time.
class Launch {
 public:
  explicit Launch(const api::BoundCall& call);
  ~Launch();
  // There is no move, so that no Launch is ever empty.
  Launch(const Launch& other);
  Launch& operator=(const Launch& other);

  /// Runs on the stream that it was prepared with.
  void operator()() const;
  void operator()(void* stream) const;

  /// Gives later runs other addresses and scalars and, unless it is null, another workspace. Runs that are
  /// queued or captured keep the old ones. It plans and compiles nothing, so all else must be as it was
  /// prepared, with no worse alignment. If it throws, the launch is as it was. No other thread may be using
  /// this copy.
  void rebind(List<Argument> arguments, List<TensorView> results, void* workspace = nullptr,
              std::size_t workspace_bytes = 0);

 private:
  std::unique_ptr<api::BoundCall> call_;
};

struct Gradient;

/// Immutable, cheap to copy and safe to share among threads. It is traced for each new set of argument types
/// and shapes, and planned for each new layout. A call checks everything before it writes anything.
class Function {
 public:
  /// Takes one value for each name, and may run on several threads at once.
  using Body = std::function<std::vector<Value>(std::span<const Value>)>;

  /// What jit() does, for a number of arguments that is only known at run time.
  Function(std::vector<std::string> argument_names, Body body, const Options& options = {});

  /// Returns when the results are written or, on a GPU, when the work is queued on the stream.
  void operator()(List<Argument> arguments, List<TensorView> results, const CallOptions& call = {}) const;
  /// The tensors must outlive the launch's runs.
  [[nodiscard]] Launch prepare(List<Argument> arguments, List<TensorView> results,
                               const CallOptions& call = {}) const;

  /// In the order in which a call takes the arguments.
  [[nodiscard]] const std::vector<std::string>& argument_names() const;

  // These five touch no memory, so addresses may be null.
  [[nodiscard]] std::vector<TensorType> result_types(List<Argument> arguments) const;
  /// By result: what it is, if quantize() has made it. Its result type is then a vector of bytes, which must
  /// be contiguous and aligned to 16. A Quantized can take those over.
  [[nodiscard]] std::vector<std::optional<QuantizedType>> quantized_types(List<Argument> arguments) const;
  /// Without results, plans for row-major ones.
  [[nodiscard]] Plan plan(List<Argument> arguments, List<TensorView> results = {}) const;
  /// The program in the text form.
  [[nodiscard]] std::string text(List<Argument> arguments) const;
  /// Reverse-mode differentiation with respect to the floating-point tensors at `positions`.
  [[nodiscard]] Gradient differentiate(List<Argument> arguments, List<int> positions) const;

 private:
  class State;
  std::shared_ptr<const State> state_;
};

/// The two passes of a function, for the types and shapes that it was differentiated with.
struct Gradient {
  /// Takes the function's arguments. Gives its results, and then the values that it saves for `backward`.
  Function forward;
  /// Takes the kept arguments, the kept results, and a gradient for each floating-point result of the
  /// function. Gives the gradient for each of the positions.
  Function backward;
  std::vector<int> kept_arguments;  ///< Positions among the arguments of `forward`.
  std::vector<int> kept_results;    ///< Positions among its results.
};

namespace detail {

inline constexpr std::size_t kMaxParameters = 64;

template <std::size_t>
using ValueAt = const Value&;

template <class Callable, std::size_t... kIndex>
constexpr auto parameters_of(std::index_sequence<kIndex...> indices) {
  if constexpr (std::is_invocable_v<const Callable&, ValueAt<kIndex>...>) {
    return indices;
  } else if constexpr (sizeof...(kIndex) < kMaxParameters) {
    return parameters_of<Callable>(std::make_index_sequence<sizeof...(kIndex) + 1>());
  } else {
    static_assert(sizeof...(kIndex) < kMaxParameters, "jit() needs a const callable that takes only Values");
  }
}

inline std::vector<Value> to_vector(const Value& value) { return {value}; }
inline std::vector<Value> to_vector(std::vector<Value> values) { return values; }

template <class Tuple, std::size_t = std::tuple_size<Tuple>::value>
std::vector<Value> to_vector(const Tuple& values) {
  return std::apply([](const auto&... value) { return std::vector<Value>{value...}; }, values);
}

template <class Callable, std::size_t... kIndex>
Function jit(Callable callable, const Options& options, std::index_sequence<kIndex...> /*parameters*/) {
  auto body = [traced = std::move(callable)]([[maybe_unused]] std::span<const Value> values) {
    return detail::to_vector(traced(values[kIndex]...));
  };
  return {{"arg" + std::to_string(kIndex)...}, std::move(body), options};
}

}  // namespace detail

/// `callable` takes a Value for each argument, and returns a Value, or a tuple or vector of them. Messages
/// and the text form call the arguments arg0, arg1 and so on.
template <class Callable>
Function jit(Callable callable, const Options& options = {}) {
  return detail::jit(std::move(callable), options, detail::parameters_of<Callable>(std::index_sequence<>()));
}

/// A function from the text form. Its arguments are its free names, in order of first use.
Function parse(std::string_view program, const Options& options = {});

/// out = a @ b, rounded once to out's type.
void matmul(const TensorView& a, const TensorView& b, const TensorView& out, const Options& options = {},
            const CallOptions& call = {});

/// out = alpha * (a @ b) + beta * c, rounded once to out's type. With beta == 0, c is not read.
void addmm(const TensorView& c, const TensorView& a, const TensorView& b, const TensorView& out,
           double alpha = 1, double beta = 1, const Options& options = {}, const CallOptions& call = {});

/// The same two, with either operand quantized, or both.
void matmul(const Argument& a, const Argument& b, const TensorView& out, const Options& options = {},
            const CallOptions& call = {});
void addmm(const TensorView& c, const Argument& a, const Argument& b, const TensorView& out, double alpha = 1,
           double beta = 1, const Options& options = {}, const CallOptions& call = {});

}  // namespace fusemm
#pragma GCC visibility pop
