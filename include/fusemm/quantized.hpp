// Tensors that are held as narrow codes and scales.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "fusemm/function.hpp"
#include "fusemm/memory.hpp"
#include "fusemm/quantization.hpp"
#include "fusemm/tensor.hpp"

#pragma GCC visibility push(default)
namespace fusemm {

/// Weights that were quantized elsewhere.
struct QuantizedParts {
  /// 8-bit codes in their own type, or any codes packed along the last axis into bytes or int32 words: the
  /// first in the lowest bits, integers in two's complement, and each row starting a new word.
  TensorView data;
  /// One for each block, in the blocks' own grid. uint8 means ue8m0, and e4m3 means ue4m3.
  TensorView scales;
  CodeType type = CodeType::int8;
  BlockShape block;
  Dims shape;
  DType dtype = DType::f32;               ///< What it acts as: f16, bf16, f32 or f64.
  std::optional<TensorView> zero_points;  ///< In the grid of the scales.
  std::optional<double> tensor_scale;     ///< Multiplies every ue4m3 scale.
  /// A permutation of the last axis, in i32 or i64: column j of the parts is the tensor's column_order[j].
  std::optional<TensorView> column_order;
};

/// An argument that acts as a tensor of dtype() and shape(). It is immutable and cheap to copy, and copies
/// share its memory. On a GPU, the work that fills it may still be queued when it is returned. Any stream
/// may use it at once, and it may be dropped at any time: its memory lasts until the streams and captured
/// graphs that read it are done.
class Quantized {
 public:
  struct State;
  explicit Quantized(std::shared_ptr<const State> state) : state_(std::move(state)) {}
  /// Copies the parts, on their device.
  explicit Quantized(const QuantizedParts& parts, const MemoryOptions& memory = {});

  /// Takes over the memory of a function's quantized result, once the call has been queued on `stream`.
  Quantized(const QuantizedType& type, std::shared_ptr<void> memory, Device device = {},
            void* stream = nullptr);

  // There is no move, so that no Quantized is ever empty.
  Quantized(const Quantized&) = default;
  Quantized& operator=(const Quantized&) = default;

  [[nodiscard]] CodeType type() const;
  /// As it was quantized: transposed() leaves it alone.
  [[nodiscard]] BlockShape block() const;
  [[nodiscard]] ScaleType scale_type() const;
  [[nodiscard]] DType dtype() const;
  [[nodiscard]] Dims shape() const;
  [[nodiscard]] Device device() const;
  /// All the memory that it holds.
  [[nodiscard]] std::size_t bytes() const;

  /// The same memory, with the last two axes swapped.
  [[nodiscard]] Quantized transposed() const;
  /// A copy to or from the CPU, unless it is there already. Returns when the copy is done.
  [[nodiscard]] Quantized to(Device device, const MemoryOptions& memory = {}) const;

  [[nodiscard]] const std::shared_ptr<const State>& state() const { return state_; }

 private:
  std::shared_ptr<const State> state_;
};

/// Symmetric: a block's scale is its largest magnitude over the largest code, rounded to the scale type (up,
/// for ue8m0). A subnormal scale goes up a step where the nearest would be zero or clip the block, and a
/// scale that overflows is Unsupported. Codes round to nearest even. A block that holds NaN or an infinity
/// becomes NaN.
Quantized quantize(const TensorView& tensor, CodeType type, const BlockShape& block,
                   ScaleType scale_type = ScaleType::f32, const MemoryOptions& memory = {});

/// `out` is f32.
void dequantize(const Quantized& quantized, const TensorView& out, const CallOptions& call = {});

using NamedQuantized = std::map<std::string, Quantized>;

/// Writes a safetensors file, whole or not at all. `stream` is where work on the tensors may be queued.
/// Unless forced, a file that holds anything but earlier tensors of these names is an InvalidArgument.
void save_quantized(const std::string& path, const NamedQuantized& tensors, void* stream = nullptr,
                    bool force = false);
NamedQuantized load_quantized(const std::string& path, Device device = {}, const MemoryOptions& memory = {});

/// Every quantized weight of a compressed-tensors checkpoint: a folder with a config.json and safetensors
/// files. Each is named as it was before compression. One that cannot be read is refused, by name.
NamedQuantized load_compressed_tensors(const std::string& folder, Device device = {},
                                       const MemoryOptions& memory = {});

}  // namespace fusemm
#pragma GCC visibility pop
