// Fills the buffer of a Quantized. Each pass is a fusemm function, so it runs wherever the tensors are.
#include <cmath>
#include <limits>

#include "api/cache.hpp"
#include "api/memory.hpp"
#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "gpu/cuda/device.hpp"
#include "ir/vocabulary.hpp"
#include "lower/encoding.hpp"
#include "lower/problem.hpp"
#include "lower/scaling.hpp"
#include "lower/stored_values.hpp"
#include "quantization/quantized.hpp"

namespace fusemm {
namespace {

using ir::Values;

/// The form is all that a pass depends on, beyond the types and shapes of its arguments.
using QuantizePass = Values (*)(const QuantizedForm&, std::span<const Value>);

Values encode(const QuantizedForm& form, std::span<const Value> arguments) {
  return {quantize(arguments[0], form.type, form.block, form.scale_type)};
}

// Scales and zero points

/// Lays out one value for each block as a table. The second result is the zeros of its padding rows.
Values padded_table(const QuantizedForm& form, const Value& blocks) {
  return {lower::table_of(form, blocks),
          full({form.padded_rows() - form.rows(), form.table_lines(), form.groups_per_word()}, 0,
               form.table_dtype())};
}

Values largest_finite(const QuantizedForm& /*form*/, std::span<const Value> arguments) {
  const Value magnitudes = abs(arguments[0]);
  return {cast(amax(where(magnitudes < HUGE_VAL, magnitudes, 0)), DType::f64)};
}

Values copy_zero_points(const QuantizedForm& form, std::span<const Value> arguments) {
  return padded_table(form, arguments[0]);
}

Values copy_scales(const QuantizedForm& form, std::span<const Value> arguments) {
  const Value tensor_scale = cast(arguments[1], DType::f32);
  const bool is_relative = form.scale_type == ScaleType::ue4m3;
  const bool is_as_given = arguments[0].dtype() == form.table_dtype();
  Values results = padded_table(
      form, is_as_given ? arguments[0]
                        : lower::table_values(arguments[0],
                                              is_relative ? std::optional(tensor_scale) : std::nullopt));
  if (is_relative) results.push_back(tensor_scale);
  return results;
}

// Codes

/// Gives padded rows with one byte for each code.
Values copy_codes(const QuantizedForm& form, std::span<const Value> arguments) {
  const Value used =
      slice(reshape(arguments[0], {form.rows(), -1}), 1, 0, ceil_div(form.k() * bits_of(form.type), 8));
  const Value bytes = lower::padded(used, form.row_bytes(), 0);
  if (bits_of(form.type) == 8) return {bytes};
  const int zero = lower::zero_field(form.type);
  const Value given = flatten(lower::bit_fields(bytes, bits_of(form.type)), 1);
  const Value fields = where(given < zero, given + zero, given - zero);
  return {cast(where(arange(form.padded_k()) < form.k(), fields, zero), DType::i8)};
}

Values pack_codes(const QuantizedForm& form, std::span<const Value> arguments) {
  return {lower::packed_fields(form, arguments[0])};
}

Values copy_values(const QuantizedForm& /*form*/, std::span<const Value> arguments) { return {arguments[0]}; }

Values widen_indices(const QuantizedForm& /*form*/, std::span<const Value> arguments) {
  return {cast(arguments[0], DType::i64)};
}

/// Keeps the function, since activations are quantized again and again.
void run_pass(QuantizePass pass, const QuantizedForm& form, std::vector<std::string> names,
              List<Argument> arguments, List<TensorView> results, const CallOptions& call) {
  // Never destroyed: at exit, a GPU's driver may be gone before its kernels are.
  static const auto* const functions = new api::Cache<Function>(256);

  api::Key key;
  key.add(reinterpret_cast<std::intptr_t>(pass));
  key.add(form);
  key.add(names.front());
  const auto function = functions->get(key, [&] {
    auto body = [pass, form](std::span<const Value> values) { return pass(form, values); };
    return std::make_shared<const Function>(std::move(names), body, Options{.strategy = Strategy::automatic});
  });
  (*function)(arguments, results, call);
}

double largest_value_of(DType dtype) {
  if (dtype == DType::f16) return 65504;
  if (dtype == DType::bf16) return 0x1.fep127;
  return dtype == DType::f32 ? std::numeric_limits<float>::max() : std::numeric_limits<double>::max();
}

/// Allocates a buffer, and runs the passes that fill it.
class Filler {
 public:
  Filler(const QuantizedForm& form, DType dtype, Device device, const MemoryOptions& memory)
      : form_(form),
        memory_(memory),
        state_{form_, dtype, device, api::allocate(form_.bytes(), device, memory)} {}

