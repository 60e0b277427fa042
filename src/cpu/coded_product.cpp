// A coded operand times a few lines. The codes go from memory to registers, and no value is ever stored.
#include <algorithm>
#include <array>
#include <vector>

#include "core/quantized_form.hpp"
#include "cpu/coded_operand.hpp"
#include "cpu/operand.hpp"
#include "cpu/product.hpp"

namespace fusemm::cpu {
namespace {

using simd::kCodedLines;

/// With more lines than this, decoding once into the cache costs less than decoding for each pass.
constexpr std::int64_t kFewLines = 8;
/// Of all the lines of one pass. They stay in L1.
constexpr std::int64_t kLineElements = 4096;
/// Enough to repay reordering the lines, and few enough to stay in L2 from pass to pass.
constexpr std::int64_t kCodedTileRows = 256;

std::int64_t codes_in_block(CodeType type) { return std::int64_t{simd::kCodedWords} * 32 / bits_of(type); }

bool can_multiply(const std::optional<lower::Decoding>& decoding, const Machine& machine) {
  if (!decoding || decoding->is_transposed) return false;
  return machine.simd.routines->codes(decoding->type, decoding->group, !decoding->zero_points.empty())
             .multiply_one != nullptr;
}

class CodedProduct final : public TileProduct {
 public:
  CodedProduct(const lower::Product& product, const simd::Routines& routines, const Schedule& schedule,
               MemoryPlan& scratch)
      : left_is_coded_(schedule.swapped),
        pitch_(round_up(schedule.tile_columns, simd::kChunk)),
        // A last pass may have lines of zeros.
        panel_accumulators_(round_up(schedule.tile_rows, kCodedLines) * pitch_),
        accumulators_at_(scratch.reserve(2 * panel_accumulators_ * sizeof(float))),
        natural_at_(scratch.reserve(kLineElements * sizeof(float))),
        lines_at_(scratch.reserve(kLineElements * sizeof(float))) {
    const lower::Operand& left = product.segments.front().left;
    const lower::Operand& right = product.segments.front().right;
    for (int panel = 0; panel < product.panels(); ++panel) {
      coded_.emplace_back(routines, left_is_coded_ ? left : right, left_is_coded_ ? 0 : panel);
      others_.emplace_back(routines, left_is_coded_ ? right : left, left_is_coded_ ? panel : 0);
    }
    const int bits = bits_of(coded_[0].decoding().type);
    for (std::int64_t k = 0; k < codes_in_block(coded_[0].decoding().type); ++k) {
      const std::int64_t field = bits == 4 ? nibble_of(k) : k;
      order_.push_back(static_cast<int>(field % (32 / bits) * simd::kCodedWords + field / (32 / bits)));
    }
  }

  void run(const Call& call, const Block& tile, Range k_range, std::byte* scratch,
           Sink& sink) const override {
    const Range lines = left_is_coded_ ? tile.columns : tile.rows;
    AccumulatorView accumulators{.pitch = pitch_};
    for (int panel = 0; panel < std::ssize(coded_); ++panel) {
      float* const totals =
          reinterpret_cast<float*>(scratch + accumulators_at_) + panel * panel_accumulators_;
      std::fill_n(totals, panel_accumulators_, 0.F);
      for (std::int64_t line = 0; line < lines.count; line += kCodedLines) {
        const Range some = lines.part(line, kCodedLines);
        const std::int64_t longest_k = kLineElements / pass_lines(some);
        for (std::int64_t k = 0; k < k_range.count; k += longest_k) {
          const Block block = {tile.batch, some, k_range.part(k, longest_k)};
          const float* const reordered = reorder(call, others_[panel], block, scratch);
          multiply(call, coded_[panel], left_is_coded_ ? tile.rows : tile.columns, block, reordered,
                   totals + line * line_step());
        }
      }
      accumulators.panels[panel] = reinterpret_cast<const std::byte*>(totals);
    }
    sink.take(tile, accumulators);
  }

 private:
  static std::int64_t pass_lines(Range lines) { return lines.count == 1 ? 1 : kCodedLines; }
  [[nodiscard]] std::int64_t line_step() const { return left_is_coded_ ? 1 : pitch_; }

  /// The lines in the order of CodedMultiplication, padded with zeros.
  const float* reorder(const Call& call, const PanelReader& operand, const Block& block,
                       std::byte* scratch) const {
    const std::int64_t k_size = round_up(block.columns.count, kCodeRun);
    const std::int64_t lines = pass_lines(block.rows);
    auto* const natural = reinterpret_cast<float*>(scratch + natural_at_);
    auto* const reordered = reinterpret_cast<float*>(scratch + lines_at_);
    if (k_size != block.columns.count || lines != block.rows.count) std::fill_n(natural, lines * k_size, 0.F);
    operand.decode(call, block, {scratch + natural_at_, k_size});
    const std::int64_t width = std::ssize(order_);
    const int* const order = order_.data();
    for (std::int64_t first = 0; first < k_size; first += width) {
      for (std::int64_t line = 0; line < lines; ++line) {
        const float* const from = natural + line * k_size + first;
        float* const to = reordered + first * lines + line * width;
        for (std::int64_t k = 0; k < width; ++k) to[order[k]] = from[k];
      }
    }
    return reordered;
  }

  void multiply(const Call& call, const CodedOperand& coded, Range rows, const Block& lines,
                const float* reordered, float* accumulators) const {
    static constexpr float kOne = 1;
    std::array<std::int64_t, kLineElements / simd::kShortestGroup> offsets{};
    simd::CodedMultiplication job{.first = lines.columns.first,
                                  .k = round_up(lines.columns.count, kCodeRun),
                                  .table_offsets = offsets.data(),
                                  .lines = reordered,
                                  .line_step = line_step(),
                                  .row_step = left_is_coded_ ? pitch_ : 1};
    const auto kernel =
        lines.rows.count == 1 ? coded.routines().multiply_one : coded.routines().multiply_most;
    CodedOperand::WideTables wide;
    std::int64_t table_step = -1;
    for (std::int64_t row = 0; row < rows.count; row += job.rows.count) {
      const simd::CodeRows& found = job.rows =
          coded.rows(call, {lines.batch, rows.part(row, rows.count), {job.first, job.k}}, wide);
      if (found.scales == nullptr) job.rows.scales = &kOne;
      for (std::int64_t k = 0; found.table_step != table_step && k < job.k; k += simd::kShortestGroup) {
        const std::int64_t group = std::min((job.first + k) / found.group, found.groups - 1);
        offsets[k / simd::kShortestGroup] =
            ((group >> found.line_shift) - found.first_line) * found.table_step +
            group % (1 << found.line_shift);
      }
      table_step = found.table_step;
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
  // By panel.
  std::vector<CodedOperand> coded_;
  std::vector<PanelReader> others_;
  std::vector<int> order_;  ///< Where each element of a block of one line goes.
};

}  // namespace

std::optional<Schedule> coded_schedule(const lower::Step& step, const Machine& machine, const Config& pinned,
                                       SumOrder order) {
  const Config config{.mainloop = Mainloop::simd};
  if (order == SumOrder::fixed || (pinned != Config{} && pinned != config)) return std::nullopt;
  const bool swapped = step.columns < step.rows;
  const lower::Segment& segment = step.product->segments.front();
  const auto& decoding = (swapped ? segment.left : segment.right).decoding;
  if (std::min(step.rows, step.columns) > kFewLines || !can_multiply(decoding, machine)) return std::nullopt;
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
