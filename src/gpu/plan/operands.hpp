// From a product's operands to the loaders that a kernel is compiled with.
#pragma once

#include "gpu/plan/main_loop.hpp"

namespace fusemm::gpu {

/// The K of a step that decodes, on tensor cores.
inline constexpr int kDecodedK = 128;

/// The K of one line of shared memory.
inline int line_k(DType dtype) { return static_cast<int>(tile::kLineBytes / bytes_of(dtype)); }
/// The same, or that of a step that decodes.
inline int line_k(const Work& work) {
  return is_decoded(work.first().left) || is_decoded(work.first().right) ? kDecodedK : line_k(work.dtype());
}

/// As lower::Limits::decodes.
bool decodes(const Gpu& gpu, const lower::Operand& left, const lower::Operand& right);

inline tile::Code code_of(CodeType type) { return static_cast<tile::Code>(static_cast<int>(type) + 1); }
tile::Code code_of(const lower::Operand& operand);
tile::TableType table_type(DType dtype);
/// Whether it needs neither decoding nor scales along K.
bool is_plain(const lower::Operand& operand);

/// Adds a plan for each segment, with its scale and its tables, for panels of these rows and columns. Throws
/// a Rejection if there are codes on the right.
void start_segments(Launch& launch, std::array<int, 2> panel, const Memory& memory);

/// For all the block's threads, into registers. The launch has its warps.
tile::VectorLoader vector_loader(Launch& launch, const lower::Operand& operand, bool is_left, int vector);

/// For TMA, into the stages of tile::TmaMemory. The launch has its cluster. Throws a Rejection if TMA cannot.
tile::BoxLoader box_loader(Launch& launch, const lower::Operand& operand, bool is_left,
                           const Setting& setting);

/// For the producer warpgroup, into the same stages. The operand has a lookup. Throws a Rejection if it
/// cannot.
tile::GatherLoader gather_loader(Launch& launch, const lower::Operand& operand, bool is_left,
                                 const Memory& memory);

/// Whether its index picks whole lines, of aligned chunks that the tensor cores take as they are.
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
