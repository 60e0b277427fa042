// How a warpgroup of the wgmma kernel adds a segment's stages to its accumulators.
#pragma once

#include "gpu/device/box_loader.cuh"
#include "gpu/loops/wgmma/chunk_scales.cuh"
#include "gpu/loops/wgmma/decoder.cuh"

namespace fusemm::device {

template <class Spec, class Segment>
class Multiplier {
 public:
  FUSEMM_INLINE Multiplier(u32 warpgroup, tile::ThreadCoord coord, typename Stages<Spec>::Position& stage)
      : warpgroup_(warpgroup), coord_(coord), stage_(stage) {}

  /// Multiplies the range's stages. The first segment overwrites the
  /// accumulators. Calls each_step() as it goes, and after_issue() once the tensor cores have been given all
  /// of it.
  template <class EachStep, class AfterIssue>
  FUSEMM_INLINE void multiply(Accumulators<Spec>& accumulators, tile::KRange<int> range, tile::Span<int> rows,
                              EachStep each_step, AfterIssue after_issue) {
    constexpr bool kIsStreamed = kShape.chunk_steps == 0 && !kDecodes;
    constexpr bool kOverwrites = Segment::kIndex == 0 && kIsStreamed && !kShape.empty_ranges;
    if constexpr (Segment::kIndex == 0 && !kOverwrites)
      each_accumulator<Spec>([&](int row, int column) { accumulators[row][column] = 0; });
    if constexpr (kIsStreamed) {
      multiply_rows<kOverwrites, kBlocks>(accumulators, range.end - range.begin, rows.end - rows.first,
                                          each_step, after_issue);
    } else if constexpr (!kDecodes && (Operands::kHasTables || kPieces > 1)) {
      add_pieces(accumulators, range, each_step);
      after_issue();
    } else {
#pragma unroll 1
      for (int step = range.begin; step < range.end; step += tile::larger(kShape.chunk_steps, 1)) {
        each_step();
        if constexpr (kDecodes) {
          add_decoded_step(accumulators, kTransposed ? rows.first : step * kShape.tile_k);
        } else {
          add_chunk(accumulators, range.end - step);
        }
      }
      after_issue();
      if constexpr (kDecodes)
        each_accumulator<Spec>(
            [&](int row, int column) { accumulators[row][column] *= Decoder::kShortfall; });
    }
  }

 private:
  using Operands = Stages<Spec>;
  using Left = typename Segment::Left;
  using Right = typename Segment::Right;
  static constexpr tile::Shape kShape = Spec::kShape;
  static constexpr bool kDecodes = kShape.code != Code::none;
  static constexpr bool kTransposed = Left::kLoader.has_transposed_codes;
  static constexpr int kBlocks = kShape.thread_rows() / 2;
  static constexpr int kWarpgroups = kShape.map.warps() / tile::kWarpgroupWarps;
  static constexpr int kInstructions = 4;  // To a line of 128 bytes.
  static constexpr int kSlabBytes = tile::kSlabRows * tile::kLineBytes;

  static constexpr int kPieces = kShape.chunk_pieces;
  static constexpr int kPieceRows = kShape.piece_rows();
  static constexpr int kPieceColumns = kShape.piece_columns();

  /// The sums of one piece of a chunk. Without pieces, it is as all the accumulators.
  using Piece = typename Spec::Accumulator[kPieceRows][kPieceColumns];

  using Scales = ChunkScales<Spec, Segment>;
  using Decoder = Either<kTransposed, TransposedDecoder<Spec, Segment>,
                         RowDecoder<Spec, Segment, kShape.chunk_steps == 0>>;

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

  /// Tensor cores truncate as they accumulate, so long sums drift, and fp8 sums after 128 of K.
  FUSEMM_INLINE void add_chunk(Accumulators<Spec>& accumulators, int steps_left) {
    Accumulators<Spec> chunk;
    multiply_stages<true>(
        chunk, tile::smaller(steps_left, kShape.chunk_steps), [] {}, [] {});
    each_accumulator<Spec>([&](int row, int column) { accumulators[row][column] += chunk[row][column]; });
  }

