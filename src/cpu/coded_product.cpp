// A coded operand times a few lines. The codes go from memory to registers, and no value is ever stored.
#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "core/quantized_form.hpp"
#include "cpu/coded_operand.hpp"
#include "cpu/operand.hpp"
#include "cpu/product.hpp"

namespace fusemm::cpu {
namespace {

using simd::kCodedLines;

/// The elements of all the lines in one block of K. They stay in L1.
constexpr std::int64_t kLineElements = 4096;
/// Enough to repay reordering the lines, and few enough to stay in L2 from block to block.
constexpr std::int64_t kCodedTileRows = 256;

bool can_multiply(const std::optional<lower::Decoding>& decoding, const Machine& machine) {
  return decoding && !decoding->is_transposed &&
         coded_kernels(*machine.simd.routines, *decoding).multiply[0] != nullptr;
}

class CodedProduct final : public TileProduct {
 public:
  CodedProduct(const lower::Product& product, const simd::Routines& routines, const Schedule& schedule,
               MemoryPlan& scratch)
      : left_is_coded_(schedule.swapped),
        pitch_(round_up(schedule.tile_columns, simd::kChunk)),
        // Lines of zeros make up a power of two.
        panel_accumulators_(round_up(schedule.tile_rows, kCodedLines) * pitch_),
        accumulators_at_(scratch.reserve(2 * panel_accumulators_ * sizeof(float))),
        natural_at_(scratch.reserve(kLineElements * sizeof(float))),
        lines_at_(scratch.reserve(kLineElements * sizeof(float))) {
    const lower::Segment& segment = product.segments.front();
    const lower::Operand& coded = left_is_coded_ ? segment.left : segment.right;
    const lower::Operand& other = left_is_coded_ ? segment.right : segment.left;
    kernels_ = coded_kernels(routines, coded.decoding.value());
    for (int panel = 0; panel < product.panels(); ++panel) {
      coded_.emplace_back(routines, coded, left_is_coded_ ? 0 : panel, DType::f32);
      others_.emplace_back(routines, other, left_is_coded_ ? panel : 0, DType::f32);
    }
    const bool has_nibbles = bits_of(coded.decoding->type) == 4;
    for (std::int64_t k = 0; k < kCodeRun; ++k)
      order_[k] = static_cast<int>(has_nibbles ? nibble_of(k) % 8 * simd::kCodedWords + nibble_of(k) / 8 : k);
  }

  void run(const Call& call, const Block& tile, Range k_range, std::byte* scratch,
           Sink& sink) const override {
    const Range lines = left_is_coded_ ? tile.columns : tile.rows;
    const std::int64_t longest_k = kLineElements / padded(lines);
    AccumulatorView accumulators{.pitch = pitch_};
    for (int panel = 0; panel < std::ssize(coded_); ++panel) {
      float* const totals =
          reinterpret_cast<float*>(scratch + accumulators_at_) + panel * panel_accumulators_;
      std::fill_n(totals, panel_accumulators_, 0.F);
      for (std::int64_t k = 0; k < k_range.count; k += longest_k) {
        const Block block = {tile.batch, lines, k_range.part(k, longest_k)};
        multiply(call, coded_[panel], left_is_coded_ ? tile.rows : tile.columns, block,
                 reorder(call, others_[panel], block, scratch), totals);
      }
      accumulators.panels[panel] = reinterpret_cast<const std::byte*>(totals);
    }
    sink.take(tile, accumulators);
  }

 private:
  static std::int64_t padded(Range lines) {
    return static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(lines.count));
  }

  /// The lines in the order of CodedMultiplication, padded with zeros.
  const float* reorder(const Call& call, const PanelReader& operand, const Block& block,
                       std::byte* scratch) const {
    const std::int64_t k_size = round_up(block.columns.count, kCodeRun);
    const std::int64_t lines = padded(block.rows);
    auto* const natural = reinterpret_cast<float*>(scratch + natural_at_);
    auto* const reordered = reinterpret_cast<float*>(scratch + lines_at_);
    if (k_size != block.columns.count || lines != block.rows.count) std::fill_n(natural, lines * k_size, 0.F);
    operand.decode(call, block, {scratch + natural_at_, k_size});
    for (std::int64_t first = 0; first < k_size; first += kCodeRun) {
      for (std::int64_t line = 0; line < lines; ++line) {
        const float* const from = natural + line * k_size + first;
        float* const to = reordered + first * lines + line * kCodeRun;
#pragma GCC unroll 8
        for (std::int64_t k = 0; k < kCodeRun; ++k) to[order_[k]] = from[k];
      }
    }
    return reordered;
  }

  void multiply(const Call& call, const CodedOperand& coded, Range rows, const Block& lines,
                const float* reordered, float* accumulators) const {
    const Range runs{lines.columns.first, round_up(lines.columns.count, kCodeRun)};
    simd::CodedMultiplication job{.lines = reordered,
                                  .line_step = left_is_coded_ ? 1 : pitch_,
                                  .row_step = left_is_coded_ ? pitch_ : 1};
    const auto kernel = kernels_.multiply[std::countr_zero<std::uint64_t>(padded(lines.rows))];
    CodedOperand::RowTables tables;
    for (std::int64_t row = 0; row < rows.count; row += job.rows.count) {
      job.rows = coded.rows(call, {lines.batch, rows.part(row, rows.count), runs}, tables);
      job.accumulators = accumulators + row * job.row_step;
      kernel(job);
    }
  }

  bool left_is_coded_;
  std::int64_t pitch_;
  std::int64_t panel_accumulators_;
  std::int64_t accumulators_at_;
  std::int64_t natural_at_;
  std::int64_t lines_at_;
  simd::CodedKernels kernels_;
  // By panel.
  std::vector<CodedOperand> coded_;
  std::vector<PanelReader> others_;
  std::array<int, kCodeRun> order_{};  ///< Where each element of a run of one line goes.
};

}  // namespace

std::optional<Schedule> coded_schedule(const lower::Step& step, const Machine& machine, const Config& pinned,
                                       SumOrder order) {
  const Config config{.mainloop = Mainloop::simd};
  if (order == SumOrder::fixed || (pinned != Config{} && pinned != config)) return std::nullopt;
  const bool swapped = step.columns < step.rows;
  const lower::Segment& segment = step.product->segments.front();
  const auto& decoding = (swapped ? segment.left : segment.right).decoding;
  if (std::min(step.rows, step.columns) > kCodedLines || !can_multiply(decoding, machine))
    return std::nullopt;
  const std::int64_t share =
      round_up(ceil_div(std::max(step.rows, step.columns), machine.threads), simd::kChunk);
  const std::int64_t longest = std::min(share, kCodedTileRows);
  return Schedule{.loop = Schedule::Loop::coded,
                  .config = config,
                  .tile_rows = swapped ? std::min(step.rows, longest) : step.rows,
                  .tile_columns = swapped || lower::reduces_in_program(step)
                                      ? step.columns
                                      : std::min(step.columns, longest),
                  .swapped = swapped};
}

std::unique_ptr<TileProduct> make_coded_product(const lower::Step& step, const Machine& machine,
                                                const Schedule& schedule, MemoryPlan& scratch) {
  return std::make_unique<CodedProduct>(*step.product, *machine.simd.routines, schedule, scratch);
}

}  // namespace fusemm::cpu
