// How the loops without TMA find an operand's tile in global memory.
#pragma once

#include "gpu/device/port.cuh"

namespace fusemm::device {

/// A thread's share of one operand's tiles along K. Its rows are the tile's rows or columns.
template <class Spec, class Operand, int kRows, int kDepth, int kThreads>
class OperandReader {
 public:
  using Index = typename Spec::Index;
  using T = typename Operand::Element;
  static constexpr int kVector = Operand::kRef.vector;
  static constexpr bool kTransposed = Operand::kRef.transposed();
  static constexpr tile::TileCopy kCopy{{kRows, kDepth, kTransposed}, kVector, kThreads};

  /// `extent` is the number of rows that the operand has.
  FUSEMM_INLINE OperandReader(const typename Spec::Params& params, int batch, int tile, i64 extent)
      : params_(params), batch_(batch), first_row_(Index{tile} * kRows) {
    // Left to itself, the compiler would work these out again at every step.
    const tile::OperandPoint mine = point(0);
    rows_left_ = opaque(
        static_cast<int>(tile::smaller<Index>(static_cast<Index>(extent) - first_row_, kRows)) - mine.row);
    if constexpr (kLinear)
      start_ = opaque(Operand::offset(params, batch, first_row_ + mine.row, Index{mine.k}));
  }

  static FUSEMM_INLINE bool takes_part() { return kCopy.takes_part(threadIdx.x); }
  static FUSEMM_INLINE tile::OperandPoint point(int pass) { return kCopy.point(threadIdx.x, pass); }

  /// Of the thread's vector in the tile that starts at `k`.
  FUSEMM_INLINE const T* address(int panel, int pass, Index k) const {
    const T* const base = Operand::base(params_, panel);
    if constexpr (kLinear) {
      // What varies with the pass is the same in every thread, which saves a pointer for each.
      const tile::OperandPoint step = kCopy.point(0, pass);
      return base + start_ + Operand::offset(params_, 0, Index{step.row}, k + step.k);
    } else {
      const tile::OperandPoint at = point(pass);
      return base + Operand::offset(params_, batch_, first_row_ + at.row, k + at.k);
    }
  }

  /// How many of that vector's elements exist, when `depth` of the tile's K does.
  FUSEMM_INLINE int present(int pass, int depth) const {
    const tile::OperandPoint at = point(pass);
    const int rows = rows_left_ - kCopy.point(0, pass).row;
    const int ks = depth >= kDepth ? kVector : depth - at.k;
    if ((kTransposed ? ks : rows) <= 0) return 0;
    return tile::larger(tile::smaller(kTransposed ? rows : ks, kVector), 0);
  }

  /// For loops whose vectors are whole or absent. Zeros stand in for the absent.
  FUSEMM_INLINE Words<Vector<T, kVector>> load(int panel, int pass, Index k, int depth) const {
    if (!takes_part() || present(pass, depth) == 0) return {};
    return load_words<Vector<T, kVector>>(address(panel, pass, k));
  }

  /// The same, but an absent vector is left as it was. Zeros that start there stay as long as they are
  /// needed, since only the first step can lack a part of K.
  FUSEMM_INLINE void load_into(Words<Vector<T, kVector>>& words, int panel, int pass, Index k,
                               int depth) const {
    if (takes_part() && present(pass, depth) > 0)
      words = load_words<Vector<T, kVector>>(address(panel, pass, k));
  }

 private:
  static constexpr bool kLinear = Operand::kRef.rows.count <= 1 && Operand::kRef.columns.count <= 1;

  const typename Spec::Params& params_;
  int batch_;
  Index first_row_;
  int rows_left_;  ///< From the thread's first.
  i64 start_ = 0;
};

/// The part of K that a step covers, with the remainder first.
template <class Spec>
struct KStep {
  typename Spec::Index offset;
  int depth;

  /// Any step.
  static FUSEMM_INLINE KStep at(const typename Spec::Params& params, int step) {
    using Index = typename Spec::Index;
    const auto steps = static_cast<int>(params.grid.schedule.k_steps.value);
    const auto offset = tile::remainder_first_offset<Index>(step, steps, Spec::kShape.tile_k);
    return {offset, step == 0 ? static_cast<int>(params.grid.depth - offset) : Spec::kShape.tile_k};
  }

  /// A step after the first, which is known to need no mask.
  static FUSEMM_INLINE KStep whole(int step) {
    __builtin_assume(step > 0);
    return {tile::remainder_first_offset<typename Spec::Index>(step, 0, Spec::kShape.tile_k),
            Spec::kShape.tile_k};
  }
};

}  // namespace fusemm::device
