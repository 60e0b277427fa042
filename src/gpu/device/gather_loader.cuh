// The producer of a kernel with a gathered operand. TMA cannot gather, so the whole warpgroup copies that one
// by cp.async. One of its threads still asks TMA for the other.
#pragma once

#include "gpu/device/box_loader.cuh"
#include "gpu/device/lookup.cuh"

namespace fusemm::device {

/// A thread's copies of one operand, for one item. Only one producer warp runs on each warp scheduler, so
/// every instruction in fetch() delays the stage.
template <class Spec, class Operand>
class GatheredCopies {
 public:
  FUSEMM_INLINE GatheredCopies(const typename Spec::Params& params, int batch, tile::Span<int> span,
                               tile::KRange<int> range)
      : params_(params), batch_(batch), span_(span), end_k_(range.first + range.k) {
    if constexpr (kLoader.transposed) {
      const int first = range.in_order(range.begin, kLoader.k).first;
      entries_ = read_entries(first, end_k_);
      next_entries_ = read_entries(first + kLoader.k, end_k_);
    } else {
      entries_ = read_entries(span.first, span.end);
      locate_lines(span.first);
    }
  }

  /// Before the wait for the step's stage. An index that runs along K is read two steps ahead.
  FUSEMM_INLINE void prepare(tile::KStep<int> step) {
    if constexpr (kLoader.transposed) {
      locate_lines(step.first);
      entries_ = next_entries_;
      next_entries_ = read_entries(step.first + 2 * kLoader.k, end_k_);
    }
  }

  /// Fills what lies out of bounds with zeros. Only K needs that, but zeros in the spare rows take less power
  /// to multiply.
  FUSEMM_INLINE void fetch(u32 stage, tile::KStep<int> step) const {
    const int rows = tile::smaller(span_.end - span_.first, kLoader.rows);
    const int first = (kLoader.transposed ? span_.first : step.first) + loader().along(threadIdx.x, 0);
    const int lines = (kLoader.transposed ? step.count : rows) - loader().line(threadIdx.x, 0);
#pragma unroll
    for (int index = 0; index < kLoader.panels * kSlices; ++index) {
      const int panel = index / kSlices;
      const int slice = index % kSlices;
      const auto* const start = reinterpret_cast<const Chunk*>(
          global_at<T>(params_, kLoader.tensor.slot + panel) + first + loader().along(0, slice));
      const int bytes = loader().present_bytes(threadIdx.x, slice, kLoader.transposed ? rows : step.count);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const bool exists = loader().line(0, pass) < lines;
        const u32 to = stage + loader().offset_in_stage(threadIdx.x, panel, pass, slice);
        if (loader().has_line(threadIdx.x, pass))
          copy_async<sizeof(Chunk)>(to, start + chunks_[pass], exists ? bytes : 0);
      }
    }
  }

 private:
  using T = typename Operand::Element;
  static constexpr tile::GatherLoader kLoader = Operand::kLoader;
  static constexpr int kPasses = kLoader.passes();
  static constexpr int kSlices = kLoader.slices();
  using Gather = IndexReader<Spec, kLoader.lookup>;

  static constexpr tile::GatherLoader loader() { return kLoader; }

  struct Entries {
    typename Gather::Entry by_pass[kPasses];
  };

  FUSEMM_INLINE Entries read_entries(int first, int end) const {
    Entries entries;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int line = first + loader().line(threadIdx.x, pass);
      const i64 entry = loader().line_offset(loader().lookup.index, params_.digits, batch_, line);
      entries.by_pass[pass] = line < end ? Gather::entries(params_)[entry] : 0;
    }
    return entries;
  }

  FUSEMM_INLINE void locate_lines(int first) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const i64 offset = loader().line_offset(loader().tensor, params_.digits, batch_,
                                              first + loader().line(threadIdx.x, pass)) +
                         Gather::offset(params_, Gather::place(params_, entries_.by_pass[pass]));
      chunks_[pass] = static_cast<int>(static_cast<u64>(offset) / (sizeof(Chunk) / sizeof(T)));
    }
  }

  const typename Spec::Params& params_;
  int batch_;
  tile::Span<int> span_;
  int end_k_;
  Entries entries_;
  Entries next_entries_;
  int chunks_[kPasses];  ///< From the tensor's address to each of the thread's lines.
};

template <class Spec>
class GatherProducer : Stages<Spec> {
 public:
  using Operands = Stages<Spec>;
  using Params = typename Spec::Params;

  static FUSEMM_INLINE void run(const Params& params, int warp, int rank) {
    typename Operands::Position stage;
    wait_for_earlier_kernels();
    Pace<Spec> pace(params, rank);
    auto scheduler = make_scheduler<Spec>(params);
    for (Item<Spec> item; scheduler.next(item);) {
      Spec::Segments::each(params, item, [&]<class Segment>(Segment, tile::KRange<int> range) {
        Copies<typename Segment::Left> left(params, item.batch, item.rows, range);
        Copies<typename Segment::Right> right(params, item.batch, item.columns, range);
#pragma unroll 1
        for (int step = range.begin; step < range.end; ++step, stage.advance()) {
          const tile::KStep<int> ks = range.in_order(step, Spec::kShape.tile_k);
          left.prepare(ks);
          right.prepare(ks);
          Operands::empty(stage.slot).wait(stage.phase ^ 1);
          if (warp == 0 && elected()) {
            pace.before_step();
            Operands::template load_boxes<Segment>(params, item, range, step, rank, stage.slot);
          }
          if constexpr (Operands::kHasTables) {
            if (warp == 1) Operands::template fetch_tables<Segment>(params, item, range, step, stage.slot);
          }
          left.fetch(Operands::start(stage.slot), ks);
          right.fetch(Operands::start(stage.slot), ks);
          Operands::full(stage.slot).arrive_after_copies();
        }
      });
    }
    if (warp == 0 && elected()) pace.leave();
    commit_copies();
    wait_for_copies<0>();
    Operands::outlive_signals(stage);
  }

 private:
  struct NoCopies {
    FUSEMM_INLINE NoCopies(const Params&, int, tile::Span<int>, tile::KRange<int>) {}
    FUSEMM_INLINE void prepare(tile::KStep<int>) {}
    FUSEMM_INLINE void fetch(u32, tile::KStep<int>) const {}
  };

  template <class Operand>
  using Copies = Either<kIsBoxed<Operand>, NoCopies, GatheredCopies<Spec, Operand>>;
};

}  // namespace fusemm::device
