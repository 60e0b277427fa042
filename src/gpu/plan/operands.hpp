// From a product's operands to the loaders that a kernel is compiled with.
#pragma once

#include "gpu/plan/main_loop.hpp"

namespace fusemm::gpu {

/// The tile's K for quantized codes on tensor cores.
inline constexpr int kDecodedK = 128;

/// The K that fills one 128-byte line of shared memory.
inline int line_k(DType dtype) { return static_cast<int>(tile::kLineBytes / bytes_of(dtype)); }
/// The same, or kDecodedK if an operand is decoded.
inline int line_k(const Work& work) {
  return is_decoded(work.first().left) || is_decoded(work.first().right) ? kDecodedK : line_k(work.dtype());
}

/// Whether a main loop can multiply these quantized operands as they are. It serves as
/// lower::Capabilities::decodes.
bool decodes(const Gpu& gpu, const lower::Operand& left, const lower::Operand& right);

inline tile::Code code_of(CodeType type) { return static_cast<tile::Code>(static_cast<int>(type) + 1); }
tile::Code code_of(const lower::Operand& operand);
tile::TableType table_type(DType dtype);
/// Whether it needs neither decoding nor scales along K.
bool is_plain(const lower::Operand& operand);

/// Adds a plan for each segment, with its scale and its tables, for panels of these rows and columns. Throws
/// a Rejection if there are codes on the right.
void start_segments(Launch& launch, std::array<int, 2> panel, const Memory& memory);

/// A loader by which all the block's threads copy into registers. The launch's warps must be set.
tile::VectorLoader vector_loader(Launch& launch, const lower::Operand& operand, bool is_left, int vector);

/// A loader by which TMA copies into the stages of tile::TmaMemory. The launch's cluster must be set. Throws
/// a Rejection if TMA cannot.
tile::BoxLoader box_loader(Launch& launch, const lower::Operand& operand, bool is_left,
                           const Setting& setting);

/// A loader by which the producer warpgroup copies an indexed operand into the same stages. Throws a
/// Rejection if it cannot.
tile::GatherLoader gather_loader(Launch& launch, const lower::Operand& operand, bool is_left,
                                 const Memory& memory);

/// Whether a GatherLoader can serve: the index picks whole lines of 8-bit or 16-bit elements, aligned to 16
/// bytes.
bool is_gathered_in_chunks(const lower::Operand& operand, RaggedAxis ragged, const Memory& memory);

/// Sets the loader of each segment's operands to make(operand, is_left), the left first.
template <class Make>
void add_loaders(Launch& launch, Make make) {
  for (std::size_t index = 0; index < launch.segments.size(); ++index) {
    const lower::Segment& segment = launch.work->segments()[index];
    launch.segments[index].left.values = make(segment.left, true);
    launch.segments[index].right.values = make(segment.right, false);
  }
}

}  // namespace fusemm::gpu
