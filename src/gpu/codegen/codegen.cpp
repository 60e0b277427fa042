#include "gpu/codegen/codegen.hpp"

#include "core/text.hpp"
#include "gpu/codegen/spelling.hpp"
#include "gpu/plan/main_loop.hpp"

namespace fusemm::gpu {
namespace {

std::string operand_of(std::string_view name, const OperandLoaders& operand) {
  const auto table = [](std::string_view member, const tile::TableLoader& loader) {
    return loader.exists() ? text("    static constexpr tile::TableLoader {}{};\n", member, spell(loader))
                           : "";
  };
  return text("  struct {} : LoadedOperand<{}> {{\n    static constexpr auto kLoader = {};\n{}{}  }};\n",
              name, element_type(operand.dtype),
              std::visit([](const auto& loader) { return spell(loader); }, operand.values),
              table("kScales", operand.scales), table("kZeroPoints", operand.zero_points));
}

std::string segment_of(const Launch& launch, const SegmentPlan& segment) {
  return text(
      "struct Segment{0} {{\n  static constexpr int kIndex = {0};\n  static constexpr int kScaleSlot = "
      "{1};\n{2}{3}{4}}};\n\n",
      &segment - launch.segments.data(), segment.scale_slot, operand_of("Left", segment.left),
      operand_of("Right", segment.right),
      launch.loop->instructions != nullptr ? launch.loop->instructions(launch, segment) : "");
}

std::string spec_of(const Launch& launch) {
  const Work& work = *launch.work;
  const Tables& tables = launch.tables;
  std::string members = text(
      "  using Index = {};\n  using Accumulator = {};\n  using Params = tile::Params<{}, {}, {}>;\n"
      "  static constexpr tile::Shape kShape{};\n",
      launch.wide_indices ? "i64" : "int", element_type(work.accumulator), tables.digits.size(),
      tables.words.size(), tables.maps.size(), spell(launch.shape));
  const auto constant = [&](std::string_view name, int value) {
    members += text("  static constexpr int {} = {};\n", name, value);
  };
  const auto name_of = [&](const SegmentPlan& segment) {
    return text("Segment{}", &segment - launch.segments.data());
  };
  if (!launch.segments.empty())
    members += text("  using Segments = SegmentList<{}>;\n", join(launch.segments, ", ", name_of));
  if (work.parts > 0) members += text("  using Parts = {};\n", tensor_type("Accumulator", launch.partials));
  if (launch.lookup.exists())
    members += text("  static constexpr auto kLookup = {};\n", spell(launch.lookup));
  if (work.step.inversion) constant("kTableSlot", launch.table_slot);
  if (launch.shape.split == tile::Split::fix_up) {
    constant("kCountersSlot", launch.counters_slot);
    constant("kPartialSumsSlot", launch.partial_sums_slot);
  }
  if (launch.loop->uses_tma) {
    constant("kMaps", static_cast<int>(tables.maps.size()));
    constant("kEpilogueBytes", launch.epilogue_bytes);
    constant("kStagedLoadBytes", launch.staged_load_bytes);
    constant("kProducerRegisters", launch.producer_registers);
    constant("kConsumerRegisters", launch.consumer_registers);
  }
  return join(launch.segments, "", [&](const SegmentPlan& segment) { return segment_of(launch, segment); }) +
         text("struct Spec {{\n{}}};\n", members);
}

std::string main_kernel(const Launch& launch) {
  const int cluster = launch.shape.cluster_size();
  return text(
      "extern \"C\" __global__ void __launch_bounds__({}, {}){}\n{}(const __grid_constant__ Spec::Params "
      "params) {{\n"
      "  {}<Spec, Program>::run(params);\n}}\n",
      launch.threads, launch.promised_blocks, cluster > 1 ? text(" __cluster_dims__({}, 1, 1)", cluster) : "",
      kernel_name(launch), launch.loop->kernel);
}

std::string fold_kernel(const Launch& launch) {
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

std::string kernel_name(const Launch& launch) { return text("fusemm_{}", launch.loop->name); }

std::string source_of(const Launch& launch) {
  const bool folds = !launch.folds.empty();
  std::string source = text("#include \"gpu/loops/{}/kernel.cuh\"\n", launch.loop->folder);
  if (!lookups_of(launch.work->step).empty()) source += "#include \"gpu/device/indexed_ports.cuh\"\n";
  if (folds) source += "#include \"gpu/device/fold.cuh\"\n";
  if (folds || lower::reduces_in_program(launch.work->step))
    source += "#include \"gpu/device/reduction_ports.cuh\"\n";
  return source + text("\nnamespace fusemm::device {{\n\n{}\n{}\n{}{}\n}}  // namespace fusemm::device\n",
                       spec_of(launch), program_of(launch), main_kernel(launch),
                       folds ? fold_kernel(launch) : "");
}

std::string source_of(const GpuPlan& plan) {
  std::string sources;
  int number = 0;
  for (const StepPlan& step : plan.steps) {
    for (const Launch& launch : step.launches) {
      ++number;
      sources += text("{}// Module {}\n{}", number > 1 ? "\n" : "", number, source_of(launch));
    }
  }
  return sources;
}

}  // namespace fusemm::gpu
