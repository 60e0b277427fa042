// The copies that bring an operand from global memory, one K step at a time. A kernel issues these
// descriptions, and the model runs them on checked memory.
#pragma once

#include "gpu/tile/lookup.hpp"
#include "gpu/tile/shared.hpp"
#include "gpu/tile/tensor.hpp"
#include "gpu/tile/work_item.hpp"

namespace fusemm::tile {

/// A position in an operand's tile.
struct OperandPoint {
  int row = 0;
  int k = 0;
};

/// What every loader knows of its operand. A tile of one panel lies as lines along its contiguous axis.
struct Loader {
  TensorRef tensor;
  int element_bytes = 2;
  int panels = 1;
  int rows = 1;
  int k = 1;                ///< The elements of one step, which for codes are bytes.
  int code_bits = 0;        ///< 0 unless it holds codes.
  bool transposed = false;  ///< Lines run down the rows, not along K.
  int start = 0;            ///< In shared memory.
  /// Its rows of codes lie along K, and `rows` and `k` are then a step's K and the bytes of the tile's rows.
  bool has_transposed_codes = false;

  [[nodiscard]] constexpr int line_length() const { return transposed ? rows : k; }
  [[nodiscard]] constexpr int panel_bytes() const { return rows * k * element_bytes; }

  /// The elements of a row that hold a step. Rows of codes are padded to whole runs of 128.
  template <class Index>
  [[nodiscard]] constexpr KStep<Index> elements_of(KStep<Index> step) const {
    if (code_bits == 0) return step;
    const int run = 128 * code_bits / 8;
    return {step.first / (8 / code_bits), k == run ? run : (step.count + 127) / 128 * run};
  }
};

/// Threads copy a tile, a vector each in every pass. All sizes are powers of two.
struct VectorLoader : Loader {
  int threads = 1;        ///< 1 if each thread reads for itself what it needs.
  int swizzle_bytes = 0;  ///< Of its stages in shared memory. 0: the vectors go to registers.
  LookupRef lookup;

  /// What a thread works out once for each item. With one stride along each axis, `offset` takes in its batch
  /// and its place, so that what varies with the pass is the same in every thread.
  template <class Index>
  struct Cursor {
    int batch;
    Index first_row;
    int rows_left;  ///< From the thread's first.
    i64 offset;
  };

  /// cp.async can cut a copy short, but moves no fewer than four bytes.
  [[nodiscard]] constexpr bool is_async() const {
    return swizzle_bytes > 0 && tensor.vector * element_bytes >= 4;
  }
  [[nodiscard]] constexpr bool is_linear() const {
    return tensor.rows.count <= 1 && tensor.columns.count <= 1;
  }
  [[nodiscard]] constexpr int vectors() const { return rows * k / tensor.vector; }
  [[nodiscard]] constexpr int passes() const { return larger(vectors() / threads, 1); }
  [[nodiscard]] constexpr bool takes_part(int thread) const {
    return vectors() >= threads || thread < vectors();
  }

  [[nodiscard]] constexpr OperandPoint point(u32 thread, int pass) const {
    const u32 per_line = line_length() / tensor.vector;
    const u32 before = pass * threads;
    const auto line = static_cast<int>(before / per_line + thread / per_line);
    const auto along = static_cast<int>((before % per_line + thread % per_line) * tensor.vector);
    return transposed ? OperandPoint{along, line} : OperandPoint{line, along};
  }

  template <class Index>
  [[nodiscard]] constexpr Cursor<Index> cursor(const FastDigit* digits, int batch, Span<Index> span,
                                               u32 thread) const {
    const OperandPoint own = point(thread, 0);
    const int rows_left = static_cast<int>(smaller<Index>(span.end - span.first, rows)) - own.row;
    if (!is_linear()) return {batch, span.first, rows_left, 0};
    return {0, 0, rows_left, tensor.offset(digits, batch, span.first + own.row, Index{own.k})};
  }

