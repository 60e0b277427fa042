// Instructions that every supported GPU has, or that are left out where it has not.
#pragma once

#include "gpu/device/types.cuh"

namespace fusemm::device {

/// 1208 for NVRTC 12.8.
constexpr int kCompilerVersion = __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__;

extern __shared__ __align__(1024) u8 shared_memory[];

/// The address of shared_memory as the instructions that name the shared space take it.
FUSEMM_INLINE u32 shared_base() { return static_cast<u32>(__cvta_generic_to_shared(shared_memory)); }

template <class T>
FUSEMM_INLINE T& shared_at(u32 offset) {
  return *reinterpret_cast<T*>(shared_memory + offset);
}

inline constexpr u32 kAllLanes = 0xffffffff;

FUSEMM_INLINE int lane_index() { return threadIdx.x % tile::kWarpSize; }

/// By a whole warp: the sum over the lanes up to this one.
template <class T>
FUSEMM_INLINE T running_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < tile::kWarpSize; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

/// The shuffle tells the compiler that the value is the same throughout the warp.
FUSEMM_INLINE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / tile::kWarpSize, 0); }

/// The value of the lane whose index differs by the bits of `mask`.
template <class T>
FUSEMM_INLINE T exchange(T value, int mask) {
  auto words = bit_cast<Vector<u32, sizeof(T) / 4>>(value);
#pragma unroll
  for (u32& word : words.at) word = __shfl_xor_sync(kAllLanes, word, mask);
  return bit_cast<T>(words);
}

/// The value of that lane.
template <class T>
FUSEMM_INLINE T from_lane(T value, int lane) {
  auto words = bit_cast<Vector<u32, sizeof(T) / 4>>(value);
#pragma unroll
  for (u32& word : words.at) word = __shfl_sync(kAllLanes, word, lane);
  return bit_cast<T>(words);
}

/// A kernel may start while the one before it still runs. Every thread calls this before it touches global
/// memory. Only then may the next kernel start, so that no more than two overlap.
template <bool kLetsNextStart = true>
FUSEMM_INLINE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if constexpr (kLetsNextStart) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// Makes each thread's global stores visible to the whole cluster, and to TMA.
FUSEMM_INLINE void publish_stores() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.global;\nbarrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
#else
  __syncthreads();
#endif
}

/// Into the L2 cache. That is safe while an earlier kernel still writes, since its writes go to the same
/// cache.
FUSEMM_INLINE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Stores Words to global memory if `condition` holds. Given an `if`, the compiler would branch, and might
/// split the store.
template <class W>
FUSEMM_INLINE void store_if(bool condition, u64 address, const W& words) {
  const u32 flag = condition;
  if constexpr (sizeof(W) == 16) {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5};}" ::"r"(flag),
        "l"(address), "r"(words.at[0]), "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3]));
  } else if constexpr (sizeof(W) == 4) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], %2;}" ::"r"(flag), "l"(address),
                 "r"(words.at[0]));
  } else if constexpr (sizeof(W) == 2) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u16 [%1], %2;}" ::"r"(flag), "l"(address),
                 "h"(words));
  } else {
    static_assert(sizeof(W) == 1);
    asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u8 [%1], %2;}" ::"r"(flag), "l"(address),
                 "h"(u16{words}));
  }
}

/// Copies the first `present` of kBytes bytes, and writes zeros for the rest.
template <int kBytes>
FUSEMM_INLINE void copy_async(u32 to, const void* from, u32 present) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(present),
                 "n"(kBytes)
                 : "memory");
  }
}

FUSEMM_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
FUSEMM_INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// Four 8x8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
FUSEMM_INLINE void load_matrices(u32 (&words)[4], u32 address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  }
}

/// Where a lane points for load_matrices to give a 16x16 block in the order of a tensor core fragment.
struct MatrixRow {
  int row;
  int column;
};

template <bool kTransposed, bool kColumnsFirst = false>
FUSEMM_INLINE MatrixRow matrix_row() {
  const int lane = lane_index();
  const int first = lane & 8;
  const int second = lane / 16 * 8;
  const MatrixRow corner = kColumnsFirst ? MatrixRow{second, first} : MatrixRow{first, second};
  return kTransposed ? MatrixRow{corner.row, corner.column + lane % 8}
                     : MatrixRow{corner.row + lane % 8, corner.column};
}

/// The same value, but the compiler no longer knows where it came from.
template <class T>
FUSEMM_INLINE T opaque(T value) {
  auto words = bit_cast<Vector<u32, sizeof value / 4>>(value);
#pragma unroll
  for (u32& word : words.at) asm volatile("" : "+r"(word));
  return bit_cast<T>(words);
}

/// A position in a ring of buffers, with the parity of their mbarriers' phase.
template <int kStages>
struct Ring {
  u32 slot = 0;
  u32 phase = 0;

  FUSEMM_INLINE void advance() {
    if (++slot == kStages) {
      slot = 0;
      phase ^= 1;
    }
  }

  FUSEMM_INLINE void skip(u32 count) {
    phase ^= (slot + count) / kStages % 2;
    slot = (slot + count) % kStages;
  }
};

}  // namespace fusemm::device
