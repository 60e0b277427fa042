#include "roofline.hpp"

#include <algorithm>

#include "core/dtype.hpp"
#include "devices.hpp"
#include "lower/stored_values.hpp"

namespace fusemm::cli {
namespace {

/// Multiply-adds of one SM in one cycle.
double peak_rate(const gpu::Gpu& gpu, DType operand, Precision precision) {
  if (operand == DType::f64) return std::max(gpu.f64_rate, gpu.f64_tensor_rate);
  if (!gpu.has_mma()) return gpu.f32_rate;
  if (operand == DType::f32 && precision == Precision::split) return gpu.tensor_rate / 3;
  if (operand == DType::f32) return precision == Precision::tf32 ? gpu.tensor_rate / 2 : gpu.f32_rate;
  const bool is_fp8 = bits_of(operand) == 8 || precision == Precision::fp8;
  const bool is_doubled = operand == DType::i8 || (is_fp8 && gpu.capability >= 89);
  return is_doubled ? 2 * gpu.tensor_rate : gpu.tensor_rate;
}

/// Of an operand that is a quantized argument under layout ops.
const QuantizedForm* form_of(const ProgramCall& call, ir::NodeId operand) {
  const std::vector<ir::Node>& nodes = call.traced().graph().nodes;
  while (ir::info(nodes[operand].op).kind == ir::OpKind::layout) operand = nodes[operand].operands[0];
  return nodes[operand].op == ir::Op::input ? call.operands().form(argument_position(nodes[operand]))
                                            : nullptr;
}

/// Tensor cores can take 8-bit codes as they are, if both sides are of one kind.
DType multiplied_type(const ProgramCall& call, const ir::Node& product) {
  const QuantizedForm* left = form_of(call, product.operands[0]);
  const QuantizedForm* right = form_of(call, product.operands[1]);
  const auto has_bytes = [](const QuantizedForm* form) {
    return form != nullptr && bits_of(form->type) == 8;
  };
  if (has_bytes(left) && has_bytes(right) && is_integer(left->type) == is_integer(right->type)) {
    return lower::dtype_of_codes(left->type);
  }
  return call.traced().graph().nodes[product.operands[0]].dtype;
}

}  // namespace

Roofline roofline_of(const ProgramCall& call) {
  const std::optional<gpu::Gpu> gpu = gpu_of(call.device(), call.options());
  const ir::Graph& graph = call.traced().graph();
  const auto bytes_in = [](const ir::Node& node) {
    return static_cast<double>(element_count(node.shape)) * static_cast<double>(bytes_of(node.dtype));
  };
  Roofline roofline;
  for (const ir::NodeId result : graph.results) roofline.bytes += bytes_in(graph.nodes[result]);
  for (const ir::Node& node : graph.nodes) {
    if (node.op == ir::Op::input) {
      const QuantizedForm* form = call.operands().form(argument_position(node));
      roofline.bytes += form != nullptr ? static_cast<double>(form->bytes()) : bytes_in(node);
    }
    if (!is_product(node)) continue;
    const double multiply_adds = static_cast<double>(element_count(node.shape)) /
                                 static_cast<double>(groups_split_k(node) ? node.shape[0] : 1) *
                                 static_cast<double>(k_of(graph, node));
    roofline.operations += 2 * multiply_adds;
    if (!gpu) continue;
    const double per_ns = peak_rate(*gpu, multiplied_type(call, node), call.options().precision) * gpu->sms *
                          gpu->cycles_per_ns;
    roofline.compute_microseconds += multiply_adds / per_ns / 1000;
  }
  if (gpu) roofline.memory_microseconds = roofline.bytes / gpu->memory_bytes_per_ns / 1000;
  return roofline;
}

std::string describe(const Roofline& roofline) {
  std::string lines =
      text("work: {:.4g} GFLOP on {:.4g} MB, {:.4g} FLOP for each byte\n", roofline.operations / 1e9,
           roofline.bytes / 1e6, roofline.operations / std::max(roofline.bytes, 1.0));
  if (roofline.memory_microseconds == 0) return lines;
  return lines + text("roofline: compute {:.1f} us, memory {:.1f} us, so {} is the limit\n",
                      roofline.compute_microseconds, roofline.memory_microseconds,
                      roofline.compute_microseconds > roofline.memory_microseconds ? "compute" : "memory");
}

}  // namespace fusemm::cli
