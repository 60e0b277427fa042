// One warp's 16x8 multiply, for each type.
#pragma once

#include "gpu/device/ptx.cuh"

namespace fusemm::device {

namespace mma {

inline constexpr int kFragmentRows = 16;

/// 16 rows by 8 words of K. Lane l holds rows l / 4 and l / 4 + 8 of word l % 4, then of word l % 4 + 4.
/// As the right operand it serves two multiplies, and holds both words of row l / 4 first.
template <class T>
struct Fragment {
  using Word = u32;
  static constexpr int kK = 32 / sizeof(T);
  Word words[4];
};

template <>
struct Fragment<f64> {
  using Word = f64;
  static constexpr int kK = 8;
  Word words[4];
};

template <class T>
FUSEMM_INLINE void prepare(Fragment<T>&) {}

/// Tensor cores would cut f32 down to TF32, which biases the accumulators.
FUSEMM_INLINE void prepare(Fragment<f32>& fragment) {
#pragma unroll
  for (u32& word : fragment.words) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
}

// `upper` and `lower` each point to two neighbouring accumulators, eight rows apart.
#define FUSEMM_MMA(T, Accumulator, instruction, sum, word)                                                 \
  FUSEMM_INLINE void multiply_add(Accumulator* upper, Accumulator* lower, const Fragment<T>& a,            \
                                  Fragment<T>::Word b0, Fragment<T>::Word b1) {                            \
    asm volatile(                                                                                          \
        "mma.sync.aligned." instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+" sum(upper[0]), "+" sum(upper[1]), "+" sum(lower[0]), "+" sum(lower[1])                       \
        : word(a.words[0]), word(a.words[1]), word(a.words[2]), word(a.words[3]), word(b0), word(b1));     \
  }

FUSEMM_MMA(f16, f32, "m16n8k16.row.col.f32.f16.f16.f32", "f", "r")
FUSEMM_MMA(bf16, f32, "m16n8k16.row.col.f32.bf16.bf16.f32", "f", "r")
FUSEMM_MMA(f32, f32, "m16n8k8.row.col.f32.tf32.tf32.f32", "f", "r")
FUSEMM_MMA(i8, i32, "m16n8k32.row.col.s32.s8.s8.s32", "r", "r")

#if __CUDA_ARCH__ >= 900
FUSEMM_MMA(f64, f64, "m16n8k8.row.col.f64.f64.f64.f64", "d", "d")
#else
FUSEMM_INLINE void multiply_add(f64* upper, f64* lower, const Fragment<f64>& a, f64 b0, f64 b1) {
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    f64* const accumulators = word % 2 == 0 ? upper : lower;
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+d"(accumulators[0]), "+d"(accumulators[1])
                 : "d"(a.words[word]), "d"(word < 2 ? b0 : b1));
  }
}
#endif
#undef FUSEMM_MMA

}  // namespace mma
}  // namespace fusemm::device
