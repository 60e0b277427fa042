#include "gpu/codegen/codegen.hpp"

#include <algorithm>
#include <set>

#include "core/text.hpp"
#include "gpu/codegen/spelling.hpp"
#include "gpu/plan/joining.hpp"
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

/// `block` is the expression for a block's number among the launch's.
std::string spec_of(const Launch& launch, std::string_view block) {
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
  if (launch.loop->folder == kPointwiseLoop.folder)
    members += text("  static constexpr bool kIsPrologue = {};\n", work.prologue_warps > 0);
  if (lower::reduces_in_program(work.step)) constant("kTotalsOffset", launch.totals_offset);
  if (work.step.inversion) constant("kTableSlot", launch.table_slot);
  if (launch.shape.split == tile::Split::fix_up) {
    constant("kCountersSlot", launch.counters_slot);
    constant("kPartialSumsSlot", launch.partial_sums_slot);
  }
  if (launch.shape.paces) constant("kMeetingsSlot", launch.meetings_slot);
  if (launch.loop->uses_tma) {
    constant("kMaps", static_cast<int>(tables.maps.size()));
    constant("kEpilogueBytes", launch.epilogue_bytes);
    constant("kStagedLoadBytes", launch.staged_load_bytes);
    constant("kProducerRegisters", launch.producer_registers);
    constant("kConsumerRegisters", launch.consumer_registers);
  }
  members += text("  static FUSEMM_INLINE u32 block(const Params& params) {{ return {}; }}\n", block);
  return join(launch.segments, "", [&](const SegmentPlan& segment) { return segment_of(launch, segment); }) +
         text("struct Spec {{\n{}}};\n", members);
}

std::string kernel_of(const JoinedLaunches& kernel, std::string_view parameters, std::string_view body) {
  const Launch& first = *kernel.siblings.front();
  const int cluster = first.shape.cluster_size();
  return text("extern \"C\" __global__ void __launch_bounds__({}, {}){}\n{}({}) {{\n{}}}\n", first.threads,
              first.promised_blocks, cluster > 1 ? text(" __cluster_dims__({}, 1, 1)", cluster) : "",
              kernel_name(kernel), parameters, body);
}

/// All blocks leave at once, before any has set up its barriers or its loads.
std::string condition_of(const Launch& launch) {
  if (!launch.work->step.condition) return "";
  return text("  wait_for_earlier_kernels();\n  if (__ldcg(global_at<i32>(params, {})) == 0) return;\n",
              launch.condition_slot);
}

/// Without the second launch bound, the assembler would save registers by serializing the loads.
std::string fold_kernel(const Launch& launch) {
  std::string branches;
  for (std::size_t index = launch.folds.size(); index-- > 0;) {
    const std::string reducer = reducer_of(launch, index);
    const lower::Reduction& reduction = launch.work->step.reductions[index];
    branches += text(
        "  if (blockIdx.x >= folds.at[{0}].first_block) {{\n"
        "    return {4}<{1},\n        {2},\n        {3}>(params, folds.at[{0}]);\n  }}\n",
        index, reducer, tensor_type(reducer + "::State", launch.reductions[index].ref),
        tensor_type(element_type(reduction.target.dtype), launch.folds[index].target),
        reduction.top ? "merge_lists" : "fold_partials");
  }
  return text(
      "\nextern \"C\" __global__ void __launch_bounds__(tile::kFoldThreads, 4)\n"
      "{}(const __grid_constant__ Spec::Params params, const __grid_constant__ tile::Folds<{}> folds) {{\n"
      "{}{}}}\n",
      kFoldKernelName, launch.folds.size(),
      launch.work->step.condition ? condition_of(launch) : "  wait_for_earlier_kernels();\n", branches);
}

std::string includes_of(const JoinedLaunches& kernel) {
  std::set<std::string> headers;
  std::vector<const Launch*> launches = kernel.siblings;
  if (kernel.prologue != nullptr) launches.push_back(kernel.prologue);
  for (const Launch* launch : launches) {
    headers.insert(text("loops/{}/kernel", launch->loop->folder));
    if (!lookups_of(launch->work->step).empty()) headers.insert("device/indexed_ports");
    if (launch->fold_blocks > 0) headers.insert("device/fold");
    if (has_reductions(launch->work->step)) headers.insert("device/reduction_ports");
    if (lower::selects(launch->work->step)) headers.insert("device/top_k");
    if (std::ranges::count(launch->loads, PortKind::folded_load, &Port::kind) > 0)
      headers.insert("device/folded_load");
  }
  return join(headers, "",
              [](const std::string& header) { return text("#include \"gpu/{}.cuh\"\n", header); });
}

std::string definitions_of(const Launch& launch, std::string_view block) {
  return text("{}\n{}{}\n", spec_of(launch, block), program_of(launch),
              launch.fold_blocks > 0 ? fold_kernel(launch) : "");
}

std::string lone_kernel(const JoinedLaunches& kernel) {
  const Launch& launch = *kernel.siblings.front();
  const auto call = [&](std::string_view function) {
    return text("  {}<Spec, Program>::{}(params);\n", launch.loop->kernel, function);
  };
  return definitions_of(launch, "blockIdx.x") +
         kernel_of(kernel, "const __grid_constant__ Spec::Params params",
                   condition_of(launch) + (launch.loop->uses_tma ? call("start") : "") + call("run"));
}

/// Each launch has a namespace and a parameter. The prologue's is the last.
std::string joined_kernel(const JoinedLaunches& kernel) {
  std::string definitions;
  std::vector<std::string> parameters;
  const auto define = [&](const Launch& launch, const std::string& name, std::string_view block) {
    definitions +=
        text("namespace {0} {{\n\n{1}using Kernel = {2}<Spec, Program>;\n\n}}  // namespace {0}\n\n", name,
             definitions_of(launch, block), launch.loop->kernel);
    parameters.push_back(text("const __grid_constant__ {0}::Spec::Params {0}_params", name));
  };
  for (const Launch* sibling : kernel.siblings)
    define(*sibling, text("sibling{}", parameters.size()), "blockIdx.x - params.grid.first_block");
  const auto call = [&](std::string_view function) {
    std::string branches = " ";
    for (std::size_t index = kernel.siblings.size(); index-- > 0;) {
      if (index > 0) branches += text(" if (blockIdx.x >= sibling{}_params.grid.first_block)", index);
      branches += text(" sibling{0}::Kernel::{1}(sibling{0}_params);\n{2}", index, function,
                       index > 0 ? "  else" : "");
    }
    return branches;
  };
  std::string body = kernel.siblings.front()->loop->uses_tma ? call("start") : "";
  if (kernel.prologue != nullptr) {
    define(*kernel.prologue, "prologue", "blockIdx.x % params.grid.schedule.workers");
    body += "  prologue::Kernel::run(prologue_params);\n  publish_stores();\n";
  }
  return definitions + kernel_of(kernel, join(parameters, ",\n    "), body + call("run"));
}

}  // namespace

std::string source_of(const JoinedLaunches& kernel) {
  const bool is_alone = kernel.prologue == nullptr && kernel.siblings.size() == 1;
  return text("{}\nnamespace fusemm::device {{\n\n{}\n}}  // namespace fusemm::device\n", includes_of(kernel),
              is_alone ? lone_kernel(kernel) : joined_kernel(kernel));
}

std::string source_of(const GpuPlan& plan) {
  int number = 0;
  return join(kernels_of(plan), "\n", [&](const JoinedLaunches& kernel) {
    return text("// Module {}\n{}", ++number, source_of(kernel));
  });
}

}  // namespace fusemm::gpu
