// The constants of the cost model. tools/cost_model fits them to timings, and rewrites their values here.
#pragma once

namespace fusemm::gpu {

struct CostConstants {
  // Nanoseconds.
  double tma_launch = 899;      ///< Until the first load of a kernel with TMA.
  double vector_launch = 2350;  ///< The same for the other main loops, with their first wait for memory.
  double plain_launch = 851;    ///< The same for a kernel with no product.
  double cluster_launch = 178;  ///< Added for clusters.
  double early_start = 119;     ///< Saved by a kernel that prefetches beside the one before.
  double idle_start = 200;      ///< Saved where the kernel before leaves SMs free.
  double late_blocks = 628;     ///< Added where some SMs hold two blocks and others one.

  // Cycles of one SM.
  double load_latency = 1440;     ///< Of an operand's load from memory.
  double fix_up = 2570;           ///< For a split tile's counter.
  double fix_up_part = 446;       ///< For each further part that is added.
  double tile = 35.5;             ///< For each epilogue.
  double second_consumer = 120;   ///< Until ping-pong is under way.
  double second_round = 1170;     ///< Where blocks that share an SM take a second tile.
  double subtile = 78.2;          ///< For each subtile of an epilogue.
  double port = 38.3;             ///< For each load or reduction of a subtile.
  double subtile_latency = 1080;  ///< Of a staged load that was not asked for in time.
  double short_step_row = 1.2;    ///< For each row of a step that K does not fill.
  double thin_box = 760;          ///< For a transposed box of which the whole operand is only a part.
  double decoded_code = 5;        ///< For each 128 codes that are decoded in f32.

  // Bytes in a cycle, for one SM.
  double load_rate = 66.5;   ///< From the L2 cache, alone.
  double store_rate = 25.1;  ///< To it.
  double l2_rate = 44.6;     ///< From it, while all SMs load.

  // Shares of a rate that are reached.
  double memory_efficiency = 0.978;  ///< Of the memory's bandwidth.
  double vector_efficiency = 0.92;   ///< Of that, by tensor cores that cp.async feeds.
  double one_warp_issue = 0.525;  ///< Of an SM's instructions, by an epilogue with a warp for each scheduler.
  double two_warp_issue = 0.594;  ///< The same with more.
  double plain_issue = 1.5;       ///< The same, by a kernel with no product.

  // Factors on the cost of an access.
  double split_sectors = 2.32;        ///< A TMA load whose lines start within sectors.
  double split_lines = 1.38;          ///< One whose lines start within cache lines.
  double split_stores = 2.05;         ///< A TMA store whose lines start within sectors.
  double transposed_subtiles = 1.56;  ///< A staged port that transposes.
  double lone_loads = 0.94;           ///< Loads of an SM whose neighbour is idle.
  double merged_loads = 0.851;        ///< Loads that neighbouring SMs make at once.
  double write = 0.72;                ///< A write to memory, beside a read.

  // What an element costs a port, in bytes of its best accesses.
  double direct_access = 23;     ///< Divided by the elements of a vector.
  double coalesced_store = 4.5;  ///< Realigned in shared memory.
  double plain_access = 4;       ///< In instructions, for each vector of a kernel with no product.

  // Shares of a cost that are added to it.
  double own_straddling = 0.67;       ///< Of what split lines cost the cache, for the SM itself.
  double streamed_misses = 0.761;     ///< Of L2 traffic, where stream-K puts neighbours at different K.
  double streamed_rereads = 0.246;    ///< Of that traffic, for the memory.
  double second_reader = 0.609;       ///< Of an operand that both halves of the cache wait for.
  double overfetch = 0.6;             ///< Of a step, fetched past the end of a run along K.
  double partial_sums = 1.05;         ///< Of a fix-up's bytes, for the memory.
  double idle_memory = 0.118;         ///< Of the memory's time, if no SM were loading.
  double imperfect_overlap = 0.0867;  ///< Of the shorter of the SMs' and the memory's times.
  double bare_tail = 0.626;           ///< Of the last epilogue, which nothing hides.
  double unhidden = 0.29;             ///< Of the epilogues that overlap a main loop.

  // Time at the power limit, for each unit of time that a resource is busy.
  double math_energy = 0.533;         ///< The multipliers.
  double crowded_math_energy = 0.96;  ///< The same, with over 160 accumulators in a thread and no ping-pong.
  double l2_energy = 0.23;            ///< The L2 cache.
  double shared_energy = 0.0526;      ///< The tensor cores' reads of shared memory.
  double memory_energy = 0.351;       ///< The memory.
  double epilogue_energy = 0.148;     ///< The program's instructions.

  // Cycles in a K step of each main loop.
  double wgmma_step = 4.71;         ///< For the step.
  double wgmma_step_row = 0.43;     ///< For each row of the tile.
  double wgmma_decoded_row = 5.03;  ///< For each row of codes.
  double wgmma_chunk_wait = 243;    ///< Until a chunk's accumulators can be read.
  double shared_line = 0.499;       ///< For each line that the tensor cores read of shared memory.
  double mma_math = 0.75;           ///< For each cycle of multiplies at the peak rate.
  double mma_reads = 1;             ///< The same, times the operands read for each multiply.
  double mma_alone = 0.05;          ///< The same, divided by the blocks on the SM.
  double mma_copy = 2;              ///< For each 16 vectors that are copied.
  double mma_barrier = 70;          ///< For the step.
  double f64_math = 0.8;            ///< As mma_math, for f64.
  double f64_reads = 0.25;          ///< As mma_reads.
  double f64_alone = 0.35;          ///< As mma_alone.
  double simt_math = 0.85;          ///< As mma_math, for simt.
  double simt_reads = 1.2;          ///< As mma_reads.
  double simt_copy = 1;             ///< As mma_copy.
  double gemv_math = 3;             ///< As mma_math, for gemv.
};

}  // namespace fusemm::gpu
