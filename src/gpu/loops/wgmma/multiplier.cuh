// How a warpgroup of the wgmma kernel adds a segment's stages to its accumulators.
#pragma once

#include "gpu/device/box_loader.cuh"

namespace fusemm::device {

template <class Spec, class Segment>
class Multiplier {
 public:
  FUSEMM_INLINE Multiplier(u32 warpgroup, tile::ThreadCoord coord, typename Stages<Spec>::Position& stage)
      : warpgroup_(warpgroup), coord_(coord), stage_(stage) {}

  /// Multiplies the next `steps` stages, of which `rows` rows exist. The first segment overwrites the
  /// accumulators. Calls each_step() as it goes, and after_issue() once the tensor cores have been given all
  /// of it.
  template <class EachStep, class AfterIssue>
  FUSEMM_INLINE void multiply(Accumulators<Spec>& accumulators, int steps, int rows, EachStep each_step,
                              AfterIssue after_issue) {
    constexpr bool kIsStreamed = kShape.chunk_steps == 0 && !kDecodes;
    constexpr bool kOverwrites = Segment::kIndex == 0 && kIsStreamed && !kShape.empty_ranges;
    if constexpr (Segment::kIndex == 0 && !kOverwrites)
      each_accumulator<Spec>([&](int row, int column) { accumulators[row][column] = 0; });
    if constexpr (kIsStreamed) {
      multiply_rows<kOverwrites, kBlocks>(accumulators, steps, rows, each_step, after_issue);
    } else {
#pragma unroll 1
      for (; steps > 0; steps -= tile::larger(kShape.chunk_steps, 1)) {
        each_step();
        add_chunk(accumulators, steps);
      }
      after_issue();
    }
  }

 private:
  using Operands = Stages<Spec>;
  using Left = typename Segment::Left;
  using Right = typename Segment::Right;
  static constexpr tile::Shape kShape = Spec::kShape;
  static constexpr bool kDecodes = kShape.code != Code::none;
  static constexpr int kBlocks = kShape.thread_rows() / 2;
  static constexpr int kWarpgroups = kShape.map.warps() / tile::kWarpgroupWarps;
  static constexpr int kInstructions = 4;  // To a line of 128 bytes.
  static constexpr int kSlabBytes = tile::kSlabRows * tile::kLineBytes;

  template <class... Arguments>
  static FUSEMM_INLINE void multiply_block(Arguments... arguments) {
#ifdef FUSEMM_SERIAL_WGMMA  // See cuda::compile.
    wgmma::fence();
    Segment::wgmma(arguments...);
    wgmma::commit();
    wgmma::wait<0>();
#else
    Segment::wgmma(arguments...);
#endif
  }

  /// A group's last tile is often short, so the loop also exists for each smaller number of blocks of 64
  /// rows.
  template <bool kOverwrites, int kUsed, class EachStep, class AfterIssue>
  FUSEMM_INLINE void multiply_rows(Accumulators<Spec>& accumulators, int steps, int rows, EachStep each_step,
                                   AfterIssue after_issue) {
    if constexpr (kShape.groups == tile::GroupAxis::rows && kUsed > (kWarpgroups > 1 ? 0 : 1)) {
      if (static_cast<int>((kUsed - 1) * kWarpgroups + warpgroup_) * tile::kSlabRows >= rows)
        return multiply_rows<kOverwrites, kUsed - 1>(accumulators, steps, rows, each_step, after_issue);
    }
    multiply_stages<kOverwrites, kUsed>(accumulators, steps, each_step, after_issue);
  }

  /// Keeps one step in flight.
  template <bool kOverwrites, int kUsed = kBlocks, class EachStep, class AfterIssue>
  FUSEMM_INLINE void multiply_stages(Accumulators<Spec>& accumulators, int steps, EachStep each_step,
                                     AfterIssue after_issue) {
    u32 previous = 0;
    if constexpr (kOverwrites) {
      define(accumulators);
    } else {
      pin(accumulators);
    }
#pragma unroll 1
    for (int step = 0; step < steps; ++step, stage_.advance()) {
      Operands::wait_until_full(stage_);
      issue<kUsed>(accumulators, !kOverwrites || step > 0);
      wgmma::wait<1>();
      if (step > 0) Operands::release(previous);
      previous = stage_.slot;
      each_step();
    }
    after_issue();
    finish(accumulators);
    if (kOverwrites || steps > 0) Operands::release(previous);
  }

