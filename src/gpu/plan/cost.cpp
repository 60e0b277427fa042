// A launch takes as long as its busiest SM, its memory traffic or, at the power limit, its energy. The
// constants are fitted to an H100, and scaled to other chips by their rates.
#include "gpu/plan/cost.hpp"

#include <cmath>

#include "core/integers.hpp"
#include "gpu/plan/tensors.hpp"
#include "gpu/plan/work.hpp"

namespace fusemm::gpu {
namespace {

// Nanoseconds.
constexpr double kLaunch = 899;
constexpr double kPlainLaunch = 2350;
constexpr double kSmallLaunch = 851;
constexpr double kClusterLaunch = 178;
constexpr double kEarlyStart = 119;
constexpr double kIdleStart = 200;
constexpr double kLateBlocks = 628;

// Cycles of one SM.
constexpr double kLatency = 1440;
constexpr double kFixUp = 2570;
constexpr double kFixUpPart = 446;
constexpr double kTile = 35.5;
constexpr double kSecondTeam = 120;
constexpr double kSecondRound = 1170;
constexpr double kPiece = 78.2;
constexpr double kPort = 38.3;
constexpr double kPieceLatency = 1080;
constexpr double kStep = 4.71;
constexpr double kStepForARow = 0.43;
constexpr double kShortStepForARow = 1.2;
constexpr double kMmaBarrier = 70;
constexpr double kDecodedRow = 5.03;
constexpr double kWaitForChunk = 243;
constexpr double kThinBox = 760;
constexpr double kSharedRead = 0.499;

// Bytes in a cycle, for one SM.
constexpr double kLoadRate = 66.5;
constexpr double kStoreRate = 25.1;
constexpr double kL2Rate = 44.6;

// Shares of a rate that are reached.
constexpr double kMemoryEfficiency = 0.978;
constexpr double kIssueOfOneWarp = 0.525;
constexpr double kIssueOfTwoWarps = 0.594;
constexpr double kCopyingEfficiency = 0.92;

// Factors on the cost of an access.
constexpr double kSplitSectors = 2.32;
constexpr double kSplitLines = 1.38;
constexpr double kSplitStores = 2.05;
constexpr double kLoneLoads = 0.94;
constexpr double kMergedLoads = 0.851;
constexpr double kWrite = 0.72;

// Shares of a cost that are added to it.
constexpr double kOwnStraddling = 0.67;
constexpr double kStreamedMisses = 0.761;
constexpr double kStreamedRereads = 0.246;
constexpr double kSecondReader = 0.609;
constexpr double kOverfetch = 0.6;
constexpr double kPartialSums = 1.05;
constexpr double kIdleMemory = 0.118;
constexpr double kImperfectOverlap = 0.0867;

// Time at the power limit, for each unit of time that a resource is busy.
constexpr double kMathEnergy = 0.533;
constexpr double kCrowdedMathEnergy = 0.96;
constexpr double kL2Energy = 0.23;
constexpr double kSharedEnergy = 0.0526;
constexpr double kMemoryEnergy = 0.351;
constexpr double kEpilogueEnergy = 0.148;

// Shares of an epilogue's time.
constexpr double kBareTail = 0.626;
constexpr double kUnhidden = 0.29;
constexpr double kTransposedPieces = 1.56;
constexpr double kPlainStores = 11.5;
constexpr double kCoalescedStores = 4.5;

// Facts.
constexpr double kLanes = 128;

double real(std::int64_t count) { return static_cast<double>(count); }

/// A maximum with a rounded corner: two limits that are both near slow each other down.
double blend(double a, double b) {
  const auto eighth = [](double x) { return x * x * x * x * x * x * x * x; };
  return std::sqrt(std::sqrt(std::sqrt(eighth(a) + eighth(b))));
}

/// For one row and one k.
double left_bytes(const Launch& launch) {
  const bool decodes = launch.work->left_codes.is_decoded();
  return decodes ? launch.shape.decoding.code_bits() / 8.0 : real(bytes_of(launch.left.dtype));
}
double right_bytes(const Launch& launch) { return real(bytes_of(launch.right.dtype)); }

/// Multiply-adds of one SM in a cycle.
double math_rate(const Launch& launch, const Gpu& gpu) {
  const bool is_f64 = launch.work->accumulator == DType::f64;
  if (launch.loop > Loop::mma) return is_f64 ? gpu.f64_rate : gpu.f32_rate;
  return is_f64 ? gpu.f64_tensor_rate : gpu.tensor_rate * 2 / right_bytes(launch);
}

/// Narrow accesses take as many instructions as wide ones.
double copy_cycles(const Operand& operand, int rows, int depth) {
  const bool is_strided = !operand.ref.rows.contiguous && !operand.ref.columns.contiguous;
  return rows * depth * (is_strided ? 8.0 : 1.0) / operand.ref.vector / 16;
}

/// What wgmma reads of shared memory in one step.
double shared_cycles(const Launch& launch) {
  const tile::Shape& shape = launch.shape;
  const double right = shape.tile_rows() * shape.tile_columns() / 64.0;
  return launch.work->left_codes.is_decoded() ? 2 * right : shape.tile_rows() + right;
}

double wgmma_cycles(const Launch& launch, double math, double neighbours) {
  const tile::Shape& shape = launch.shape;
  const bool decodes = launch.work->left_codes.is_decoded();
  const double busy =
      blend(math, shared_cycles(launch) * kSharedRead) + kStep + kStepForARow * shape.tile_rows();
  if (!decodes && shape.chunk_steps != 1) return busy;
  // A warpgroup that waits for its chunk leaves the tensor cores to the others.
  const double sums = shape.chunk_steps > 0 ? shape.tile_rows() * shape.tile_columns() / kLanes : 0;
  const double decoding = sums + (decodes ? shape.tile_rows() * kDecodedRow : 0);
  const double warpgroups = neighbours * shape.warps() / tile::kWarpgroupWarps;
  return blend(blend(busy, decoding), (busy + decoding) / warpgroups + kWaitForChunk / neighbours);
}

/// Of one block's K step, while `neighbours` blocks share the SM.
double math_cycles(const Launch& launch, const Gpu& gpu, double neighbours) {
  const tile::Shape& shape = launch.shape;
  const double math = real(shape.tile_rows()) * shape.tile_columns() * shape.tile_k / math_rate(launch, gpu);
  if (launch.loop == Loop::wgmma) return wgmma_cycles(launch, math, neighbours);

  const double left = copy_cycles(launch.left, shape.tile_rows(), shape.tile_k);
  const double right = copy_cycles(launch.right, shape.tile_columns(), shape.tile_k);
  const double decoding =
      launch.work->left_codes.is_decoded() ? 5 * shape.tile_rows() * shape.tile_k / kLanes : 0;
  const double reuse = 1.0 / shape.thread_rows() + 1.0 / shape.thread_columns();
  if (launch.loop == Loop::gemv) return 3 * math + left + decoding;
  if (launch.loop == Loop::simt) return math * (0.85 + 1.2 * reuse) + left + right;
  if (launch.work->accumulator == DType::f64) return math * (0.8 + reuse / 4 + 0.35 / neighbours);
  // Hopper gives its full rate to wgmma alone.
  return math * (gpu.has_wgmma() ? 1.5 : 1) * (0.75 + reuse + 0.05 / neighbours) + 2 * (left + right) +
         kMmaBarrier + decoding * shape.map.columns.warps;
}

/// Between the lines of a tensor that TMA moves.
std::int64_t pitch_bytes(const Launch& launch, const tile::TensorRef& ref) {
  return launch.tables.maps[ref.slot].stride_bytes[1];
}

/// How much more an operand's loads cost TMA and the L2 cache when its lines start within those of the cache.
double straddling(const Launch& launch, const Operand& operand) {
  if (launch.loop != Loop::wgmma) return 1;
  const std::int64_t pitch = pitch_bytes(launch, operand.ref);
  return pitch % kSectorBytes != 0 ? kSplitSectors : pitch % tile::kLineBytes != 0 ? kSplitLines : 1;
}

/// TMA is slow to fill a transposed box of which the whole operand is only a part.
double thin_box_cycles(const Launch& launch) {
  const auto cycles = [](const Operand& operand, std::int64_t rows) {
    const bool is_thin = operand.ref.transposed() && rows < tile::BoxCut::kSlabRows;
    return is_thin ? kThinBox / operand.cut.sharers : 0;
  };
  return cycles(launch.left, launch.grid.rows) + cycles(launch.right, launch.grid.columns);
}

double step_cycles(const Launch& launch, const Gpu& gpu, double neighbours) {
  const tile::Shape& shape = launch.shape;
  const int in_flight = launch.loop == Loop::gemv ? 4 : std::max(shape.stages - 1, 1);
  const auto straddled = [&](const Operand& operand) {
    return 1 + kOwnStraddling * (straddling(launch, operand) - 1) / std::max(operand.cut.sharers, 1);
  };
  const double bytes = shape.tile_k * (left_bytes(launch) * shape.tile_rows() * straddled(launch.left) +
                                       right_bytes(launch) * shape.tile_columns() * straddled(launch.right));
  // Two SMs share a port to the L2 cache, and the hardware gives each pair one block first.
  const double pace = 2 * launch.blocks() <= gpu.sms && shape.cluster_size() == 1 ? kLoneLoads : 1;
  const double loads = pace * bytes / kLoadRate + (launch.loop == Loop::wgmma ? thin_box_cycles(launch) : 0);
  return blend(std::max(math_cycles(launch, gpu, neighbours), loads), kLatency / in_flight / neighbours);
}

/// What a port costs an SM for one element, in bytes of its best accesses.
double port_bytes(const Port& port, DType dtype) {
  const double bytes = real(bytes_of(dtype));
  if (port.ref.rows.count == 0 || port.ref.columns.count == 0) return 0;
  if (port.ref.tma_rank > 0) return port.ref.transposed() ? kTransposedPieces * bytes : bytes;
  if (port.kind == PortKind::coalesced_store) return kCoalescedStores;
  return std::max(bytes, 2 * kPlainStores / port.ref.vector);
}

double epilogue_cycles(const Launch& launch) {
  const lower::Step& step = launch.work->step;
  const tile::FragmentMap& map = launch.shape.map;
  double traffic = 0;
  for (std::size_t i = 0; i < step.loads.size(); ++i)
    traffic += port_bytes(launch.loads[i], step.loads[i].dtype) / kLoadRate;
  for (std::size_t i = 0; i < step.stores.size(); ++i) {
    const Port& port = launch.stores[i];
    const bool straddles = port.ref.tma_rank > 0 && pitch_bytes(launch, port.ref) % kSectorBytes != 0;
    traffic += port_bytes(port, step.stores[i].target.dtype) * (straddles ? kSplitStores : 1) / kStoreRate;
  }
  // With one warp to a scheduler, nothing fills the gaps between dependent instructions.
  const double issue = map.warps() > 4 ? kIssueOfTwoWarps : kIssueOfOneWarp * map.warps() / 4;
  const double each = blend(program_weight(step) / (kLanes * issue), traffic);
  const int depth = launch.shape.load_depth;
  const double waits = depth > 0 ? kPieceLatency * (map.pieces() - depth) / depth : 0;
  return kTile + waits +
         (kPiece + kPort * real(std::ssize(step.loads) + std::ssize(step.reductions))) * map.pieces() +
         each * map.rows.extent() * map.columns.extent();
}

double fix_up_cycles(const Launch& launch) {
  const tile::Schedule& schedule = launch.grid.schedule;
  if (launch.shape.split != tile::Split::fix_up || schedule.shares <= schedule.split_tiles) return 0;
  const double bytes =
      real(bytes_of(launch.work->accumulator)) * launch.shape.tile_rows() * launch.shape.tile_columns();
  const double parts = std::ceil(1.0 * schedule.shares / schedule.split_tiles);
  const double pieces = schedule.shares % schedule.split_tiles == 0 ? 1 : 2;
  return pieces * (kFixUp + bytes / kStoreRate) + (parts - 1) * (bytes / kLoadRate + kFixUpPart);
}

bool shares_sms(const Launch& launch) { return launch.loop == Loop::wgmma && launch.resident_blocks > 1; }

/// The share of the tiles that are streamed. Neighbours are then at different K, and miss one another's
/// loads.
double streamed_share(const tile::Schedule& schedule) {
  const bool streams = schedule.shares % std::max(schedule.split_tiles, 1) != 0;
  return streams ? real(schedule.split_tiles) / schedule.tiles : 0;
}

/// Of the SM with the most work, up to the end of its last main loop.
double sm_cycles(const Launch& launch, const Gpu& gpu, int sms) {
  const tile::Schedule& schedule = launch.grid.schedule;
  const std::int64_t places = usable_sms(sms, launch.shape.cluster_size()) / launch.shape.cluster_size();
  const std::int64_t turns = ceil_div(schedule.shares + schedule.tiles - schedule.split_tiles, places);
  const std::int64_t shares = std::min(ceil_div(schedule.shares, places), turns);
  const double steps =
      real((turns - shares) * schedule.k_steps.value +
           shares * ceil_div(schedule.share_numerator.value, schedule.share_denominator.value));
  const double neighbours = real(std::min<std::int64_t>(turns, launch.resident_blocks));
  const bool has_short_step = launch.grid.depth % launch.shape.tile_k != 0;
  const double short_steps =
      has_short_step ? real(turns * (launch.shape.tile_rows() + launch.shape.tile_columns())) : 0;
  const double main = steps * step_cycles(launch, gpu, neighbours) + kShortStepForARow * short_steps +
                      (launch.shape.teams > 1 ? kSecondTeam : 0) +
                      (shares_sms(launch) && turns > launch.resident_blocks ? kSecondRound : 0);
  const double epilogue = epilogue_cycles(launch);
  const double refill = launch.loop == Loop::wgmma ? 0 : kLatency / neighbours;
  const double epilogues = real(turns - 1) * (epilogue + refill);
  const bool overlaps = launch.shape.teams > 1 || neighbours > 1;
  return overlaps ? blend(main, (main + epilogues) / 2) + kUnhidden * epilogues : main + epilogues;
}

/// What the SMs draw from the L2 cache for the operands.
double operand_traffic(const Launch& launch) {
  const tile::Shape& shape = launch.shape;
  const tile::Grid& grid = launch.grid;
  const double rows = real(grid.rows * shape.left_panels) * grid.schedule.tile_columns;
  const double columns = real(grid.columns * shape.right_panels *
                              ceil_div(grid.rows, shape.map.rows.extent() * shape.cluster_rows));
  // Neighbouring SMs that ask for the same lines at once are served together.
  const bool merges = shape.cluster_size() == 1 && grid.schedule.band_height.value > 1;
  return (rows * left_bytes(launch) * straddling(launch, launch.left) +
          (merges ? kMergedLoads : 1) * columns * right_bytes(launch) * straddling(launch, launch.right)) *
         real(grid.depth) * real(launch.work->step.batches);
}

double memory_traffic(const Work& work) {
  double bytes = 0;
  for (const auto* accesses : {&work.left, &work.right, &work.step.loads, &work.left_codes.scales}) {
    for (const lower::Access& access : *accesses) bytes += distinct_bytes(access);
  }
  for (const lower::Store& store : work.step.stores) bytes += kWrite * distinct_bytes(store.target);
  return bytes;
}

/// What a product's schedule adds to the traffic that no schedule avoids.
double added_memory_traffic(const Launch& launch) {
  const tile::Shape& shape = launch.shape;
  const tile::Schedule& schedule = launch.grid.schedule;
  const double parts = schedule.shares > 0 ? real(schedule.shares) / schedule.split_tiles : 1;
  const auto added = [&](const std::vector<lower::Access>& panels, const Operand& operand, double readers) {
    // The cache has two halves, which both wait for a line that is new. It also fetches past a short run.
    const double overfetch = operand.ref.transposed() ? 0 : parts / real(schedule.k_steps.value);
    return real(std::ssize(panels)) * distinct_bytes(panels.front()) *
           (kSecondReader * (1 - 1 / readers) + kOverfetch * overfetch);
  };
  const double across = schedule.tile_columns;
  const double partial_sums = real(bytes_of(launch.work->accumulator)) * schedule.shares *
                              shape.cluster_size() * shape.tile_rows() * shape.tile_columns();
  return added(launch.work->left, launch.left, across) +
         added(launch.work->right, launch.right, real(schedule.tiles_per_batch.value) / across) +
         (shape.split == tile::Split::fix_up ? kPartialSums * partial_sums : 0) +
         kStreamedRereads * streamed_share(schedule) * operand_traffic(launch);
}

/// A kernel starts sooner if it finds room beside the one before it.
double start_ns(const Launch& launch, int sms) {
  if (launch.loop != Loop::wgmma) return kPlainLaunch;
  const int blocks = launch.blocks();
  const double room = std::clamp(real(sms) * launch.resident_blocks / blocks - 1, 0.0, 1.0);
  const bool some_wait = shares_sms(launch) && blocks > sms && blocks < 2 * sms;
  return kLaunch + (launch.shape.cluster_size() > 1 ? kClusterLaunch : 0) + (some_wait ? kLateBlocks : 0) -
         (launch.shape.prefetches ? kEarlyStart : 0) - kIdleStart * room;
}

double fold_ns(const Launch& launch, const Gpu& gpu) {
  double bytes = 0;
  for (const FoldPlan& plan : launch.folds)
    bytes += real(plan.fold.slots * plan.fold.outputs) * plan.state_bytes;
  return launch.folds.empty() ? 0 : kSmallLaunch + bytes / gpu.memory_bytes_per_ns;
}

/// Spread over all SMs. Padding is zeros, which cost next to nothing.
double energy_cycles(const Launch& launch, const Gpu& gpu, double l2_cycles) {
  const Work& work = *launch.work;
  const tile::Shape& shape = launch.shape;
  const double elements = real(work.step.batches * work.step.rows) * real(work.step.columns);
  const double products = elements * panels_of(work) * real(work.depth);
  const double steps = products / shape.tile_rows() / shape.tile_columns() / shape.tile_k;
  const bool is_crowded = shape.teams == 1 && shape.accumulators() > 160;
  const double busy = (is_crowded ? kCrowdedMathEnergy : kMathEnergy) * products / math_rate(launch, gpu) +
                      kSharedEnergy * steps * (launch.loop == Loop::wgmma ? shared_cycles(launch) : 0) +
                      kEpilogueEnergy * elements * program_weight(work.step) / kLanes;
  return busy / gpu.sms + kL2Energy * l2_cycles;
}

}  // namespace

double estimate_ns(const Launch& launch, const Gpu& gpu, int sms) {
  const double efficiency = kMemoryEfficiency * (launch.loop == Loop::mma ? kCopyingEfficiency : 1);
  const double needed_ns = memory_traffic(*launch.work) / gpu.memory_bytes_per_ns / efficiency;
  if (launch.loop > Loop::gemv) return kSmallLaunch + needed_ns + fold_ns(launch, gpu);
  const double idle_share = std::max(1 - real(launch.blocks()) / sms, 0.0);
  const double memory_ns =
      (needed_ns + added_memory_traffic(launch) / gpu.memory_bytes_per_ns) * (1 + kIdleMemory * idle_share);
  const double l2_cycles = (1 + kStreamedMisses * streamed_share(launch.grid.schedule)) *
                           operand_traffic(launch) / (kL2Rate * gpu.sms);
  const double sm_ns = blend(sm_cycles(launch, gpu, sms), l2_cycles) / gpu.cycles_per_ns;
  const double energy_ns =
      energy_cycles(launch, gpu, l2_cycles) / gpu.cycles_per_ns + kMemoryEnergy * memory_ns;
  const double tail_ns = (epilogue_cycles(launch) + fix_up_cycles(launch)) / gpu.cycles_per_ns;
  const double overlapped_ns = blend(blend(sm_ns + (1 - kBareTail) * tail_ns, memory_ns), energy_ns) +
                               kImperfectOverlap * std::min(sm_ns, memory_ns);
  return start_ns(launch, sms) + overlapped_ns + kBareTail * tail_ns + fold_ns(launch, gpu);
}

}  // namespace fusemm::gpu
