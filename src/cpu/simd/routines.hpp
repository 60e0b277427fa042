// The inner loops that are compiled once for each instruction set. Only plain data crosses this line.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/simd/code_routines.hpp"
#include "cpu/simd/micro_kernel.hpp"
#include "fusemm/tensor.hpp"
#include "ir/op.hpp"

namespace fusemm::cpu::simd {

/// Strips are read and written in whole chunks of this many elements.
inline constexpr std::int64_t kChunk = 16;

/// Rows of values, each padded to whole chunks with anything. A bool is held as an int32.
struct Strip {
  const void* data = nullptr;
  std::int64_t pitch = 0;  ///< 0: all rows are the same.
  std::int64_t step = 0;   ///< 1, or 0: a row is one chunk of equal values.
};

/// Writes a strip that overlaps no operand.
using Pointwise = void (*)(const Strip* operands, Extent extent, void* result, std::int64_t pitch);

/// Converts rows of adjacent elements as `cast` does, and touches no padding.
using Convert = void (*)(const void* from, std::int64_t from_pitch, void* to, std::int64_t to_pitch,
                         Extent extent);

/// Copies rows of adjacent elements, whose extent is given, to columns.
using Transpose = Convert;

/// Makes each word of a column of elements from adjacent rows. The extent and `to_pitch` count words.
using Interleave = Convert;

/// Partly folded values, as arrays. An op fills only those that it needs.
struct Summaries {
  void* values = nullptr;             ///< The sum or the extreme, in the operand's type.
  void* exponentials = nullptr;       ///< The sum of exp(element - extreme), in the same type.
  std::int64_t* positions = nullptr;  ///< Of the extreme.
};

struct Folders {
  /// Writes one summary for each row.
  void (*along)(const Strip& values, const Strip& positions, Extent extent, const Summaries& summaries);
  /// Writes one summary for each column, padded to whole chunks; or adds to those that are there.
  void (*across)(const Strip& values, const Strip& positions, Extent extent, const Summaries& summaries,
                 bool accumulate);
};

struct Routines {
  /// Of those that suit a product, the first is the one for large sizes. Unused entries have no name.
  std::array<MicroKernel, 11> micro_kernels;
  /// For the register type of the last operand. Null where the language has no such operation.
  Pointwise (*pointwise)(ir::Op op, DType type);
  /// The same, but no bit of a result depends on the elements beside it.
  Pointwise (*lanewise)(ir::Op op, DType type);
  /// second(first(a, b), c) in f32, with the inner result on `side`. Null for most pairs of ops.
  Pointwise (*chain)(ir::Op first, ir::Op second, int side);
  /// Null for the rare pairs of types.
  Convert (*convert)(DType from, DType to);
  Transpose transpose4;  ///< For elements of 4 bytes.
  Transpose transpose8;
  Interleave interleave1;  ///< For elements of 1 byte.
  Interleave interleave2;
  Folders (*folders)(ir::Op op, DType type);
  FindForCodes<CodedKernels> coded_kernels;
  FindForCodes<Decode> f32_decoder;
  FindForCodes<Decode> bf16_decoder = nullptr;  ///< Where a micro-kernel takes bf16.
};

/// Each exists only in a build for its architecture, and needs a processor that has its instructions.
extern const Routines kPortable;
extern const Routines kAvx2;
extern const Routines kAvx2Vnni;
extern const Routines kAvx512;
extern const Routines kAvx512Vnni;
extern const Routines kAvx512Bf16;
extern const Routines kAmx;
extern const Routines kNeon;
extern const Routines kNeonDot;

}  // namespace fusemm::cpu::simd