  /// Tensor cores cut off their sums where f32 would round them, so long ones drift, and those of fp8 soon. A
  /// chunk is also what one scale applies to.
  FUSEMM_INLINE void add_chunk(Accumulators<Spec>& accumulators, int steps_left) {
    Accumulators<Spec> chunk;
    if constexpr (!kDecodes && !Operands::kHasTables) {
      multiply_stages<true>(
          chunk, tile::smaller(steps_left, kShape.chunk_steps), [] {}, [] {});
      each_accumulator<Spec>([&](int row, int column) { accumulators[row][column] += chunk[row][column]; });
    } else {
      Operands::wait_until_full(stage_);
      if constexpr (kDecodes) {
        decode_and_multiply(accumulators, chunk);
      } else {
        issue(chunk, false);
        add_scaled(accumulators, chunk, 0);
      }
      __syncwarp();
      Operands::release(stage_.slot);
      stage_.advance();
    }
  }

  /// The first wgmma ignores what the accumulators hold. But if a loop starts with some that were never
  /// written, NVRTC before 12.9 serializes every wgmma (C7515). A chunk of one step has no such loop.
  static FUSEMM_INLINE void define(Accumulators<Spec>& accumulators) {
    if constexpr (kCompilerVersion < 1209 && kShape.chunk_steps != 1) {
      each_accumulator<Spec>([&](int row, int column) {
        accumulators[row][column] = 0;
        wgmma::pin(accumulators[row][column]);
      });
    }
  }

  static FUSEMM_INLINE void pin(Accumulators<Spec>& accumulators) {
    each_accumulator<Spec>([&](int row, int column) { wgmma::pin(accumulators[row][column]); });
  }

  static FUSEMM_INLINE void finish(Accumulators<Spec>& accumulators) {
    wgmma::wait<0>();
    pin(accumulators);
  }

  FUSEMM_INLINE ScaleTables<Segment> tables() const {
    return {static_cast<u32>(Operands::kMemory.tables(stage_.slot))};
  }

  FUSEMM_INLINE u64 right_descriptor(int instruction) const {
    constexpr int kStep = (Right::kLoader.transposed ? kSlabBytes : tile::kLineBytes) / kInstructions;
    const int offset = instruction / kInstructions * Operands::kMemory.right_slice_bytes() +
                       instruction % kInstructions * kStep;
    return wgmma::descriptor(Operands::start(stage_.slot) + Right::kLoader.start, kSlabBytes) + (offset >> 4);
  }

  template <int kUsed = kBlocks>
  FUSEMM_INLINE void issue(Accumulators<Spec>& accumulators, bool accumulate) const {
    constexpr int kBlockBytes = kWarpgroups * kSlabBytes;
    constexpr int kStep = (Left::kLoader.transposed ? kSlabBytes : tile::kLineBytes) / kInstructions;
    const u64 left = wgmma::descriptor(Operands::start(stage_.slot) + warpgroup_ * kSlabBytes, kSlabBytes);
    wgmma::fence();
#pragma unroll
    for (int k = 0; k < kInstructions; ++k) {
#pragma unroll
      for (int block = 0; block < kUsed; ++block) {
        multiply_block(accumulators[2 * block], accumulators[2 * block + 1],
                       left + ((block * kBlockBytes + k * kStep) >> 4), right_descriptor(k),
                       accumulate || k > 0);
      }
    }
    wgmma::commit();
  }

  FUSEMM_INLINE int row(int index) const { return kShape.map.rows.position(coord_.row, index); }

