// The constants of the cost model. tools/cost_model fits them to timings, and rewrites their values here.
#pragma once

namespace fusemm::gpu {

struct CostConstants {
  // Nanoseconds.
  double tma_launch = 1440;      ///< Until the first load of a kernel with TMA.
  double vector_launch = 2090;   ///< The same for the other main loops, with their first wait for memory.
  double plain_launch = 1750;    ///< The same for a kernel with no product.
  double cluster_launch = 73.4;  ///< Added for each doubling of a cluster.
  double early_start = 295;      ///< Saved by a kernel that prefetches beside the one before.
  double late_blocks = 393;      ///< Added where some SMs hold two blocks and others one.

  // Cycles of one SM.
  double load_latency = 1270;  ///< Of an operand's load from memory.
  double fix_up = 3640;        ///< For a split tile's counter.
  double second_round = 973;   ///< Where blocks that share an SM take a second tile.
  double subtile = 110;        ///< For each subtile of an epilogue.
  double port = 17.7;          ///< For each load or reduction of a subtile.
  double decoded_code = 7.12;  ///< For each 128 codes that are decoded in f32.

  // Bytes in a cycle, for one SM.
  double load_rate = 75.8;  ///< From the L2 cache, alone.
  double store_rate = 20;   ///< To it.
  double l2_rate = 51;      ///< From it, while all SMs load.

  // Shares of a rate that are reached.
  double memory_efficiency = 0.991;  ///< Of the memory's bandwidth.
  double one_warp_issue = 0.34;   ///< Of an SM's instructions, by an epilogue with a warp for each scheduler.
  double two_warp_issue = 0.507;  ///< The same with more.

  // A factor on the time of small blocks, which may land on one SM while others are idle.
  double crowding = 1.08;

  // Factors on the cost of an access.
  double split_sectors = 1.67;        ///< A TMA load whose lines start within sectors.
  double split_lines = 1.17;          ///< One whose lines start within cache lines.
  double split_stores = 1.54;         ///< A TMA store whose lines start within sectors.
  double transposed_subtiles = 1.38;  ///< A staged port that transposes.
  double lone_loads = 0.814;          ///< Loads of an SM whose neighbour is idle.
  double merged_loads = 0.678;        ///< Loads that neighbouring SMs make at once.

  // What an element costs a port, in bytes of its best accesses.
  double direct_access = 12.6;    ///< Divided by the elements of a vector.
  double coalesced_store = 5.19;  ///< Realigned in shared memory.
  double plain_access = 54;       ///< In instructions, for each vector of a kernel with no product.
  double plain_digit = 88.1;      ///< The same, for each further digit of its columns.

  // Shares of a cost that are added to it.
  double second_reader = 0.611;  ///< Of an operand that both halves of the cache wait for.
  double requests = 0.0698;      ///< Of receiving a TMA load, for asking for it.
  double short_lines = 0.576;    ///< Of a TMA load, for each further line that a narrow slab takes.
  double overfetch = 0.723;      ///< Of a step, fetched past the end of a run along K.
  double short_rows = 0.109;     ///< Of a transposed operand that a cluster reads one line at a time.
  double idle_sms = 0.256;       ///< Of the memory's time, for the share of the SMs that ask for nothing.
  double round_pitch = 0.206;  ///< Of the L2 cache's time, for lines that lie a multiple of 512 bytes apart.
  double imperfect_overlap = 0.0923;  ///< Of the shorter of the SMs' and the memory's times.
  double bare_tail = 0.522;           ///< Of the last epilogue, which nothing hides.
  double exposed = 0.81;              ///< Of the epilogues that overlap nothing.
  double unhidden = 0.142;            ///< Of the epilogues that overlap a main loop.

  // Time at the power limit, for each unit of time that a resource is busy.
  double math_energy = 0.107;  ///< The multipliers.

  // Cycles in a K step of each main loop.
  double wgmma_step_row = 0.143;  ///< For each row of the tile. It decides between a tile and its transpose.
  double wgmma_decoded_row = 5.73;    ///< For each row of codes.
  double wgmma_scaled_sum = 2.66;     ///< For each 128 sums of their chunks.
  double wgmma_chunk_wait = 257;      ///< Until a chunk's accumulators can be read.
  double wgmma_gather = 243;          ///< For a producer that gathers rows.
  double wgmma_gathered_line = 3.27;  ///< For each of their lines.
  double mma_math = 0.739;            ///< For each cycle of multiplies at the peak rate.
  double mma_alone = 0.0261;          ///< The same, divided by the blocks on the SM.
  double mma_copy = 5;                ///< For each 16 vectors that are copied.
  double f64_math = 0.764;            ///< As mma_math, for f64.
  double f64_alone = 0.0589;          ///< As mma_alone.
  double simt_math = 0.919;           ///< As mma_math, for simt.
  double simt_copy = 13.2;            ///< As mma_copy.
  double gemv_math = 9.34;            ///< As mma_math, for gemv.
};

}  // namespace fusemm::gpu
