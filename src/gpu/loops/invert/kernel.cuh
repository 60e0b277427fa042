// Inverts an index, so that a scatter needs no atomics: see lower::Inversion. A block owns a range of one
// batch's places, which are the values that the index can have. It reads all of that batch's index, and
// counts in shared memory. Only integers are added atomically, so the result never varies.
#pragma once

#include "gpu/device/main_loop.cuh"

namespace fusemm::device {

template <class Spec>
struct PlaceRun {
  using Index = typename Spec::Index;
  using Places = IndexReader<Spec, Spec::kLookup>;
  static constexpr int kCount = Spec::kShape.tile_k;
  static constexpr int kWarps = Spec::kShape.warps();
  static constexpr int kThreads = kWarps * tile::kWarpSize;

  const typename Spec::Params& params;
  int batch = params.grid.schedule.tiles_per_batch.quotient(static_cast<int>(blockIdx.x));
  Index first = Index{params.grid.schedule.tiles_per_batch.remainder(static_cast<int>(blockIdx.x))} * kCount;
  int columns = params.grid.columns;

  /// Calls visit(column, its place less `first`) in every lane, for a warp's share of the columns in order. A
  /// column past the end has a place past the run.
  template <class Visit>
  FUSEMM_INLINE void each_column(Visit visit) const {
    constexpr int kInFlight = 8;
    const int share = (columns + kThreads - 1) / kThreads * tile::kWarpSize;
    const int start = warp_index() * share;
    const int end = tile::smaller(start + share, columns);
#pragma unroll 1
    for (int round = start; round < end; round += kInFlight * tile::kWarpSize) {
      const auto column = [&](int index) { return round + index * tile::kWarpSize + lane_index(); };
      typename Places::Entry entries[kInFlight];
#pragma unroll
      for (int index = 0; index < kInFlight; ++index)
        entries[index] = column(index) < end ? *Places::entry(params, batch, 0, column(index)) : 0;
#pragma unroll
      for (int index = 0; index < kInFlight; ++index) {
        const Index place = Places::place(params, entries[index]) - first;
        visit(column(index), column(index) < end ? place : kCount);
      }
    }
  }

  static FUSEMM_INLINE bool holds(Index place) { return place >= 0 && place < kCount; }

  static FUSEMM_INLINE void fill(int* cells, int count, int value) {
    for (int cell = threadIdx.x; cell < count; cell += kThreads) cells[cell] = value;
    __syncthreads();
  }
};

/// For a scatter that copies: of the columns with the same place, the last wins, and the others get -1.
template <class Spec, class Program>
struct WinnersKernel {
  static FUSEMM_INLINE void run(const typename Spec::Params& params) {
    using Run = PlaceRun<Spec>;
    const Run places{params};
    int* const last = &shared_at<int>(0);
    Run::fill(last, Run::kCount, -1);
    wait_for_earlier_kernels();
    places.each_column([&](int column, auto place) {
      if (Run::holds(place)) atomicMax(last + place, column);
    });
    __syncthreads();
    i64* const winners = global_at<i64>(params, Spec::kTableSlot) + places.batch * places.columns;
    places.each_column([&](int column, auto place) {
      if (Run::holds(place)) winners[column] = last[place] == column ? places.first + place : -1;
    });
  }
};

/// For a scatter that adds: lists the columns of each place, by a counting sort. Each warp has its own
/// counts, which keeps the members in order.
template <class Spec, class Program>
class ListsKernel {
 public:
  static FUSEMM_INLINE void run(const typename Spec::Params& params) {
    const Run places{params};
    Run::fill(counts(0), (Run::kWarps + 1) * Run::kCount + 1, 0);
    wait_for_earlier_kernels();
    int* const own = counts(warp_index());
    int earlier = 0;
    places.each_column([&](int, auto place) {
      earlier += place < 0 ? 1 : 0;
      if (Run::holds(place)) atomicAdd(own + place, 1);
    });
    atomicAdd(earlier_members(), earlier);
    __syncthreads();
    number_warps();
    __syncthreads();
    if (warp_index() == 0) number_places(places);
    __syncthreads();
    int* const members = global_at<int>(params, Spec::kTableSlot + 1);
    places.each_column([&](int column, auto place) {
      const u32 holders = __ballot_sync(kAllLanes, Run::holds(place));
      if (Run::holds(place)) {
        const u32 peers = __match_any_sync(holders, static_cast<int>(place));
        const int rank = __popc(peers & ((1U << lane_index()) - 1));
        const int before = own[place];
        members[starts()[place] + before + rank] = column;
        __syncwarp(holders);
        if (rank == 0) own[place] = before + __popc(peers);
      }
      __syncwarp();
    });
  }

 private:
  using Run = PlaceRun<Spec>;

  static FUSEMM_INLINE int* counts(int warp) { return &shared_at<int>(0) + warp * Run::kCount; }
  static FUSEMM_INLINE int* starts() { return counts(Run::kWarps); }
  static FUSEMM_INLINE int* earlier_members() { return counts(Run::kWarps + 1); }

  /// An exclusive scan over the warps, for each place. `starts` gets the totals.
  static FUSEMM_INLINE void number_warps() {
    for (int place = threadIdx.x; place < Run::kCount; place += Run::kThreads) {
      int total = 0;
      for (int warp = 0; warp < Run::kWarps; ++warp) {
        const int count = counts(warp)[place];
        counts(warp)[place] = total;
        total += count;
      }
      starts()[place] = total;
    }
  }

  /// By one warp. An exclusive scan of `starts` over the places, which is also written to the table.
  static FUSEMM_INLINE void number_places(const Run& places) {
    const i64 extent = places.params.words[Run::Places::ref().extent_slot()];
    int* const table = global_at<int>(places.params, Spec::kTableSlot) + places.batch * (extent + 1);
    int before = places.batch * places.columns + *earlier_members();
    for (int place = lane_index(); place < Run::kCount; place += tile::kWarpSize) {
      const int count = starts()[place];
      const int through = running_sum(count);
      starts()[place] = before + through - count;
      if (places.first + place <= extent) table[places.first + place] = starts()[place];
      before += __shfl_sync(kAllLanes, through, tile::kWarpSize - 1);
    }
  }
};

}  // namespace fusemm::device