  /// `base`, moved on to the thread's vector in the step that starts at `first`.
  template <class Pointer, class Index>
  [[nodiscard]] constexpr Pointer source(Pointer base, const FastDigit* digits, const Cursor<Index>& cursor,
                                         u32 thread, int pass, Index first) const {
    const OperandPoint at = point(is_linear() ? 0 : thread, pass);
    return base + cursor.offset +
           tensor.offset(digits, cursor.batch, cursor.first_row + at.row, first + at.k);
  }

  /// The offset of that vector's entry in the index.
  template <class Index>
  [[nodiscard]] constexpr i64 entry(const FastDigit* digits, int batch, Index first_row, u32 thread, int pass,
                                    Index first) const {
    const OperandPoint at = point(thread, pass);
    return lookup.index.offset(digits, batch, first_row + at.row, first + at.k);
  }

  /// How many of that vector's elements exist, when `count` of the step's do.
  template <class Index>
  [[nodiscard]] constexpr int present(const Cursor<Index>& cursor, u32 thread, int pass, int count) const {
    const int down = cursor.rows_left - point(0, pass).row;
    const int along = count >= k ? tensor.vector : count - point(thread, pass).k;
    if ((transposed ? along : down) <= 0) return 0;
    return larger(smaller(transposed ? down : along, tensor.vector), 0);
  }

  [[nodiscard]] constexpr u32 panel_start(int stage, int panel) const {
    return start + (stage * panels + panel) * panel_bytes();
  }
  [[nodiscard]] constexpr u32 offset_in_panel(OperandPoint at) const {
    const int line = transposed ? at.k : at.row;
    const int byte = (transposed ? at.row : at.k) * element_bytes;
    const int line_bytes = line_length() * element_bytes;
    return swizzle_bytes == 0 ? line * line_bytes + byte : swizzled(line, byte, line_bytes, swizzle_bytes);
  }
};

/// A transposed tile in shared memory is a row of slabs: this wide if that divides it, and else narrower.
inline constexpr int kSlabRows = 64;
inline constexpr int kNarrowestSlab = 16;

/// TMA copies a tile as boxes of whole lines. A step that is longer than a line lies as slices of K. The
/// blocks of a multicast group take the boxes in turn, and each box goes to all of them.
struct BoxLoader : Loader {
  int line_bytes = kLineBytes;  ///< Less for 4-bit codes, and for narrow slabs.
  int box_lines = 8;
  int multicast = 1;    ///< The blocks in the group.
  int rank_stride = 1;  ///< Between their ranks in the cluster.
  /// TMA takes ten times as long to fill a row with zeros as to load one. Where items end with their tensor,
  /// a further tensor map for each panel has a box of just the last rows.
  bool has_short_box = false;

  struct Box {
    int map;  ///< Of the kernel's tensor maps.
    TmaCoordinates corner;
    u32 offset;          ///< In the stage.
    OperandPoint first;  ///< In the step's tile.
  };

  [[nodiscard]] constexpr int slice_k() const {
    return (transposed ? kLineBytes : line_bytes) / element_bytes;
  }
  [[nodiscard]] constexpr int box_rows() const { return transposed ? line_bytes / element_bytes : box_lines; }
  /// Of one panel's slice.
  [[nodiscard]] constexpr int lines() const { return rows * slice_k() * element_bytes / line_bytes; }
  [[nodiscard]] constexpr int slice_bytes() const { return panels * lines() * line_bytes; }
  [[nodiscard]] constexpr int rank_in_group(int rank) const {
    return static_cast<int>(static_cast<u32>(rank) / rank_stride % multicast);
  }
  /// A bit for each rank of the block's group.
  [[nodiscard]] constexpr u32 group_of(int rank) const {
    const u32 first_group = ((1U << multicast * rank_stride) - 1) / ((1U << rank_stride) - 1);
    return first_group << (rank - rank_in_group(rank) * rank_stride);
  }

