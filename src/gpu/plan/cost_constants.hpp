// The constants of the cost model. tools/cost_model fits them to timings, and rewrites their values here.
#pragma once

namespace fusemm::gpu {

struct CostConstants {
  // Nanoseconds.
  double tma_launch = 1920;     ///< Until the first load of a kernel with TMA.
  double vector_launch = 2810;  ///< The same for the other main loops, with their first wait for memory.
  double plain_launch = 2220;   ///< The same for a kernel with no product.
  double early_start = 225;     ///< Saved by a kernel that prefetches beside the one before.
  double late_blocks = 215;     ///< Added where some SMs hold two blocks and others one.

  // Cycles of one SM.
  double load_latency = 1570;    ///< Of an operand's load from memory.
  double fix_up = 4110;          ///< For a split tile's counter.
  double second_round = 1790;    ///< Where blocks that share an SM take a second tile.
  double subtile = 48.7;         ///< For each subtile of an epilogue.
  double port = 56.4;            ///< For each load or reduction of a subtile.
  double subtile_latency = 639;  ///< Of a staged load that was not asked for in time.
  double thin_box = 1490;        ///< For a transposed box that is wider than its whole operand.
  double decoded_code = 7.27;    ///< For each 128 codes that are decoded in f32.

  // Bytes in a cycle, for one SM.
  double load_rate = 65.3;   ///< From the L2 cache, alone.
  double store_rate = 18.5;  ///< To it.
  double l2_rate = 44.3;     ///< From it, while all SMs load.

  // Shares of a rate that are reached.
  double memory_efficiency = 0.955;  ///< Of the memory's bandwidth.
  double one_warp_issue = 0.418;  ///< Of an SM's instructions, by an epilogue with a warp for each scheduler.
  double two_warp_issue = 0.475;  ///< The same with more.

  // Factors on the cost of an access.
  double split_sectors = 1.91;        ///< A TMA load whose lines start within sectors.
  double split_lines = 1.58;          ///< One whose lines start within cache lines.
  double split_stores = 1.33;         ///< A TMA store whose lines start within sectors.
  double transposed_subtiles = 1.56;  ///< A staged port that transposes.
  double lone_loads = 0.863;          ///< Loads of an SM whose neighbour is idle.
  double merged_loads = 0.703;        ///< Loads that neighbouring SMs make at once.

  // What an element costs a port, in bytes of its best accesses.
  double direct_access = 9.8;     ///< Divided by the elements of a vector.
  double coalesced_store = 2.66;  ///< Realigned in shared memory.
  double plain_access = 32.1;     ///< In instructions, for each vector of a kernel with no product.
  double plain_digit = 88.1;      ///< The same, for each further digit of its columns.

  // Shares of a cost that are added to it.
  double second_reader = 0.284;       ///< Of an operand that both halves of the cache wait for.
  double short_lines = 0.3;           ///< Of a TMA load, for each further line that a narrow slab takes.
  double overfetch = 0.38;            ///< Of a step, fetched past the end of a run along K.
  double imperfect_overlap = 0.0458;  ///< Of the shorter of the SMs' and the memory's times.
  double bare_tail = 0.351;           ///< Of the last epilogue, which nothing hides.
  double exposed = 0.816;             ///< Of the epilogues that overlap nothing.
  double unhidden = 0.331;            ///< Of the epilogues that overlap a main loop.

  // Time at the power limit, for each unit of time that a resource is busy.
  double math_energy = 0.165;  ///< The multipliers.

  // Cycles in a K step of each main loop.
  double wgmma_step_row = 0.0525;  ///< For each row of the tile. It decides between a tile and its transpose.
  double wgmma_decoded_row = 7.56;  ///< For each row of codes.
  double wgmma_chunk_wait = 256;    ///< Until a chunk's accumulators can be read.
  double mma_math = 0.732;          ///< For each cycle of multiplies at the peak rate.
  double mma_alone = 0.157;         ///< The same, divided by the blocks on the SM.
  double mma_copy = 3.07;           ///< For each 16 vectors that are copied.
  double mma_barrier = 156;         ///< For the step.
  double f64_math = 0.742;          ///< As mma_math, for f64.
  double f64_alone = 0.0865;        ///< As mma_alone.
  double simt_math = 0.724;         ///< As mma_math, for simt.
  double simt_copy = 1.9;           ///< As mma_copy.
  double gemv_math = 5.64;          ///< As mma_math, for gemv.
};

}  // namespace fusemm::gpu
