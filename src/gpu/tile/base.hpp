// The headers of this folder are compiled by both the host compiler and NVRTC, so they include nothing else.
// The model back end checks the very arithmetic that the GPU runs.
#pragma once

#ifdef __CUDACC_RTC__
#define FUSEMM_PRAGMA(words) _Pragma(#words)
#else
#define FUSEMM_PRAGMA(words)
#endif

namespace fusemm::tile {

using u32 = unsigned;
using i64 = long;
using u64 = unsigned long;
static_assert(sizeof(i64) == 8);

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupWarps = 4;

template <class T>
constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

}  // namespace fusemm::tile