  /// What a block receives of one step. Boxes past the item's rows are left out: what stays behind in the
  /// stage reaches only accumulators that lie outside the item.
  [[nodiscard]] constexpr int bytes(Span<int> span) const {
    if (has_transposed_codes) return span.first < span.end ? panel_bytes() : 0;
    const int present = larger(smaller(span.end - span.first, rows), 0);
    const int loaded = has_short_box ? present : (present + box_rows() - 1) / box_rows() * box_rows();
    return loaded * panels * k * element_bytes;
  }

  /// Calls visit(box) for those of a step that fall to the block of this rank.
  template <class Visit>
  constexpr void each_box(const FastDigit* digits, int batch, Span<int> span, KRange<int> range, int step,
                          int rank, Visit visit) const {
    int first = range.first + step * k;
    if (has_transposed_codes) {
      if (span.first >= span.end) return;
      // All of the step, so that TMA fills what lies past K with zeros.
      first = span.first / (8 / code_bits);
      span = {0, step * rows, (step + 1) * rows};
    }
    const int boxes = lines() / box_lines;
    const int present = span.end - span.first;
    FUSEMM_PRAGMA(unroll)
    for (int slice = 0; slice < k / slice_k(); ++slice) {
      FUSEMM_PRAGMA(unroll)
      for (int round = 0; round < boxes; round += multicast) {
        const int box = round + rank_in_group(rank);
        const int line = box * box_lines;
        const OperandPoint at{transposed ? line / slice_k() * box_rows() : line,
                              slice * slice_k() + (transposed ? line % slice_k() : 0)};
        if (at.row >= present) break;
        const int map = tensor.slot + (has_short_box && at.row + box_lines > present ? panels : 0);
        const TmaCoordinates corner = tensor.coordinates(digits, batch, span.first + at.row, first + at.k,
                                                         transposed ? range.first + range.k : span.end);
        FUSEMM_PRAGMA(unroll)
        for (int panel = 0; panel < panels; ++panel) {
          const u32 offset = start + slice * slice_bytes() + (panel * boxes + box) * box_lines * line_bytes;
          visit(Box{map + panel, corner, offset, at});
        }
      }
    }
  }
};

/// A warpgroup copies a tile whose lines an index picks, into the layout of a BoxLoader. Eight threads take
/// the chunks of a line, in each of its slices of 128 bytes. Only the index's axis has more than one stride.
struct GatherLoader : Loader {
  static constexpr int kChunkBytes = 16;
  static constexpr int kLineThreads = kLineBytes / kChunkBytes;
  static constexpr int kThreads = kWarpgroupWarps * kWarpSize;

  LookupRef lookup;

  [[nodiscard]] constexpr int lines() const { return transposed ? k : rows; }
  [[nodiscard]] constexpr int slices() const { return line_length() * element_bytes / kLineBytes; }
  [[nodiscard]] constexpr int passes() const { return (lines() * kLineThreads + kThreads - 1) / kThreads; }
  [[nodiscard]] constexpr int line(u32 thread, int pass) const {
    return static_cast<int>(thread / kLineThreads) + pass * (kThreads / kLineThreads);
  }
  [[nodiscard]] constexpr bool has_line(u32 thread, int pass) const {
    return lines() >= line(0, pass + 1) || line(thread, pass) < lines();
  }
  /// Where in its lines the thread's chunk of a slice starts.
  [[nodiscard]] constexpr int along(u32 thread, int slice) const {
    return (static_cast<int>(thread % kLineThreads) * kChunkBytes + slice * kLineBytes) / element_bytes;
  }

  /// Of a line's first element, in `ref`: the tensor or its index.
  [[nodiscard]] constexpr i64 line_offset(const TensorRef& ref, const FastDigit* digits, int batch,
                                          int line) const {
    return transposed ? ref.offset(digits, batch, 0, line) : ref.offset(digits, batch, line, 0);
  }

  /// Of the thread's chunk, when `length` elements of a line exist.
  [[nodiscard]] constexpr int present_bytes(u32 thread, int slice, int length) const {
    return smaller(larger((length - along(thread, slice)) * element_bytes, 0), kChunkBytes);
  }

