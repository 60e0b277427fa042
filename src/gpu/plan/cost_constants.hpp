// The constants of the cost model. tools/cost_model fits them to timings, and rewrites their values here.
#pragma once

namespace fusemm::gpu {

struct CostConstants {
  // Nanoseconds.
  double tma_launch = 1090;     ///< Until the first load of a kernel with TMA.
  double vector_launch = 1660;  ///< The same for the other main loops, with their first wait for memory.
  double plain_launch = 1790;   ///< The same for a kernel with no product.
  double cluster_launch = 67;   ///< Added for each doubling of a cluster.
  double early_start = 283;     ///< Saved by a kernel that prefetches beside the one before.
  double late_blocks = 266;     ///< Added where some SMs hold two blocks and others one.

  // Cycles of one SM.
  double load_latency = 1120;    ///< Of an operand's load from memory.
  double fix_up = 3380;          ///< For a split tile's counter.
  double second_round = 792;     ///< Where blocks that share an SM take a second tile.
  double remote_signal = 0.602;  ///< For a warp to free a stage in another block of its cluster.
  double epilogue = 619;         ///< For each tile.
  double subtile = 116;          ///< For each subtile of an epilogue.
  double port = 16.1;            ///< For each load or reduction of a subtile.
  double decoded_code = 7.62;    ///< For each 128 codes that are decoded in f32.

  // Bytes in a cycle, for one SM.
  double load_rate = 78.7;   ///< From the L2 cache, alone.
  double store_rate = 20.3;  ///< To it.
  double l2_rate = 109;      ///< From it, while all SMs load.

  // Shares of a rate that are reached.
  double memory_efficiency = 0.951;  ///< Of the memory's bandwidth.
  double one_warp_issue = 0.429;  ///< Of an SM's instructions, by an epilogue with a warp for each scheduler.
  double two_warp_issue = 0.592;  ///< The same with more.

  // A factor on the time of small blocks, which may land on one SM while others are idle.
  double crowding = 1.07;

  // Factors on the cost of an access.
  double split_sectors = 1.82;       ///< A TMA load whose lines start within sectors.
  double split_lines = 1.21;         ///< One whose lines start within cache lines.
  double split_stores = 1.35;        ///< A TMA store whose lines start within sectors.
  double transposed_subtiles = 1.4;  ///< A staged port that transposes.
  double lone_loads = 0.796;         ///< Loads of an SM whose neighbour is idle.
  double merged_loads = 0.77;        ///< Loads that neighbouring SMs make at once.

  // What an element costs a port, in bytes of its best accesses.
  double direct_access = 11.5;    ///< Divided by the elements of a vector.
  double coalesced_store = 3.93;  ///< Realigned in shared memory.
  double plain_access = 12.9;     ///< In instructions, for each vector of a kernel with no product.
  double plain_digit = 88.1;      ///< The same, for each further digit of its columns.

  // Shares of a cost that are added to it.
  double second_reader = 0.619;       ///< Of an operand that both halves of the cache wait for.
  double requests = 0.125;            ///< Of receiving a TMA load, for asking for it.
  double short_lines = 0.57;          ///< Of a TMA load, for each further line that a narrow slab takes.
  double overfetch = 0.641;           ///< Of a step, fetched past the end of a run along K.
  double short_rows = 0.0878;         ///< Of a transposed operand that a cluster reads one line at a time.
  double imperfect_overlap = 0.0867;  ///< Of the shorter of the SMs' and the memory's times.
  double bare_tail = 0.528;           ///< Of the last epilogue, which nothing hides.
  double exposed = 0.68;              ///< Of the epilogues that overlap nothing.
  double unhidden = 0.1;              ///< Of the epilogues that overlap a main loop.

  // Time at the power limit, for each unit of time that a resource is busy.
  double math_energy = 0.102;  ///< The multipliers.
  double l2_energy = 0.15;     ///< The L2 cache.

  // Cycles in a K step of each main loop.
  double wgmma_step_row = 0.222;  ///< For each row of the tile. It decides between a tile and its transpose.
  double wgmma_decoded_row = 6.16;    ///< For each row of codes.
  double wgmma_chunk_wait = 229;      ///< Until a chunk's accumulators can be read.
  double wgmma_gather = 201;          ///< For a producer that gathers rows.
  double wgmma_gathered_line = 3.52;  ///< For each of their lines.
  double mma_math = 0.75;             ///< For each cycle of multiplies at the peak rate.
  double mma_alone = 0.0875;          ///< The same, divided by the blocks on the SM.
  double mma_copy = 4.57;             ///< For each 16 vectors that are copied.
  double f64_math = 0.797;            ///< As mma_math, for f64.
  double f64_alone = 0.225;           ///< As mma_alone.
  double simt_math = 0.832;           ///< As mma_math, for simt.
  double simt_copy = 12.4;            ///< As mma_copy.
  double gemv_math = 7.92;            ///< As mma_math, for gemv.
};

}  // namespace fusemm::gpu
