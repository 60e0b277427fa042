#include "gpu/codegen/codegen.hpp"

#include "core/text.hpp"
#include "gpu/codegen/program.hpp"
#include "gpu/codegen/spelling.hpp"
#include "gpu/loops/wgmma/instruction.hpp"

namespace fusemm::gpu {
namespace {

using gpu::Loop;

struct LoopNames {
  std::string_view kernel;
  std::string_view header;
  std::string_view type;
};

const LoopNames& names_of(Loop loop) {
  static constexpr LoopNames kNames[] = {{"wgmma", "wgmma", "WgmmaKernel"},
                                         {"mma", "mma", "MmaKernel"},
                                         {"simt", "simt", "SimtKernel"},
                                         {"gemv", "gemv", "GemvKernel"},
                                         {"naive", "pointwise", "NaiveKernel"},
                                         {"pointwise", "pointwise", "PointwiseKernel"},
                                         {"sum_of_parts", "pointwise", "SumOfPartsKernel"}};
  return kNames[static_cast<int>(loop)];
}

std::string spec_of(const gpu::Launch& launch) {
  const gpu::Work& work = *launch.work;
  const gpu::Tables& tables = launch.tables;
  std::string members = text(
      "  using Index = {};\n  using Accumulator = {};\n  using Params = tile::Params<{}, {}, {}>;\n"
      "  static constexpr tile::Shape kShape{};\n",
      launch.wide_indices ? "i64" : "int", element_type(work.accumulator), tables.digits.size(),
      tables.words.size(), tables.maps.size(), spell(launch.shape));
  const auto operand = [&](std::string_view name, const gpu::Operand& of) {
    members += text("  using {} = {};\n", name, tensor_type(element_type(of.dtype), of.ref));
    if (launch.loop == Loop::wgmma)
      members += text("  static constexpr tile::BoxCut k{}Cut{};\n", name, spell(of.cut));
  };
  const auto constant = [&](std::string_view name, int value) {
    members += text("  static constexpr int {} = {};\n", name, value);
  };
  if (!work.left.empty()) operand("Left", launch.left);
  if (!work.right.empty()) operand("Right", launch.right);
  const auto table = [&](bool exists, std::string_view name, const tile::TensorRef& ref) {
    if (exists) members += text("  using {} = {};\n", name, tensor_type("f32", ref));
  };
  table(launch.shape.decoding.left_scales, "LeftScales", launch.left_scales);
  table(launch.shape.decoding.zero_points, "ZeroPoints", launch.zero_points);
  table(launch.shape.decoding.right_scales, "RightScales", launch.right_scales);
  if (launch.shape.split == tile::Split::fix_up) {
    constant("kCountersSlot", launch.counters_slot);
    constant("kPartialSumsSlot", launch.partial_sums_slot);
  }
  if (launch.loop == Loop::wgmma) {
    constant("kEpilogueBytes", launch.epilogue_bytes);
    constant("kStagedLoadBytes", launch.staged_load_bytes);
    constant("kProducerRegisters", launch.producer_registers);
    constant("kConsumerRegisters", launch.consumer_registers);
    members += wgmma_wrapper(launch);
  }
  return text("struct Spec {{\n{}}};\n", members);
}

std::string main_kernel(const gpu::Launch& launch) {
  const int cluster = launch.shape.cluster_size();
  return text(
      "extern \"C\" __global__ void __launch_bounds__({}, {}){}\n{}(const __grid_constant__ Spec::Params "
      "params) {{\n"
      "  {}<Spec, Program>::run(params);\n}}\n",
      launch.threads, launch.promised_blocks, cluster > 1 ? text(" __cluster_dims__({}, 1, 1)", cluster) : "",
      kernel_name(launch), names_of(launch.loop).type);
}

std::string fold_kernel(const gpu::Launch& launch) {
  std::string branches;
  for (std::size_t index = launch.folds.size(); index-- > 0;) {
    const std::string reducer = reducer_of(launch, index);
    const DType target = launch.work->step.reductions[index].target.dtype;
    branches += text(
        "  if (blockIdx.x >= folds.at[{0}].first_block) {{\n"
        "    return fold_partials<{1},\n        {2},\n        {3}>(params, folds.at[{0}]);\n  }}\n",
        index, reducer, tensor_type(reducer + "::State", launch.reductions[index].ref),
        tensor_type(element_type(target), launch.folds[index].target));
  }
  return text(
      "\nextern \"C\" __global__ void __launch_bounds__(tile::kFoldThreads)\n"
      "{}(const __grid_constant__ Spec::Params params, const __grid_constant__ tile::Folds<{}> folds) {{\n"
      "  wait_for_earlier_kernels();\n{}}}\n",
      kFoldKernelName, launch.folds.size(), branches);
}

}  // namespace

std::string kernel_name(const gpu::Launch& launch) { return text("fusemm_{}", names_of(launch.loop).kernel); }

std::string source_of(const gpu::Launch& launch) {
  const bool folds = !launch.folds.empty();
  std::string source = text("#include \"gpu/loops/{}/kernel.cuh\"\n", names_of(launch.loop).header);
  if (folds) source += "#include \"gpu/device/fold.cuh\"\n";
  if (folds || lower::reduces_in_program(launch.work->step))
    source += "#include \"gpu/device/reduction_ports.cuh\"\n";
  return source + text("\nnamespace fusemm::device {{\n\n{}\n{}\n{}{}\n}}  // namespace fusemm::device\n",
                       spec_of(launch), program_of(launch), main_kernel(launch),
                       folds ? fold_kernel(launch) : "");
}

std::string source_of(const gpu::GpuPlan& plan) {
  std::string sources;
  int number = 0;
  for (const gpu::StepPlan& step : plan.steps) {
    for (const gpu::Launch& launch : step.launches) {
      ++number;
      sources += text("{}// Module {}\n{}", number > 1 ? "\n" : "", number, source_of(launch));
    }
  }
  return sources;
}

}  // namespace fusemm::gpu
