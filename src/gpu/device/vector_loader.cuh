// The loader of the main loops without TMA.
#pragma once

#include "gpu/device/lookup.cuh"
#include "gpu/device/main_loop.cuh"

namespace fusemm::device {

/// A thread's copies of one operand, for one item.
template <class Spec, class Operand>
class VectorCopies {
 public:
  using Index = typename Spec::Index;
  using T = typename Operand::Element;
  static constexpr tile::VectorLoader kLoader = Operand::kLoader;
  static constexpr int kVector = kLoader.tensor.vector;
  static constexpr int kPasses = kLoader.passes();
  using Fetched = Words<Vector<T, kVector>>;
  using Gather = IndexReader<Spec, kLoader.lookup>;
  /// The places of gathered rows stay in registers, if they are few enough.
  static constexpr bool kHoldsPlaces =
      kLoader.lookup.exists() && !kLoader.lookup.by_column() && kPasses <= 16;

  FUSEMM_INLINE VectorCopies(const typename Spec::Params& params, int batch, tile::Span<Index> span)
      : params_(params),
        cursor_(loader().cursor(params.digits, batch, span, threadIdx.x)),
        batch_(batch),
        first_row_(span.first) {
    // Left to itself, the compiler would work these out again at every step.
    cursor_.rows_left = opaque(cursor_.rows_left);
    if constexpr (kHoldsAddress) {
      address_ = opaque(global_at<Unit>(params, kLoader.tensor.slot) + cursor_.offset);
      cursor_.offset = 0;
    } else if constexpr (kLoader.is_linear()) {
      cursor_.offset = opaque(cursor_.offset);
    }
    if constexpr (kHoldsPlaces) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) places_[pass] = place(pass, {0, kLoader.k});
    }
  }

  static constexpr tile::VectorLoader loader() { return kLoader; }
  static FUSEMM_INLINE bool takes_part() { return loader().takes_part(threadIdx.x); }
  static FUSEMM_INLINE tile::OperandPoint point(int pass) { return loader().point(threadIdx.x, pass); }

  /// For vectors that are whole or absent. An absent one is left as it was.
  FUSEMM_INLINE void load(Fetched& words, int panel, int pass, tile::KStep<Index> step) const {
    step = loader().elements_of(step);
    if (takes_part() && present(pass, step) > 0)
      words = load_words<Vector<T, kVector>>(source(panel, pass, step));
  }

  /// Starts the copies of a step into a stage of shared memory. Zeros stand in for what is absent.
  FUSEMM_INLINE void fetch(int stage, tile::KStep<Index> step) const {
    if (!takes_part()) return;
#pragma unroll
    for (int panel = 0; panel < kLoader.panels; ++panel) {
#pragma unroll(kPasses <= 16 ? kPasses : 8)
      for (int pass = 0; pass < kPasses; ++pass) {
        const u32 to = loader().panel_start(stage, panel) + loader().offset_in_panel(point(pass));
        if constexpr (kLoader.is_async()) {
          const tile::KStep<Index> elements = loader().elements_of(step);
          copy_async<sizeof(Fetched)>(shared_base() + to, source(panel, pass, elements),
                                      present(pass, elements) * sizeof(T));
        } else {
          Fetched words = {};
          load(words, panel, pass, step);
          store_words(shared_memory + to, words);
        }
      }
    }
  }

 private:
  /// NVRTC 13.0 can crash on an assumption about a pointer to a struct of one byte, such as e4m3.
  using Unit = Either<sizeof(T) == 1, u8, T>;
  /// It takes the registers that the cursor's offset would.
  static constexpr bool kHoldsAddress = kLoader.is_linear() && kLoader.panels == 1;

  FUSEMM_INLINE const Unit* source(int panel, int pass, tile::KStep<Index> elements) const {
    const Unit* base = kHoldsAddress ? address_ : global_at<Unit>(params_, kLoader.tensor.slot + panel);
    __builtin_assume(__isGlobal(base));
    if constexpr (kLoader.lookup.exists())
      base += Gather::offset(params_, kHoldsPlaces ? places_[pass] : place(pass, elements));
    return loader().source(base, params_.digits, cursor_, threadIdx.x, pass, elements.first);
  }

  FUSEMM_INLINE Index place(int pass, tile::KStep<Index> step) const {
    const i64 entry = loader().entry(params_.digits, batch_, first_row_, threadIdx.x, pass, step.first);
    return Gather::place(params_,
                         takes_part() && present(pass, step) > 0 ? Gather::entries(params_)[entry] : 0);
  }

  FUSEMM_INLINE int present(int pass, tile::KStep<Index> elements) const {
    return loader().present(cursor_, threadIdx.x, pass, elements.count);
  }

  const typename Spec::Params& params_;
  tile::VectorLoader::Cursor<Index> cursor_;
  const Unit* address_ = nullptr;
  int batch_;
  Index first_row_;
  Index places_[kHoldsPlaces ? kPasses : 1];
};

}  // namespace fusemm::device
