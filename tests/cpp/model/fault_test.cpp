// Each check of the model fires on a plan that is damaged in its way, and not on the sound one.
#include <gtest/gtest.h>

#include <functional>
#include <utility>

#include "model/outcome.hpp"
#include "support/text_graph.hpp"

namespace fusemm::test {
namespace {

using gpu::Launch;
using gpu::PortKind;

Call call_of(std::string_view source, const std::vector<Dims>& shapes) {
  Random random(0);
  return {graph_of(source, shapes, DType::f16), random};
}

/// A sound plan, from which each fault starts afresh.
template <class ChipPlan>
class Specimen {
 public:
  Specimen(Call call, ChipPlan plan) : call_(std::move(call)), plan_(std::move(plan)) {
    EXPECT_EQ(outcome_of(plan_, call_), "");
  }

  void expect_in_plan(std::string_view fault, const std::function<void(ChipPlan&)>& damage) const {
    ChipPlan plan = plan_;
    damage(plan);
    const std::string outcome = outcome_of(plan, call_);
    EXPECT_TRUE(outcome.find(" model") != std::string::npos && outcome.find(fault) != std::string::npos)
        << "wanted: " << fault << "\n   got: " << outcome;
  }

 private:
  Call call_;
  ChipPlan plan_;
};

class GpuSpecimen : public Specimen<gpu::GpuPlan> {
 public:
  GpuSpecimen(const Call& call, const Config& config)
      : Specimen(call, gpu::make_plan(call.problem(), {.config = config}, gpu::typical_gpu(90))) {}

