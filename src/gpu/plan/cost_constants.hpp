// The constants of the cost model. tools/cost_model fits them to timings, and rewrites their values here.
#pragma once

namespace fusemm::gpu {

struct CostConstants {
  // Nanoseconds.
  double tma_launch = 1140;      ///< Until the first load of a kernel with TMA.
  double vector_launch = 1790;  ///< The same for the other main loops, with their first wait for memory.
  double plain_launch = 1800;   ///< The same for a kernel with no product.
  double cluster_launch = 68.4;   ///< Added for each doubling of a cluster.
  double early_start = 235;     ///< Saved by a kernel that prefetches beside the one before.
  double late_blocks = 208;     ///< Added where some SMs hold two blocks and others one.

  // Cycles of one SM.
  double load_latency = 1070;    ///< Of an operand's load from memory.
  double fix_up = 3120;          ///< For a split tile's counter.
  double second_round = 923;    ///< Where blocks that share an SM take a second tile.
  double remote_signal = 0.943;    ///< For a warp to free a stage in another block of its cluster.
  double epilogue = 589;         ///< For each tile.
  double subtile = 114;         ///< For each subtile of an epilogue.
  double port = 14.1;              ///< For each load or reduction of a subtile.
  double subtile_latency = 219;  ///< Of a staged load that was not asked for in time.
  double thin_box = 143;        ///< For a transposed box that is wider than its whole operand.
  double decoded_code = 7.64;    ///< For each 128 codes that are decoded in f32.

  // Bytes in a cycle, for one SM.
  double load_rate = 83.1;    ///< From the L2 cache, alone.
  double store_rate = 21.6;  ///< To it.
  double l2_rate = 58.8;     ///< From it, while all SMs load.

  // Shares of a rate that are reached.
  double memory_efficiency = 0.97;  ///< Of the memory's bandwidth.
  double one_warp_issue = 0.43;  ///< Of an SM's instructions, by an epilogue with a warp for each scheduler.
  double two_warp_issue = 0.575;  ///< The same with more.

  // A factor on the time of small blocks, which may land on one SM while others are idle.
  double crowding = 1.07;

  // Factors on the cost of an access.
  double split_sectors = 1.89;         ///< A TMA load whose lines start within sectors.
  double split_lines = 1.1;          ///< One whose lines start within cache lines.
  double split_stores = 1.45;         ///< A TMA store whose lines start within sectors.
  double transposed_subtiles = 1.4;  ///< A staged port that transposes.
  double lone_loads = 0.809;            ///< Loads of an SM whose neighbour is idle.
  double merged_loads = 0.76;        ///< Loads that neighbouring SMs make at once.

  // What an element costs a port, in bytes of its best accesses.
  double direct_access = 12.4;    ///< Divided by the elements of a vector.
  double coalesced_store = 3.2;  ///< Realigned in shared memory.
  double plain_access = 10.3;     ///< In instructions, for each vector of a kernel with no product.
  double plain_digit = 88.1;      ///< The same, for each further digit of its columns.

  // Shares of a cost that are added to it.
  double second_reader = 0.581;      ///< Of an operand that both halves of the cache wait for.
  double requests = 0.224;             ///< Of receiving a TMA load, for asking for it.
  double short_lines = 0.591;          ///< Of a TMA load, for each further line that a narrow slab takes.
  double overfetch = 0.608;          ///< Of a step, fetched past the end of a run along K.
  double short_rows = 0.12;          ///< Of a transposed operand that a cluster reads one line at a time.
  double imperfect_overlap = 0.108;  ///< Of the shorter of the SMs' and the memory's times.
  double bare_tail = 0.55;          ///< Of the last epilogue, which nothing hides.
  double exposed = 0.699;            ///< Of the epilogues that overlap nothing.
  double unhidden = 0.113;           ///< Of the epilogues that overlap a main loop.

  // Time at the power limit, for each unit of time that a resource is busy.
  double math_energy = 0.135;  ///< The multipliers.

  // Cycles in a K step of each main loop.
  double wgmma_step_row = 0.245;  ///< For each row of the tile. It decides between a tile and its transpose.
  double wgmma_decoded_row = 7.32;  ///< For each row of codes.
  double wgmma_chunk_wait = 215;    ///< Until a chunk's accumulators can be read.
  double mma_math = 0.702;          ///< For each cycle of multiplies at the peak rate.
  double mma_alone = 0.121;         ///< The same, divided by the blocks on the SM.
  double mma_copy = 4.49;           ///< For each 16 vectors that are copied.
  double mma_barrier = 13.8;        ///< For the step.
  double f64_math = 0.727;           ///< As mma_math, for f64.
  double f64_alone = 0.292;         ///< As mma_alone.
  double simt_math = 0.84;          ///< As mma_math, for simt.
  double simt_copy = 12.3;             ///< As mma_copy.
  double gemv_math = 8.57;          ///< As mma_math, for gemv.
};

}  // namespace fusemm::gpu
