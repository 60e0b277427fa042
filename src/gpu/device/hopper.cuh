// Hopper's instructions: barriers in shared memory, clusters, TMA and the bookkeeping of wgmma.
#pragma once

#include "gpu/device/ptx.cuh"
#include "gpu/tile/params.hpp"

namespace fusemm::device {

#ifdef FUSEMM_DEBUG
constexpr bool kIsDebug = true;
#else
constexpr bool kIsDebug = false;
#endif

/// True in one lane, the same one every time.
FUSEMM_INLINE bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen != 0;
}

struct Barrier {
  u32 address;

  FUSEMM_INLINE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  FUSEMM_INLINE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  /// Arrives at the same barrier of another block of the cluster.
  FUSEMM_INLINE void arrive_in(u32 rank) const {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address),
        "r"(rank)
        : "memory");
  }

  FUSEMM_INLINE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  /// Arrives when this thread's copies by cp.async have landed.
  FUSEMM_INLINE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  /// Until the phase of this parity is complete. A new barrier counts as having completed an odd one.
  FUSEMM_INLINE void wait(u32 parity) const {
    if constexpr (kIsDebug) {
      constexpr i64 kPatienceCycles = 4'000'000'000;
      for (const i64 start = clock64(); !passed(parity);) {
        if (clock64() - start > kPatienceCycles) __trap();
      }
    } else {
      while (!passed(parity)) {
      }
    }
  }

 private:
  FUSEMM_INLINE bool passed(u32 parity) const {
    u32 done;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(address), "r"(parity)
        : "memory");
    return done != 0;
  }
};

/// Makes newly initialised barriers visible to TMA and to every thread of the cluster.
template <bool kInCluster>
FUSEMM_INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if constexpr (kInCluster) {
    asm volatile("barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
  }
}

/// Stores 16 bytes in another block of the cluster, and counts them at that block's barrier.
FUSEMM_INLINE void store_in(u32 rank, u32 address, const Chunk& words, Barrier barrier) {
  asm volatile(
      "{ .reg .b32 to, counter; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 counter, %1, "
      "%2;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [counter]; "
      "}" ::"r"(address),
      "r"(barrier.address), "r"(rank), "r"(words.at[0]), "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3])
      : "memory");
}

/// Orders this warp's accesses to shared memory before what one of its lanes asks of TMA next.
FUSEMM_INLINE void hand_over_to_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncwarp();
}

template <bool kTransposed>
FUSEMM_INLINE void store_matrices(u32 address, const u32 (&words)[4]) {
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }
}

namespace tma {

// The rank is part of an instruction's name and sets the length of its coordinate list. In the text, %0 is
// the tensor map, %1 to %5 are the coordinates, and the further operands follow.
#define FUSEMM_TMA_OF_RANK(rank, list, name, before, after, ...)                                        \
  if constexpr (kRank == rank) {                                                                        \
    asm volatile(name "." #rank "d." before "[%0, {" list "}]" after ";" ::"l"(&map), "r"(point.at[0]), \
                 "r"(point.at[1]), "r"(point.at[2]), "r"(point.at[3]), "r"(point.at[4]), __VA_ARGS__    \
                 : "memory");                                                                           \
  }
#define FUSEMM_TMA(...)                                \
  FUSEMM_TMA_OF_RANK(2, "%1, %2", __VA_ARGS__)         \
  FUSEMM_TMA_OF_RANK(3, "%1, %2, %3", __VA_ARGS__)     \
  FUSEMM_TMA_OF_RANK(4, "%1, %2, %3, %4", __VA_ARGS__) \
  FUSEMM_TMA_OF_RANK(5, "%1, %2, %3, %4, %5", __VA_ARGS__)

template <int kRank>
FUSEMM_INLINE void load(const tile::TensorMap& map, tile::TmaCoordinates point, u32 to, Barrier barrier,
                        u64 policy) {
  FUSEMM_TMA("cp.async.bulk.tensor",
             "shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%6], ", ", [%7], %8",
             "r"(to), "r"(barrier.address), "l"(policy))
}

/// Into the same place, and signalling the same barrier, in each block of the cluster that `blocks` names.
template <int kRank>
FUSEMM_INLINE void multicast(const tile::TensorMap& map, tile::TmaCoordinates point, u32 to, Barrier barrier,
                             u16 blocks, u64 policy) {
  FUSEMM_TMA("cp.async.bulk.tensor",
             "shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint [%6], ",
             ", [%7], %8, %9", "r"(to), "r"(barrier.address), "h"(blocks), "l"(policy))
}

template <int kRank>
FUSEMM_INLINE void store(const tile::TensorMap& map, tile::TmaCoordinates point, u32 from, u64 policy) {
  FUSEMM_TMA("cp.async.bulk.tensor", "global.shared::cta.bulk_group.L2::cache_hint ", ", [%6], %7", "r"(from),
             "l"(policy))
}

/// As far as the L2 cache.
template <int kRank>
FUSEMM_INLINE void prefetch(const tile::TensorMap& map, tile::TmaCoordinates point, u64 policy) {
  FUSEMM_TMA("cp.async.bulk.prefetch.tensor", "L2.global.L2::cache_hint ", ", %6", "l"(policy));
}
#undef FUSEMM_TMA
#undef FUSEMM_TMA_OF_RANK

FUSEMM_INLINE void prefetch_map(const tile::TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// How the L2 cache should treat a tensor. One that is used once should not push out the others.
FUSEMM_INLINE u64 cache_policy(bool used_once) {
  // The policy of an access with no hint. Under createpolicy's evict_normal, the cache no longer merges the
  // requests of several SMs for one line, which costs a large product up to a fifth of its speed.
  constexpr u64 kNoHint = u64{1} << 60;
  u64 first;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  return used_once ? first : kNoHint;
}

FUSEMM_INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Until all but this thread's last kPending groups of stores have left shared memory.
template <int kPending>
FUSEMM_INLINE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace tma

namespace wgmma {

FUSEMM_INLINE void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FUSEMM_INLINE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
FUSEMM_INLINE void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving a use of an accumulator across this point.
FUSEMM_INLINE void pin(f32& value) { asm volatile("" : "+f"(value)::"memory"); }
FUSEMM_INLINE void pin(i32& value) { asm volatile("" : "+r"(value)::"memory"); }

/// Describes lines under the swizzle of their length. `slab_bytes` matters only to a transposed operand.
FUSEMM_INLINE u64 descriptor(u32 address, u32 slab_bytes, u64 line_bytes = 128) {
  const u64 swizzle = line_bytes == 128 ? 1 : line_bytes == 64 ? 2 : 3;
  const u32 low = (address & 0x3ffff) >> 4 | (slab_bytes >> 4) << 16;
  return low | (8 * line_bytes >> 4) << 32 | swizzle << 62;
}

}  // namespace wgmma

template <int kCount>
FUSEMM_INLINE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
FUSEMM_INLINE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace fusemm::device