  /// Damages the last launch.
  void expect(std::string_view fault, const std::function<void(Launch&)>& damage) const {
    expect_in_plan(fault, [&](gpu::GpuPlan& plan) { damage(plan.steps.back().launches.back()); });
  }
};

Config unsplit(Mainloop loop, std::optional<std::array<int, 3>> tile = {}) {
  return {.mainloop = loop,
          .tile = tile,
          .cluster = std::array{1, 1},
          .split_k = 1,
          .stream_k = false,
          .pingpong = false,
          .swap_operands = false,
          .pack_a = false,
          .pack_b = false};
}

Config wgmma() { return unsplit(Mainloop::wgmma, std::array{128, 64, 64}); }
Config mma() { return unsplit(Mainloop::mma, std::array{64, 64, 32}); }

Call residual(std::int64_t k = 136) {
  return call_of("D = A @ transpose(B) + C", {{136, k}, {72, k}, {136, 72}});
}

Call sum_of_products() {
  return call_of("D = A @ transpose(B) + 2 * (X @ transpose(V))",
                 {{136, 136}, {72, 136}, {136, 40}, {72, 40}});
}

tile::Loader& loader_of(gpu::OperandLoaders& loaders) {
  return std::visit([](tile::Loader& any) -> tile::Loader& { return any; }, loaders.values);
}
tile::BoxLoader& boxes_of(gpu::OperandLoaders& loaders) { return std::get<tile::BoxLoader>(loaders.values); }
tile::TensorRef& left_of(Launch& launch) { return loader_of(launch.segments[0].left).tensor; }
tile::TensorRef& right_of(Launch& launch) { return loader_of(launch.segments[0].right).tensor; }

gpu::Word& address_of(Launch& launch, const tile::TensorRef& ref) { return launch.tables.words[ref.slot]; }
gpu::TensorMapPlan& map_of(Launch& launch, const tile::TensorRef& ref) {
  return launch.tables.maps[ref.slot];
}
/// Of a ragged last tile.
gpu::TensorMapPlan& short_map_of(Launch& launch, const tile::TensorRef& ref) {
  return launch.tables.maps[ref.slot + 1];
}
tile::FastDigit& digit_of(Launch& launch, const tile::AxisRef& axis) {
  return launch.tables.digits[axis.first];
}

/// The sound plan keeps its own.
lower::Segment& own_segment(Launch& launch) {
  const auto work = std::make_shared<gpu::Work>(*launch.work);
  launch.work = work;
  return work->step.product->segments[0];
}

TEST(Faults, PlainAccessesMustBeInBoundsAndAligned) {
  const GpuSpecimen sound(residual(), mma());
  sound.expect("argument A is out of bounds", [](Launch& x) { address_of(x, left_of(x)).value += 16; });
  sound.expect("argument B is out of bounds", [](Launch& x) { address_of(x, right_of(x)).value -= 16; });
  sound.expect("argument C is out of bounds",
               [](Launch& x) { digit_of(x, x.loads[0].ref.rows).stride += 8; });
  sound.expect("result 0 is out of bounds", [](Launch& x) { address_of(x, x.stores[0].ref).value += 16; });
  sound.expect("needs 16-byte alignment", [](Launch& x) { digit_of(x, left_of(x).rows).stride -= 4; });
  sound.expect("needs 4-byte alignment", [](Launch& x) { address_of(x, x.stores[0].ref).value += 2; });
  sound.expect("no instruction moves a vector of 16", [](Launch& x) { left_of(x).vector = 16; });
  sound.expect("not all one thread's", [](Launch& x) { x.loads[0].ref.vector = 4; });
  sound.expect("straddles a break", [](Launch& x) { x.loads[0].ref.columns.contiguous = false; });
  sound.expect("varies along its rows", [](Launch& x) { x.loads[0].kind = PortKind::row_load; });
  sound.expect("word 99 is out of bounds", [](Launch& x) { x.loads[0].ref.slot = 99; });
  sound.expect("digits 99 to 100 are out of bounds", [](Launch& x) { x.loads[0].ref.rows.first = 99; });
}

TEST(Faults, TheGapsOfAViewAreOutOfBounds) {
  Call call = call_of("D = A @ B", {{16, 20}, {20, 20}});
  Random random(0);
  call.arguments[0] = HostTensor(DType::f16, {16, 20}, {24, 1});
  call.arguments[0].fill(random);
  call.results[0] = HostTensor(DType::f16, {16, 20}, {24, 1});
  const GpuSpecimen sound(call, unsplit(Mainloop::simt));
  sound.expect("read of 16 bytes at byte 32 of argument A is out of bounds",
               [](Launch& x) { left_of(x).vector = 8; });
  sound.expect("at byte 40 of result 0 is out of bounds",
               [](Launch& x) { address_of(x, x.stores[0].ref).value += 8; });
}

TEST(Faults, TmaKeepsItsRules) {
  const GpuSpecimen sound(residual(), wgmma());
  sound.expect("TMA address of argument A is misaligned",
               [](Launch& x) { map_of(x, left_of(x)).offset_bytes = 8; });
  sound.expect("TMA stride of argument B", [](Launch& x) { map_of(x, right_of(x)).stride_bytes[1] += 8; });
  sound.expect("TMA stride of argument B", [](Launch& x) { map_of(x, right_of(x)).stride_bytes[1] *= -1; });
  sound.expect("TMA rank of argument A is 6", [](Launch& x) { map_of(x, left_of(x)).rank = 6; });
  sound.expect("instruction of rank 3", [](Launch& x) { left_of(x).tma_rank = 3; });
  sound.expect("TMA extent", [](Launch& x) { map_of(x, left_of(x)).extents[1] = 0; });
  sound.expect("has 512 lines", [](Launch& x) { map_of(x, left_of(x)).box[1] = 512; });
  sound.expect("lines of 256 bytes", [](Launch& x) { map_of(x, left_of(x)).box[0] = 128; });
  sound.expect("but the kernel expects", [](Launch& x) { map_of(x, x.stores[0].ref).box[1] = 8; });
  sound.expect("does not run along", [](Launch& x) { x.stores[0].ref.rows.count = 0; });
  sound.expect("argument A is out of bounds", [](Launch& x) { ++short_map_of(x, left_of(x)).extents[0]; });
  sound.expect("argument C ends too soon", [](Launch& x) { --map_of(x, x.loads[0].ref).extents[1]; });
  sound.expect("tensor map 9 is out of bounds", [](Launch& x) { left_of(x).slot = 9; });
  sound.expect("a load barrier waits", [](Launch& x) { x.staged_load_bytes /= 2; });
  sound.expect("cannot serve", [](Launch& x) { x.shape.load_stages = 0; });
}

TEST(Faults, ATmaStoreWritesWholeChunksPastARaggedEnd) {
  Call call = call_of("D = A @ transpose(B)", {{64, 64}, {24, 64}});
  const gpu::GpuPlan whole = gpu::make_plan(call.problem(), {.config = wgmma()}, gpu::typical_gpu(90));
  ASSERT_EQ(whole.steps[0].launches[0].stores[0].kind, PortKind::staged_store);

  call = call_of("D = A @ transpose(B)", {{64, 64}, {21, 64}});
  call.results[0] = HostTensor(DType::f16, {64, 21}, {24, 1});
  GpuSpecimen(call, wgmma())
      .expect("write of 16 bytes at byte 32 of result 0 is out of bounds", [&](Launch& x) {
        x = whole.steps[0].launches[0];
        x.grid.columns = map_of(x, right_of(x)).extents[1] = map_of(x, x.stores[0].ref).extents[0] = 21;
        short_map_of(x, right_of(x)).extents[1] = short_map_of(x, right_of(x)).box[1] = 21;
      });
}

TEST(Faults, EachByteOfAStageArrivesOnce) {
  Config config = wgmma();
  config.cluster = {2, 1};
  const GpuSpecimen sound(residual(), config);
  const auto right = [](Launch& x) -> tile::BoxLoader& { return boxes_of(x.segments[0].right); };
  sound.expect("reaches past its cluster", [](Launch& x) { x.shape.cluster_rows = 1; });
  sound.expect("reaches past its cluster", [&](Launch& x) { right(x).rank_stride = 2; });
  sound.expect("reaches past its cluster", [&](Launch& x) { right(x).multicast = 4; });
  // The blocks of this cluster have different rows of the left operand, and cannot share them.
  sound.expect("a stage's barrier waits for", [](Launch& x) {
    tile::BoxLoader& left = boxes_of(x.segments[0].left);
    left.multicast = 2, left.rank_stride = 1;
  });
}

TEST(Faults, ALoaderBringsTheTileThatIsMultiplied) {
  constexpr std::string_view kFault = "a loader brings another tile";
  for (const Config& config : {wgmma(), mma(), unsplit(Mainloop::simt), unsplit(Mainloop::gemv)}) {
    const GpuSpecimen sound(sum_of_products(), config);
    sound.expect(kFault, [](Launch& x) { loader_of(x.segments[0].left).rows *= 2; });
    sound.expect(kFault, [](Launch& x) { loader_of(x.segments[1].right).k /= 2; });
    sound.expect(kFault, [](Launch& x) { ++loader_of(x.segments[1].left).panels; });
  }
}

TEST(Faults, SharedMemoryAndRegistersMustFit) {
  const GpuSpecimen hopper(residual(), wgmma());
  hopper.expect("shared memory is over-full: a block asks", [](Launch& x) { x.shared_bytes = 240'000; });
  hopper.expect("over-full: the barrier table", [](Launch& x) { x.shared_bytes -= 8; });
  hopper.expect("load 0 and store 0 overlap",
                [](Launch& x) { x.stores[0].shared_offset = x.loads[0].shared_offset; });
  hopper.expect("the main loop and load 0 overlap", [](Launch& x) { x.loads[0].shared_offset -= 1024; });
  hopper.expect("load 0 is misaligned in shared memory", [](Launch& x) { x.loads[0].shared_offset += 128; });
  hopper.expect("register file is over-full: its warps claim", [](Launch& x) { x.consumer_registers += 8; });
  hopper.expect("register file is over-full: a thread's accumulators",
                [](Launch& x) { x.consumer_registers = 32; });
  hopper.expect("is launched with 256 threads", [](Launch& x) { x.threads = 256; });
  hopper.expect_in_plan("a100 lacks its instructions", [](gpu::GpuPlan& x) { x.gpu = gpu::typical_gpu(80); });
  GpuSpecimen(residual(), mma()).expect("shared memory is out of bounds", [](Launch& x) {
    x.shared_bytes /= 2;
  });
  for (const Mainloop loop : {Mainloop::mma, Mainloop::simt, Mainloop::gemv}) {
    const GpuSpecimen sound(residual(32), unsplit(loop));
    sound.expect("register file is over-full", [](Launch& x) { x.promised_blocks = 64; });
  }
}

TEST(Faults, KIsCoveredExactlyOnce) {
  constexpr std::string_view kFault = "K is not covered exactly once";
  Config config = mma();
  config.split_k = 2;
  const GpuSpecimen split(residual(), config);
  split.expect(kFault, [](Launch& x) { x.grid.segments[0].k -= 8; });
  split.expect(kFault, [](Launch& x) { x.grid.schedule.k_steps = tile::Divisor::of(4); });
  split.expect(kFault, [](Launch& x) { --x.grid.schedule.shares; });
  split.expect(kFault, [](Launch& x) { --x.grid.schedule.workers; });
  split.expect(kFault, [](Launch& x) {
    x.shape.persists = true;
    --x.grid.schedule.split_tiles;
  });
  split.expect(kFault, [](Launch& x) { x.grid.schedule.share_numerator = tile::Divisor::of(3); });

  const GpuSpecimen hopper(residual(), wgmma());
  hopper.expect("argument A ends too soon", [](Launch& x) { map_of(x, left_of(x)).extents[0] -= 8; });
  hopper.expect("elements past its end enter the product",
                [](Launch& x) { x.grid.segments[0].k = own_segment(x).k -= 4; });
}

TEST(Faults, EachSegmentHasItsOwnExtent) {
  constexpr std::string_view kFault = "K is not covered exactly once";
  for (Config config : {wgmma(), mma()}) {
    config.split_k = 2;
    const GpuSpecimen sound(sum_of_products(), config);
    const auto expect = [&](std::string_view fault, const std::function<void(Launch&)>& damage) {
      sound.expect_in_plan(fault, [&](gpu::GpuPlan& x) { damage(x.steps.at(0).launches.at(0)); });
    };
    expect(kFault, [](Launch& x) { x.grid.segments[1].k -= 8; });
    expect(kFault, [](Launch& x) { --x.grid.segments[1].first_step; });
    expect(kFault, [](Launch& x) { ++x.grid.segments[0].steps; });
    expect(kFault, [](Launch& x) { x.segments.pop_back(); });
    expect("a segment of which it has no step", [](Launch& x) { x.shape.empty_ranges = false; });
  }
}

// The planner makes neither of these two, but a scheduler that finds its items on the device would.

TEST(WorkItems, OneWithAKOfZeroStillRunsTheEpilogue) {
  for (const Config& config : {wgmma(), mma(), unsplit(Mainloop::simt), unsplit(Mainloop::gemv)}) {
    Call call = residual();
    gpu::GpuPlan plan = gpu::make_plan(call.problem(), {.config = config}, gpu::typical_gpu(90));
    Launch& launch = plan.steps.at(0).launches.at(0);
    own_segment(launch).k = 0;
    launch.grid.segments[0] = {.k = 0, .steps = 0};
    launch.grid.schedule.k_steps.value = 0;
    launch.shape.empty_ranges = true;
    ASSERT_EQ(fault_in(call.problem(), plan, call), "");
    for (std::int64_t at = 0; at < call.results[0].size(); ++at)
      ASSERT_EQ(call.results[0].get(at), call.arguments[2].get(at));
  }
}

TEST(WorkItems, BoxesNeedNoShortOneAtARaggedEnd) {
  const Call call = sum_of_products();
  for (const std::array cluster : {std::array{1, 1}, std::array{2, 2}}) {
    Config config = wgmma();
    config.cluster = cluster;
    gpu::GpuPlan plan = gpu::make_plan(call.problem(), {.config = config}, gpu::typical_gpu(90));
    for (gpu::SegmentPlan& segment : plan.steps.at(0).launches.at(0).segments) {
      EXPECT_TRUE(std::exchange(boxes_of(segment.left).has_short_box, false));
      EXPECT_TRUE(std::exchange(boxes_of(segment.right).has_short_box, false));
    }
    EXPECT_EQ(outcome_of(plan, call), "");
  }
}

TEST(Faults, EachOutputIsWrittenExactlyOnce) {
  for (const Config& config : {mma(), wgmma()}) {
    const GpuSpecimen sound(residual(), config);
    sound.expect("of result 0 is never written", [](Launch& x) { --x.grid.schedule.tiles; });
    sound.expect("it has 0 ports for 1 stores", [](Launch& x) { x.stores.clear(); });
    sound.expect_in_plan("result 0 meets bytes that are already written", [](gpu::GpuPlan& x) {
      x.steps.push_back(x.steps[0]);
      x.pipeline.steps.push_back(x.pipeline.steps[0]);
    });
  }
  const GpuSpecimen sound(residual(), mma());
  sound.expect("result 0 meets bytes that are already written",
               [](Launch& x) { digit_of(x, x.stores[0].ref.rows).stride -= 8; });
  sound.expect("argument C meets bytes that are already written",
               [](Launch& x) { x.stores[0].ref = x.loads[0].ref; });
  sound.expect("result 0 meets bytes that were never written",
               [](Launch& x) { x.loads[0].ref = x.stores[0].ref; });
}

TEST(Faults, FixUpsHaveSlotsAndCountersOfTheirOwn) {
  Config config = mma();
  config.split_k = 2;
  const GpuSpecimen sound(residual(), config);
  sound.expect_in_plan("temporary 1 is out of bounds",
                       [](gpu::GpuPlan& x) { x.pipeline.workspace_bytes /= 2; });
  sound.expect_in_plan("temporaries 0 and 1 overlap",
                       [](gpu::GpuPlan& x) { x.pipeline.temporary_offsets[1] = 0; });
  sound.expect("already written", [](Launch& x) { x.counters_slot = x.partial_sums_slot; });
  sound.expect("needs 8-byte alignment", [](Launch& x) { x.tables.words[x.counters_slot].value = 4; });
  sound.expect("already written",
               [](Launch& x) { x.shape.split = tile::Split::separate, x.stores[0].ref.batch.count = 0; });
}

TEST(Faults, WorkspaceIsWrittenBeforeItIsRead) {
  constexpr std::string_view kFault = "meets bytes that were never written";
  Config config = unsplit(Mainloop::mma, std::array{128, 128, 32});
  config.split_k = 5;
  config.pack_a = true;
  const GpuSpecimen sound(residual(), config);
  sound.expect_in_plan(kFault,
                       [](gpu::GpuPlan& x) { x.steps[0].launches.erase(x.steps[0].launches.begin()); });
  sound.expect_in_plan(kFault, [](gpu::GpuPlan& x) { --x.steps[0].launches[1].grid.rows; });
  sound.expect("sum_of_parts kernel: K is not covered", [](Launch& x) { --x.grid.segments[0].k; });

  const GpuSpecimen chain(call_of("D = relu(relu(A @ B) @ B) @ B + 1", {{16, 16}, {16, 16}}), mma());
  chain.expect_in_plan("overlap in the workspace", [](gpu::GpuPlan& x) {
    x.pipeline.temporary_offsets[1] = x.pipeline.temporary_offsets[0];
  });
  chain.expect_in_plan(kFault, [](gpu::GpuPlan& x) { std::swap(x.steps[0], x.steps[1]); });
}

TEST(Faults, ATemporaryThatAnotherHasOverwrittenIsLost) {
  const GpuSpecimen sound(call_of("D = relu(A @ B) @ relu(C @ E)", {{16, 16}, {16, 16}, {16, 16}, {16, 16}}),
                          mma());
  sound.expect_in_plan("were never written", [](gpu::GpuPlan& x) {
    x.pipeline.temporary_offsets[1] = x.pipeline.temporary_offsets[0];
  });
}

TEST(Faults, ATemporaryLeavesAResultBeforeThatIsWritten) {
  const Call call = call_of("D = relu(relu(A @ B) @ B) @ C", {{16, 16}, {16, 16}, {16, 64}});
  lower::Problem problem = call.problem();
  problem.has_new_results = true;
  const gpu::GpuPlan plan = gpu::make_plan(problem, {.config = mma()}, gpu::typical_gpu(90));
  EXPECT_EQ(plan.pipeline.lenders.size(), 1);
  Specimen(call, plan).expect_in_plan("lies in a result that has been written", [](gpu::GpuPlan& x) {
    const lower::Buffer result{lower::Buffer::Kind::result, 0};
    x.pipeline.lenders = {{0, result}, {1, result}};
    x.pipeline.temporary_offsets = {0, 512};
  });
}

TEST(Faults, GathersStayWithinTheIndexAndTheTensor) {
  for (const Config& config : {mma(), wgmma()}) {
    const GpuSpecimen sound(call_of("D = A[places] @ transpose(B)", {{40, 72}, {136}, {72, 72}}), config);
    const auto lookup_of = [](Launch& x) {
      auto& loader = x.segments[0].left.values;
      return loader.index() == 0 ? std::get<0>(loader).lookup : std::get<tile::GatherLoader>(loader).lookup;
    };
    sound.expect("argument places is out of bounds",
                 [&](Launch& x) { address_of(x, lookup_of(x).index).value += 8; });
    sound.expect("out of range for 8 places",
                 [&](Launch& x) { x.tables.words[lookup_of(x).extent_slot()].value = 8; });
    sound.expect("argument A is out of bounds",
                 [&](Launch& x) { digit_of(x, lookup_of(x).places).stride += 8; });
  }
}

TEST(Faults, GroupsKeepToTheirOwnRows) {
  const GpuSpecimen sound(call_of("D = grouped_mm(A, B, ends)", {{200, 72}, {4, 72, 72}, {4}}), wgmma());
  sound.expect("argument ends is out of bounds", [](Launch& x) { address_of(x, x.lookup.index).value -= 8; });
  sound.expect("already written", [](Launch& x) { map_of(x, x.stores[0].ref).extents[1] += 8; });
  sound.expect("address of argument A lies outside it",
               [](Launch& x) { map_of(x, left_of(x)).offset_bytes -= 16; });
}

TEST(Faults, ReductionsTakeEachElementOnce) {
  const GpuSpecimen sound(
      call_of("H = A @ B; return sum(H, axis=0), argmax(H, axis=1)", {{72, 16}, {16, 72}}), mma());
  sound.expect("padding enters a reduction", [](Launch& x) { x.shape.ragged_rows = false; });
  sound.expect("padding enters a reduction", [](Launch& x) { x.shape.ragged_columns = false; });
  sound.expect("elements for each output", [](Launch& x) { x.folds[0].fold.slots = 1; });
  sound.expect("were never written", [](Launch& x) { ++x.folds[0].fold.slots; });
  sound.expect("is never written", [](Launch& x) { --x.fold_blocks; });
  sound.expect("already written", [](Launch& x) { x.reductions[0].ref.rows.count = 0; });
  sound.expect("does not take 2 bytes", [](Launch& x) { x.folds[0].state_bytes = 2; });
  const GpuSpecimen softmax(call_of("D = softmax(A @ B, axis=1)", {{16, 16}, {16, 40}}), mma());
  softmax.expect("padding enters a reduction", [](Launch& x) { x.shape.ragged_columns = false; });
  softmax.expect("no warp spans", [](Launch& x) { x.grid.columns = 65; });
}

TEST(Faults, CodesAreDecodedWithTheirOwnScales) {
  Call call = call_of("D = A @ mT(W)", {{2, 256}, {40, 256}});
  lower::Problem problem = call.problem();
  const QuantizedForm form{.type = CodeType::int4, .shape = {40, 256}, .block = parse_block_shape("64")};
  problem.arguments[1].quantized = form;
  call.arguments[1] = HostTensor(DType::u8, {form.bytes()});
  for (const Mainloop loop : {Mainloop::wgmma, Mainloop::mma, Mainloop::gemv}) {
    const gpu::GpuPlan sound = gpu::make_plan(problem, {.config = {.mainloop = loop}}, gpu::typical_gpu(90));
    const auto expect = [&](std::string_view fault, const std::function<void(Launch&)>& damage) {
      gpu::GpuPlan plan = sound;
      damage(plan.steps.at(0).launches.at(0));
      const std::string found = fault_in(problem, plan, call);
      EXPECT_TRUE(fault.empty() ? found.empty() : found.find(fault) != std::string::npos) << found;
    };
    expect("", [](Launch&) {});
    expect("argument W is out of bounds",
           [](Launch& x) { address_of(x, x.segments[0].left.scales.tensor).value += 64; });
    expect("does not decode what its operands hold",
           [](Launch& x) { own_segment(x).left.decoding->type = CodeType::e2m1; });
    expect("straddle groups of 32", [](Launch& x) { own_segment(x).left.decoding->group = 32; });
  }
}

TEST(Faults, AnNpuReplayHasTheSameChecks) {
  const Call call = residual();
  const Specimen sound(call, npu::make_plan(call.problem(), {}, *npu::find_chip("ascend910b1")));
  const auto expect = [&](std::string_view fault, const std::function<void(Tiling&, lower::Step&)>& damage) {
    sound.expect_in_plan(fault,
                         [&](npu::NpuPlan& x) { damage(x.steps[0]->choice.tiling, x.pipeline.steps[0]); });
  };
  expect("argument A is out of bounds",
         [](Tiling&, lower::Step& x) { ++x.product->segments[0].left.panels[0].map.offset; });
  expect("argument C is out of bounds", [](Tiling&, lower::Step& x) { --x.loads[0].map.offset; });
  expect("is misaligned", [](Tiling& x, lower::Step&) { x.base_shape[1] = 24; });
  expect("L0A overflows", [](Tiling& x, lower::Step&) { x.base_shape[0] = 512; });
  expect("L0B overflows", [](Tiling& x, lower::Step&) { x.base_shape[1] = 512; });
  expect("L0C overflows", [](Tiling& x, lower::Step&) { x.base_shape = {256, 256, 16}; });
  expect("bias table overflows", [](Tiling& x, lower::Step&) {
    x.base_shape = {16, 512, 16}, x.bias = true;
  });
  expect("L1 overflows", [](Tiling& x, lower::Step&) { x.depths[0] = 1000; });
  expect("base blocks of B overflows", [](Tiling& x, lower::Step&) { x.steps[1] = 7; });
  expect("uses 25 cores of 24", [](Tiling& x, lower::Step&) { x.used_cores = 25; });
  expect("K is not covered exactly once", [](Tiling& x, lower::Step&) { x.core_shape[2] -= 8; });
  expect("of result 0 is never written", [](Tiling& x, lower::Step&) { --x.used_cores; });
  expect("already written", [](Tiling&, lower::Step& x) { --x.stores[0].target.map.row[0].stride; });
}

}  // namespace
}  // namespace fusemm::test