  /// Passes and slices move on by whole turns of the swizzle, and so by constants.
  [[nodiscard]] constexpr u32 offset_in_stage(u32 thread, int panel, int pass, int slice) const {
    const int block = transposed ? panel * slices() + slice : slice * panels + panel;
    return start + (block * lines() + line(0, pass)) * kLineBytes +
           swizzled(line(thread, 0), thread % kLineThreads * kChunkBytes, kLineBytes);
  }
};

/// Where one step's codes lie in their operand.
template <class Index>
struct CodeTile {
  Span<Index> rows;
  Index first = 0;  ///< In each row.
  Index k = 0;      ///< The codes of a row.

  /// `span` has the item's rows of that operand.
  static constexpr CodeTile of(const Loader& loader, Span<Index> span, Index step_first, Index whole_k) {
    if (loader.has_transposed_codes) return {{0, step_first, whole_k}, span.first, span.end};
    return {span, step_first, whole_k};
  }
};

/// Threads copy the scales or zero points of a tile of codes: a 32-bit word for each row and each `part_k`
/// codes.
struct TableLoader {
  TensorRef tensor;  ///< Of words. Its columns are parts, and its vectors run down the rows.
  int panels = 1;
  int rows = 1;
  int parts = 0;     ///< In a row of the tile. 0: there is no table.
  int part_k = 128;  ///< 16, 32, 64 or 128.
  int start = 0;     ///< Among the step's tables.
  TableType type = TableType::f32;
  int group = 128;     ///< The codes that share an entry of a word: a power of two.
  int block_rows = 1;  ///< So many rows in a row share their words, which are copied once.

  [[nodiscard]] constexpr bool exists() const { return parts > 0; }
  [[nodiscard]] constexpr bool is_in_few_blocks() const { return block_rows >= 32 && block_rows % 8 == 0; }
  [[nodiscard]] constexpr int words() const { return parts * panels * rows / block_rows; }
  [[nodiscard]] constexpr int bytes() const { return 16 * ((words() + 3) / 4); }

  /// Of the word for code `k` of the tile. `row` runs on through the panels.
  [[nodiscard]] constexpr u32 offset(u32 k, u32 row) const {
    return start + 4 * (k / part_k * (panels * rows / block_rows) + row / block_rows);
  }
  /// Of that code's entry in its word, if the tile starts at code `first`, a multiple of 128.
  [[nodiscard]] constexpr u32 shift(u32 first, u32 k) const {
    const u32 entries = 32 / bits_of(type);
    return ((entries * group > 128 ? first : 0) + k) / group % entries * bits_of(type);
  }

  /// Calls visit(panel, offset in the tensor, the words that exist, offset among the tables) for a thread's
  /// vectors.
  template <class Index, class Visit>
  constexpr void each_vector(const FastDigit* digits, int batch, CodeTile<Index> codes, int thread,
                             int threads, Visit visit) const {
    const auto [span, first, k] = codes;
    const i64 in_batch = tensor.batch.offset(digits, batch);
    const int pitch = block_rows * tensor.vector;
    FUSEMM_PRAGMA(unroll 1)
    for (int part = 0; part < parts; ++part) {
      const Index column = first / part_k + part;
      const i64 in_column = in_batch + tensor.columns.offset(digits, column);
      const int rows_left =
          column * part_k < k ? static_cast<int>(smaller<Index>(span.end - span.first, rows)) : 0;
      FUSEMM_PRAGMA(unroll 4)
      for (int before = 0; before < rows; before += threads * pitch) {
        const int row = before + thread * pitch;
        if (rows % (threads * pitch) != 0 && row >= rows) break;
        const i64 source = in_column + tensor.rows.offset(digits, span.first + row);
        FUSEMM_PRAGMA(unroll)
        for (int panel = 0; panel < panels; ++panel)
          visit(panel, source, larger(smaller(rows_left - row, tensor.vector), 0),
                offset(part * part_k, panel * rows + row));
      }
    }
  }
};

}  // namespace fusemm::tile