  std::shared_ptr<const Quantized::State> quantize(const TensorView& tensor) {
    if (element_count(form_.shape) == 0) return finish();
    check_range(tensor);
    run(encode, {"tensor"}, {tensor}, {TensorView(state_.at(0), DType::u8, {form_.bytes()}, state_.device)});
    return finish();
  }

  std::shared_ptr<const Quantized::State> copy(const QuantizedParts& parts) {
    if (element_count(form_.shape) == 0) return finish();
    if (parts.column_order) copy_column_order(*parts.column_order);
    run(copy_scales, {"scales", "tensor_scale"}, {parts.scales, parts.tensor_scale.value_or(1)},
        scale_views());
    if (parts.zero_points)
      run(copy_zero_points, {"zero_points"}, {*parts.zero_points}, table_views(form_.zero_points_at()));
    write_codes(as_bytes(parts.data));
    return finish();
  }

 private:
  std::shared_ptr<const Quantized::State> finish() { return quantization::publish(state_, memory_.stream); }

  void run(QuantizePass pass, std::vector<std::string> names, List<Argument> arguments,
           List<TensorView> results) const {
    run_pass(pass, form_, std::move(names), arguments, results, {.stream = memory_.stream});
  }

  /// On a GPU this waits for the stream, so it looks only where the types allow an overflow.
  void check_range(const TensorView& tensor) {
    const auto overflows = [&](double x) { return lower::overflows_scale(x, form_.type, form_.scale_type); };
    if (!overflows(largest_value_of(tensor.dtype))) return;
    if (is_on_gpu() && cuda::is_capturing(state_.device.index, memory_.stream)) return;
    double largest = 0;
    const TensorView found = temporary(DType::f64, {});
    run(largest_finite, {"tensor"}, {tensor}, {found});
    copy_tensor(found, {&largest, DType::f64, {}}, memory_.stream);
    if (!overflows(largest)) return;
    throw Unsupported(
        text("tensor holds a magnitude of {:g}, past the range of {} codes with {} scales: {}", largest,
             to_string(form_.type), to_string(form_.scale_type),
             largest > largest_value_of(DType::f32) ? "quantized values are f32" : "choose scale_dtype f32"));
  }

  TensorView temporary(DType dtype, const Dims& shape) {
    return temporaries_.emplace_back(allocate_tensor(dtype, shape, state_.device, memory_)).view;
  }

  /// It is checked and inverted on the host.
  void copy_column_order(const TensorView& given) {
    const std::int64_t k = form_.k();
    const TensorView wide = temporary(DType::i64, {k});
    run(widen_indices, {"column_order"}, {given}, {wide});
    std::vector<std::int64_t> order(k);
    copy_tensor(wide, {order.data(), DType::i64, {k}}, memory_.stream);
    std::vector<std::int32_t> both(2 * form_.padded_k(), -1);
    const std::span inverse = std::span(both).subspan(form_.padded_k());
    for (std::int32_t place = 0; place < k; ++place) {
      const std::int64_t column = order[place];
      if (column < 0 || column >= k || inverse[column] >= 0) {
        throw InvalidArgument(
            text("column_order[{}] is {}, but it must name each of {} columns once", place, column, k));
      }
      both[place] = static_cast<std::int32_t>(column);
      inverse[column] = place;
    }
    const Dims shape{2, form_.padded_k()};
    copy_tensor({both.data(), DType::i32, shape},
                {state_.at(form_.column_order_at()), DType::i32, shape, state_.device}, memory_.stream);
  }