  /// Waits for the chunk.
  FUSEMM_INLINE void add_scaled(Accumulators<Spec>& accumulators, Accumulators<Spec>& chunk, int part) const {
    f32 scales[kShape.thread_rows()];
#pragma unroll
    for (int i = 0; i < kShape.thread_rows(); ++i) scales[i] = tables().left_scale(part, row(i));
    finish(chunk);
    each_accumulator<Spec>([&](int i, int j) {
      const f32 scale = scales[i] * tables().right_scale(part, kShape.map.columns.position(coord_.column, j));
      accumulators[i][j] = op::fma(chunk[i][j], scale, accumulators[i][j]);
    });
  }

  /// Codes enter the tensor cores from registers. Scales apply to the f32 sums of chunks, or else to the
  /// codes. Each quarter of a step is decoded while the one before it is multiplied.
  FUSEMM_INLINE void decode_and_multiply(Accumulators<Spec>& accumulators, Accumulators<Spec>& chunk) const {
    constexpr int kQuarters = 4;
    constexpr int kPartQuarters = kQuarters / tile::larger(Left::kScales.parts, 1);
    constexpr bool kInChunks = kShape.chunk_steps > 0;
    Accumulators<Spec>& target = kInChunks ? chunk : accumulators;
    Vector<u32, 4> nibbles[kShape.thread_rows()];
    if constexpr (bits_of(kShape.code) == 4) {
#pragma unroll
      for (int i = 0; i < kShape.thread_rows(); ++i) nibbles[i] = codes(i, coord_.column.lane);
    }
#pragma unroll
    for (int quarter = 0; quarter < kQuarters; ++quarter) {
      u32 fragments[kBlocks][2][4];
#pragma unroll
      for (int i = 0; i < kShape.thread_rows(); ++i) {
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          fragments[i / 2][pair / 2][pair % 2 * 2 + i % 2] =
              decode(nibbles[i], i, quarter, pair, quarter / kPartQuarters);
        }
      }
      wgmma::fence();
#pragma unroll
      for (int k = 0; k < 2; ++k) {
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          multiply_block(target[2 * block], target[2 * block + 1], fragments[block][k],
                         right_descriptor(2 * quarter + k),
                         !kInChunks || quarter % kPartQuarters > 0 || k > 0);
        }
      }
      wgmma::commit();
      if (kInChunks && (quarter + 1) % kPartQuarters == 0)
        add_scaled(accumulators, chunk, quarter / kPartQuarters);
    }
    if constexpr (!kInChunks) finish(accumulators);
  }

  /// 16 bytes of one of the thread's rows.
  FUSEMM_INLINE Vector<u32, 4> codes(int index, int vector) const {
    const u32 offset = tile::swizzled(row(index), 16 * vector, Left::kLoader.line_bytes);
    return shared_at<Vector<u32, 4>>(stage_.slot * Operands::kMemory.stage_bytes() + offset);
  }

  /// The thread's two codes among those from 32 * quarter + 8 * pair on.
  FUSEMM_INLINE u32 decode(const Vector<u32, 4>& nibbles, int index, int quarter, int pair, int part) const {
    using Pair = Pairs<typename Right::Element>;
    u32 value;
    if constexpr (bits_of(kShape.code) == 4) {
      value = Pair::template from_nibbles<kShape.code>(nibbles.at[quarter] >> 4 * pair);
    } else {
      const Vector<u32, 4> bytes = codes(index, 2 * quarter + pair / 2);
      value = Pair::template from_bytes<kShape.code>(bytes.at[pair % 2 * 2], bytes.at[pair % 2 * 2 + 1],
                                                     2 * coord_.column.lane);
    }
    if constexpr (Left::kZeroPoints.exists()) {
      const f32 zero = tables().zero_point(part, row(index));
      // In two parts, since the rounding of a fraction would bias the whole group.
      const f32 rest = zero - widen(narrow<typename Right::Element>(zero));
      value = Pair::subtract(Pair::subtract(value, Pair::of(zero, zero)), Pair::of(rest, rest));
    }
    if constexpr (Left::kScales.exists() && kShape.chunk_steps == 0) {
      value = Pair::multiply(value, tables().left_scale(part, row(index)));
    }
    // Computed before the fence that lets the tensor cores read it.
    return opaque(value);
  }

  u32 warpgroup_;
  tile::ThreadCoord coord_;
  typename Operands::Position& stage_;
};

}  // namespace fusemm::device