  /// Each step is a chunk, which is also what one scale applies to. While this warpgroup adds a piece, the
  /// tensor cores have only the other's piece to do. So the next step's barrier and scales are read under a
  /// wgmma.
  template <class EachStep>
  FUSEMM_INLINE void add_pieces(Accumulators<Spec>& accumulators, tile::KRange<int> range,
                                EachStep each_step) {
    Scales next;
    const auto open = [&](int step) {
      Operands::wait_until_full(stage_);
      next.read(tables(step * kShape.tile_k), coord_, 0);
    };
    if (range.begin < range.end) open(range.begin);
#pragma unroll 1
    for (int step = range.begin; step < range.end; ++step) {
      const Scales scales = next;
      const u32 slot = stage_.slot;
      Piece chunk;
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const bool is_last = piece == kPieces - 1;
        issue<kPieceRows / 2>(chunk, false, piece);
        if (piece == 0) each_step();
        if (is_last) stage_.advance();
        if (is_last && step + 1 < range.end) open(step + 1);
        finish(chunk);
        if (is_last && Scales::kHoldsAll) release(slot);
        scales.add(accumulators, chunk, piece, coord_);
      }
      if constexpr (!Scales::kHoldsAll) release(slot);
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

  static FUSEMM_INLINE void pin(Piece& accumulators) {
#pragma unroll
    for (int index = 0; index < kPieceRows * kPieceColumns; ++index)
      wgmma::pin(accumulators[index / kPieceColumns][index % kPieceColumns]);
  }

  static FUSEMM_INLINE void finish(Piece& accumulators) {
    wgmma::wait<0>();
    pin(accumulators);
  }

  /// Of the stage, whose rows of codes start at `first_code`.
  FUSEMM_INLINE ScaleTables<Segment> tables(u32 first_code) const {
    return {static_cast<u32>(Operands::kMemory.tables(stage_.slot)), first_code};
  }

  /// Once every lane has read its codes and tables.
  static FUSEMM_INLINE void release(u32 slot) {
    __syncwarp();
    Operands::release(slot);
  }

  static constexpr int right_line_bytes() {
    if constexpr (kIsBoxed<Right>) return Right::kLoader.line_bytes;
    return tile::kLineBytes;
  }

  FUSEMM_INLINE u64 right_descriptor(int instruction) const {
    constexpr int kLineBytes = right_line_bytes();
    constexpr int kRightSlabBytes = kSlabBytes / tile::kLineBytes * kLineBytes;
    constexpr int kStep = (Right::kLoader.transposed ? kRightSlabBytes : kLineBytes) / kInstructions;
    const int offset = instruction / kInstructions * Operands::kMemory.right_slice_bytes() +
                       instruction % kInstructions * kStep;
    return wgmma::descriptor(Operands::start(stage_.slot) + Right::kLoader.start, kRightSlabBytes,
                             kLineBytes) +
           (offset >> 4);
  }

  template <int kUsed = kBlocks>
  FUSEMM_INLINE void issue(Piece& accumulators, bool accumulate, int piece = 0) const {
    constexpr int kBlockBytes = kWarpgroups * kSlabBytes;
    constexpr int kStep = (Left::kLoader.transposed ? kSlabBytes : tile::kLineBytes) / kInstructions;
    const u64 left = wgmma::descriptor(Operands::start(stage_.slot) + warpgroup_ * kSlabBytes, kSlabBytes);
    const int left_offset = Scales::first_row(piece) / 2 * kBlockBytes;
    const int right_offset = Scales::first_column(piece) * kShape.map.columns.lanes * tile::kLineBytes;
    wgmma::fence();
#pragma unroll
    for (int k = 0; k < kInstructions; ++k) {
#pragma unroll
      for (int block = 0; block < kUsed; ++block) {
        multiply_block(accumulators[2 * block], accumulators[2 * block + 1],
                       left + ((left_offset + block * kBlockBytes + k * kStep) >> 4),
                       right_descriptor(k) + (right_offset >> 4), accumulate || k > 0);
      }
    }
    wgmma::commit();
  }

  /// Codes enter the tensor cores from registers. Scales apply to the f32 sums of chunks, or else to the
  /// codes. Each slice of a step is decoded while the one before it is multiplied.
  FUSEMM_INLINE void add_decoded_step(Accumulators<Spec>& accumulators, u32 first_code) {
    constexpr bool kInChunks = kShape.chunk_steps > 0;
    constexpr bool kScalesChunks = kInChunks && !kTransposed;
    constexpr int kChunkK = kScalesChunks ? tile::smaller(Left::kScales.group, kShape.tile_k) : kShape.tile_k;
    constexpr int kSliceInstructions = kChunkK == kDecodedInstructionK ? 1 : 2;
    constexpr int kSliceK = kSliceInstructions * kDecodedInstructionK;
    Operands::wait_until_full(stage_);
    Accumulators<Spec> chunk;
    Accumulators<Spec>& target = kInChunks ? chunk : accumulators;
    const Decoder decoder(coord_, stage_.slot * Operands::kMemory.stage_bytes(), tables(first_code));
#pragma unroll
    for (int first = 0; first < kShape.tile_k; first += kSliceK) {
      u32 fragments[kSliceInstructions][kBlocks][4];
#pragma unroll
      for (int index = 0; index < kSliceInstructions * kBlocks; ++index) {
        u32(&words)[4] = fragments[index / kBlocks][index % kBlocks];
        decoder.decode(words, index % kBlocks, first + index / kBlocks * kDecodedInstructionK);
        // Computed before the fence that lets the tensor cores read it.
#pragma unroll
        for (u32& word : words) word = opaque(word);
      }
      wgmma::fence();
#pragma unroll
      for (int index = 0; index < kSliceInstructions * kBlocks; ++index) {
        const int block = index % kBlocks;
        const int k = first + index / kBlocks * kDecodedInstructionK;
        multiply_block(target[2 * block], target[2 * block + 1], fragments[index / kBlocks][block],
                       right_descriptor(k / kDecodedInstructionK), !kInChunks || k % kChunkK > 0);
      }
      wgmma::commit();
      if (kScalesChunks && (first + kSliceK) % kChunkK == 0) {
        Scales scales;
        scales.read(tables(first_code), coord_, first);
        finish(chunk);
        scales.add(accumulators, chunk, 0, coord_);
      }
    }
    if constexpr (!kScalesChunks) finish(target);
    if constexpr (kInChunks && !kScalesChunks)
      each_accumulator<Spec>([&](int row, int column) { accumulators[row][column] += chunk[row][column]; });
    release(stage_.slot);
    stage_.advance();
  }

  u32 warpgroup_;
  tile::ThreadCoord coord_;
  typename Operands::Position& stage_;
};

}  // namespace fusemm::device