  [[nodiscard]] bool is_on_gpu() const { return state_.device.kind == Device::Kind::cuda; }

  /// Where the results of padded_table() go.
  [[nodiscard]] std::vector<TensorView> table_views(std::int64_t byte) const {
    const quantization::BlockGrid grid(form_);
    const DType dtype = form_.table_dtype();
    const std::int64_t word = form_.groups_per_word();
    const std::int64_t line = form_.padded_rows() * word;
    return {{state_.at(byte),
             dtype,
             {grid.matrices, grid.rows, form_.table_lines(), word},
             {grid.rows * word, word, line, 1},
             state_.device},
            {state_.at(byte + form_.table_entry(form_.rows(), 0) * bytes_of(dtype)),
             dtype,
             {form_.padded_rows() - form_.rows(), form_.table_lines(), word},
             {word, line, 1},
             state_.device}};
  }

  [[nodiscard]] std::vector<TensorView> scale_views() const {
    std::vector<TensorView> views = table_views(form_.scales_at());
    if (form_.scale_type == ScaleType::ue4m3)
      views.emplace_back(state_.at(form_.tensor_scale_at()), DType::f32, Dims{}, state_.device);
    return views;
  }

  void write_codes(const TensorView& data) {
    const TensorView codes(state_.at(0), DType::i8, {form_.rows(), form_.row_bytes()}, state_.device);
    if (bits_of(form_.type) == 8) return run(copy_codes, {"data"}, {data}, {codes});
    const TensorView fields = temporary(DType::i8, {form_.rows(), form_.padded_k()});
    run(copy_codes, {"data"}, {data}, {fields});
    run(pack_codes, {"fields"}, {fields}, {codes});
  }

  TensorView as_bytes(TensorView data) {
    if (data.dtype == DType::i32) {
      const TensorView words = temporary(DType::i32, data.shape);
      run(copy_values, {"data"}, {data}, {words});
      data.shape[data.shape.size() - 1] *= bytes_of(DType::i32);
      data = {words.data, DType::u8, data.shape, data.device};
    }
    data.dtype = bits_of(form_.type) == 8 ? DType::i8 : DType::u8;
    return data;
  }

  QuantizedForm form_;
  const MemoryOptions& memory_;
  Quantized::State state_;
  std::vector<OwnedTensor> temporaries_;
};

}  // namespace

Quantized::Quantized(const QuantizedParts& parts, const MemoryOptions& memory) {
  state_ = Filler(quantization::form_of(parts), parts.dtype, parts.data.device, memory).copy(parts);
}

Quantized::Quantized(const QuantizedType& type, std::shared_ptr<void> memory, Device device, void* stream) {
  const QuantizedForm form{type.type, type.acts_as.shape, type.block, type.scale_type};
  quantization::check_form(form, type.acts_as.dtype);
  if (!memory || reinterpret_cast<std::uintptr_t>(memory.get()) % lower::kMaxAlignment != 0)
    throw InvalidArgument(
        text("memory is at {}, but a quantized result is aligned to 16 bytes", memory.get()));
  state_ = quantization::publish({form, type.acts_as.dtype, device, std::move(memory)}, stream);
}

Quantized quantize(const TensorView& tensor, CodeType type, const BlockShape& block, ScaleType scale_type,
                   const MemoryOptions& memory) {
  const QuantizedForm form{type, tensor.shape, block, scale_type};
  quantization::check_form(form, tensor.dtype);
  return Quantized(Filler(form, tensor.dtype, tensor.device, memory).quantize(tensor));
}

void dequantize(const Quantized& quantized, const TensorView& out, const CallOptions& call) {
  Quantized::State unrounded = *quantized.state();
  unrounded.dtype = DType::f32;
  const Quantized source(std::make_shared<const Quantized::State>(std::move(unrounded)));
  run_pass(copy_values, {}, {"quantized"}, {source}, {out}, call);
}

}  // namespace fusemm
