// Fills the buffer of a Quantized. Each pass is a fusemm function, so it runs wherever the tensors are.
#include <cmath>
#include <limits>

#include "api/cache.hpp"
#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "gpu/cuda/device.hpp"
#include "gpu/cuda/memory.hpp"
#include "ir/vocabulary.hpp"
#include "lower/stored_values.hpp"
#include "quantization/quantized.hpp"
#include "quantization/scaling.hpp"

namespace fusemm {
namespace {

using ir::Values;

/// All that a pass depends on, beyond the types and shapes of its arguments.
struct Recipe {
  QuantizedForm form;
  ScaleType scale_type = ScaleType::f32;

  [[nodiscard]] quantization::BlockGrid grid() const { return quantization::BlockGrid(form); }
  [[nodiscard]] bool has_one_block() const { return form.block.kind == BlockShape::Kind::tensor; }
  [[nodiscard]] int bits() const { return bits_of(form.type); }
  /// How a zero is held.
  [[nodiscard]] int zero_field() const { return is_integer(form.type) && bits() < 8 ? 1 << (bits() - 1) : 0; }
  [[nodiscard]] Value as_matrices(const Value& x) const {
    return reshape(cast(x, DType::f32), {grid().matrices, grid().rows, form.k()});
  }
};

using QuantizePass = Values (*)(const Recipe&, std::span<const Value>);

Value padded(const Value& matrix, std::int64_t columns, int filler) {
  return cat({matrix, full({matrix.size(0), columns - matrix.size(1)}, filler, matrix.dtype())}, 1);
}

// Scales and zero points

Value largest_of_each(const Value& x, int axis, std::int64_t length) {
  if (length == 1) return x;
  const std::int64_t whole = x.size(axis) / length * length;
  Values parts;
  if (whole > 0) parts.push_back(amax(unflatten(slice(x, axis, 0, whole), axis, {-1, length}), {axis + 1}));
  if (whole < x.size(axis)) parts.push_back(amax(slice(x, axis, whole, {}), {axis}, true));
  return cat(parts, axis);
}

/// From a value for each block to one for each row and group, and the zeros of the rows that are padding.
Values table_of(const Recipe& recipe, const Value& blocks) {
  const quantization::BlockGrid grid = recipe.grid();
  const std::int64_t groups = recipe.form.groups();
  const Value table = recipe.has_one_block() ? expand(reshape(blocks, {}), {grid.matrices, grid.rows, 1})
                                             : lower::repeated(reshape(blocks, {grid.matrices, -1, groups}),
                                                               1, grid.block_rows, grid.rows);
  return {table, full({recipe.form.padded_rows() - recipe.form.rows(), groups}, 0, blocks.dtype())};
}

Values largest_finite(const Recipe& /*recipe*/, std::span<const Value> arguments) {
  const Value magnitudes = abs(arguments[0]);
  return {cast(amax(where(magnitudes < HUGE_VAL, magnitudes, 0)), DType::f64)};
}

Values choose_scales(const Recipe& recipe, std::span<const Value> arguments) {
  const Value magnitudes = abs(recipe.as_matrices(arguments[0]));
  const Value largest =
      recipe.has_one_block()
          ? amax(magnitudes)
          : largest_of_each(largest_of_each(magnitudes, 2, recipe.form.group()), 1, recipe.grid().block_rows);
  const quantization::ChosenScales scales =
      quantization::scales_for(largest, recipe.form.type, recipe.scale_type);
  Values results = table_of(recipe, scales.of_blocks);
  if (scales.of_tensor) results.push_back(*scales.of_tensor);
  return results;
}

Values copy_table(const Recipe& recipe, std::span<const Value> arguments) {
  return table_of(recipe, cast(arguments[0], DType::f32));
}

Values copy_relative_scales(const Recipe& recipe, std::span<const Value> arguments) {
  const Value tensor_scale = cast(arguments[1], DType::f32);
  Values results = table_of(recipe, cast(arguments[0], DType::f32) * tensor_scale);
  results.push_back(tensor_scale);
  return results;
}

/// The bits of each f32, since no function of the language gives powers of two exactly.
Values copy_exponents(const Recipe& recipe, std::span<const Value> arguments) {
  const Value exponent = cast(arguments[0], DType::i32);
  constexpr int kHighestFractionBit = 1 << 22;  // Alone it is 2^-127, and with the largest exponent NaN.
  const Value is_special = (exponent == 0) | (exponent == 255);
  return table_of(recipe, exponent * (1 << 23) + is_special * full({}, kHighestFractionBit, DType::i32));
}

// Codes. These passes give padded rows with one byte for each code.

Value e2m1_field(const Value& x) {
  const Value size = minimum(abs(x), 6);
  const Value index = where(size < 2, round(2 * size), where(size < 4, round(size) + 2, round(size / 2) + 4));
  return where(x < 0, index + 8, index);
}

Values choose_codes(const Recipe& recipe, std::span<const Value> arguments) {
  const QuantizedForm& form = recipe.form;
  const Value scales = lower::repeated(arguments[1], 2, form.group(), form.k());
  Value fields = flatten(
      quantization::codes_for(recipe.as_matrices(arguments[0]), scales, form.type, recipe.scale_type), 0, 1);
  if (form.type == CodeType::e2m1) fields = e2m1_field(fields);
  // NaN becomes a zero code, which times its scale is NaN again.
  if (is_integer(form.type)) fields = where(abs(fields) <= HUGE_VAL, fields, 0) + recipe.zero_field();
  return {cast(padded(fields, form.padded_k(), recipe.zero_field()),
               recipe.bits() == 8 ? lower::dtype_of_codes(form.type) : DType::i8)};
}

Values copy_codes(const Recipe& recipe, std::span<const Value> arguments) {
  const QuantizedForm& form = recipe.form;
  const Value used =
      slice(reshape(arguments[0], {form.rows(), -1}), 1, 0, ceil_div(form.k() * recipe.bits(), 8));
  const Value bytes = padded(used, form.row_bytes(), 0);
  if (recipe.bits() == 8) return {bytes};
  const int zero = recipe.zero_field();
  const Value given = flatten(lower::bit_fields(bytes, recipe.bits()), 1);
  const Value fields = where(given < zero, given + zero, given - zero);
  return {cast(where(arange(form.padded_k()) < form.k(), fields, zero), DType::i8)};
}

Values pack_codes(const Recipe& recipe, std::span<const Value> arguments) {
  const QuantizedForm& form = recipe.form;
  Value fields = cast(arguments[0], DType::f32);
  // From the digits w, p, q, e of nibble_of() to q, w, e, p.
  if (recipe.bits() == 4)
    fields = permute(reshape(fields, {form.rows(), -1, 4, 4, 4, 2}), {0, 1, 4, 2, 5, 3});
  const Values places = unbind(reshape(fields, {form.rows(), form.row_bytes(), -1}), 2);
  Value bytes = places[0];
  for (int place = 1; place < std::ssize(places); ++place)
    bytes = bytes + places[place] * (1 << place * recipe.bits());
  return {cast(where(bytes < 128, bytes, bytes - 256), DType::i8)};
}

Values copy_tensor(const Recipe& /*recipe*/, std::span<const Value> arguments) { return {arguments[0]}; }

/// Keeps the function, since activations are quantized again and again.
void run_pass(QuantizePass pass, const Recipe& recipe, std::vector<std::string> names,
              List<Argument> arguments, List<TensorView> results, const CallOptions& call) {
  // Never destroyed: at exit, a GPU's driver may be gone before its kernels are.
  static const auto* const functions = new api::Cache<Function>(256);

  api::Key key;
  key.add(reinterpret_cast<std::intptr_t>(pass));
  key.add(recipe.form);
  key.add(static_cast<int>(recipe.scale_type));
  for (const char letter : names.front()) key.add(letter);
  const auto function = functions->get(key, [&] {
    auto body = [pass, recipe](std::span<const Value> values) { return pass(recipe, values); };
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
  Filler(const Recipe& recipe, DType dtype, Device device, const MemoryOptions& memory)
      : recipe_(recipe),
        form_(recipe.form),
        memory_(memory),
        state_{form_, recipe.scale_type, dtype, device,
               quantization::allocate(form_.bytes(), device, memory)} {}

  std::shared_ptr<const Quantized::State> quantize(const TensorView& tensor) {
    if (element_count(form_.shape) == 0) return finish();
    check_range(tensor);
    const std::vector<TensorView> scales = scale_views(DType::f32);
    run(choose_scales, {"tensor"}, {tensor}, scales);
    const DType dtype = recipe_.bits() == 8 ? lower::dtype_of_codes(form_.type) : DType::i8;
    write_codes(choose_codes, {"tensor", "scales"}, {tensor, scales[0]}, dtype);
    return finish();
  }

  std::shared_ptr<const Quantized::State> copy(const QuantizedParts& parts) {
    if (element_count(form_.shape) == 0) return finish();
    if (recipe_.scale_type == ScaleType::ue8m0) {
      run(copy_exponents, {"scales"}, {parts.scales}, scale_views(DType::i32));
    } else if (recipe_.scale_type == ScaleType::ue4m3) {
      run(copy_relative_scales, {"scales", "tensor_scale"}, {parts.scales, parts.tensor_scale.value_or(1)},
          scale_views(DType::f32));
    } else {
      run(copy_table, {"scales"}, {parts.scales}, scale_views(DType::f32));
    }
    if (parts.zero_points) {
      run(copy_table, {"zero_points"}, {*parts.zero_points}, table_views(form_.zero_points_at(), DType::f32));
    }
    write_codes(copy_codes, {"data"}, {as_bytes(parts.data)}, DType::i8);
    return finish();
  }

 private:
  std::shared_ptr<const Quantized::State> finish() { return quantization::publish(state_, memory_.stream); }

  void run(QuantizePass pass, std::vector<std::string> names, List<Argument> arguments,
           List<TensorView> results) const {
    run_pass(pass, recipe_, std::move(names), arguments, results, {.stream = memory_.stream});
  }

  /// On a GPU this waits for the stream, so it looks only where the types allow an overflow.
  void check_range(const TensorView& tensor) {
    const auto overflows = [&](double x) {
      return quantization::overflows_scale(x, form_.type, recipe_.scale_type);
    };
    if (!overflows(largest_value_of(tensor.dtype))) return;
    const int gpu = state_.device.index;
    const bool is_on_gpu = state_.device.kind == Device::Kind::cuda;
    if (is_on_gpu && cuda::is_capturing(gpu, memory_.stream)) return;
    double largest = 0;
    const TensorView found = is_on_gpu ? temporary(DType::f64, {}) : TensorView(&largest, DType::f64, {});
    run(largest_finite, {"tensor"}, {tensor}, {found});
    if (is_on_gpu) {
      cuda::copy(gpu, &largest, found.data, sizeof largest, memory_.stream);
      cuda::synchronize(gpu, memory_.stream);
    }
    if (!overflows(largest)) return;
    throw Unsupported(
        text("tensor holds a magnitude of {:g}, past the range of {} codes with {} scales: {}", largest,
             to_string(form_.type), to_string(recipe_.scale_type),
             largest > largest_value_of(DType::f32) ? "quantized values are f32" : "choose scale_dtype f32"));
  }

  TensorView temporary(DType dtype, const Dims& shape) {
    temporaries_.push_back(
        quantization::allocate(element_count(shape) * bytes_of(dtype), state_.device, memory_));
    return {temporaries_.back().get(), dtype, shape, state_.device};
  }

  /// Where the results of table_of() go.
  [[nodiscard]] std::vector<TensorView> table_views(std::int64_t byte, DType dtype) const {
    const quantization::BlockGrid grid = recipe_.grid();
    const std::int64_t pitch = form_.padded_rows();
    return {{state_.at(byte),
             dtype,
             {grid.matrices, grid.rows, form_.groups()},
             {grid.rows, 1, pitch},
             state_.device},
            {state_.at(byte + form_.rows() * bytes_of(dtype)),
             dtype,
             {pitch - form_.rows(), form_.groups()},
             {1, pitch},
             state_.device}};
  }

  [[nodiscard]] std::vector<TensorView> scale_views(DType dtype) const {
    std::vector<TensorView> views = table_views(form_.scales_at(), dtype);
    if (recipe_.scale_type == ScaleType::ue4m3) {
      views.emplace_back(state_.at(form_.tensor_scale_at()), DType::f32, Dims{}, state_.device);
    }
    return views;
  }

  void write_codes(QuantizePass pass, std::vector<std::string> names, List<Argument> arguments, DType dtype) {
    const TensorView codes(state_.at(0), dtype, {form_.rows(), form_.row_bytes()}, state_.device);
    if (recipe_.bits() == 8) return run(pass, std::move(names), arguments, {codes});
    const TensorView fields = temporary(dtype, {form_.rows(), form_.padded_k()});
    run(pass, std::move(names), arguments, {fields});
    run(pack_codes, {"fields"}, {fields}, {codes});
  }

  TensorView as_bytes(TensorView data) {
    if (data.dtype == DType::i32) {
      const TensorView words = temporary(DType::i32, data.shape);
      run(copy_tensor, {"data"}, {data}, {words});
      data.shape[data.shape.size() - 1] *= bytes_of(DType::i32);
      data = {words.data, DType::u8, data.shape, data.device};
    }
    data.dtype = recipe_.bits() == 8 ? DType::i8 : DType::u8;
    return data;
  }

  Recipe recipe_;
  QuantizedForm form_;
  const MemoryOptions& memory_;
  Quantized::State state_;
  std::vector<std::shared_ptr<void>> temporaries_;
};

}  // namespace

Quantized::Quantized(const QuantizedParts& parts, const MemoryOptions& memory) {
  const QuantizedForm form{parts.type, parts.shape, parts.block, parts.zero_points.has_value()};
  const ScaleType scale_type = quantization::check_parts(parts, form);
  state_ = Filler({form, scale_type}, parts.dtype, parts.data.device, memory).copy(parts);
}

Quantized quantize(const TensorView& tensor, CodeType type, const BlockShape& block, ScaleType scale_type,
                   const MemoryOptions& memory) {
  const QuantizedForm form{type, tensor.shape, block};
  quantization::check_form(form, tensor.dtype);
  return Quantized(Filler({form, scale_type}, tensor.dtype, tensor.device, memory).quantize(tensor));
}

void dequantize(const Quantized& quantized, const TensorView& out, const CallOptions& call) {
  Quantized::State unrounded = *quantized.state();
  unrounded.dtype = DType::f32;
  const Quantized source(std::make_shared<const Quantized::State>(std::move(unrounded)));
  run_pass(copy_tensor, {}, {"quantized"}, {source}, {out}, call);
}

}  // namespace fusemm
