// Each row of an operand, along K, is counted in a unit: the power of two that brings its largest element to
// just under 2^15. An element is then high + low / 2^11 in two f16 parts, and a product is
//
//   (low @ high + high @ low) / 2^11 + high @ high.
//
// The parts hold an element to 2^-23 of itself, and low @ low is at most 2^-22 of a term. So a term is off by
// at most 2^-21 of itself. An element that is *faint*, too small for a normal f16, adds up to 2^-20 units
// more. That is 2^-24 of a term whose factors are both *solid*. So a sum that has a solid term for each faint
// element is off by at most 9 * 2^-24 of the sum of its terms' magnitudes.
//
// A row's *margin* is its solid elements less its faint ones. Two rows whose margins exceed K together have
// that many more solid terms than faint elements, wherever those lie. Where the least margins of the two
// operands do not show this, the strict product runs instead.
#include "lower/split_products.hpp"

#include <algorithm>
#include <cmath>

#include "lower/digits.hpp"

namespace fusemm::lower {
namespace {

constexpr double kMostUnits = 0x1p15;
constexpr double kLowWeight = 0x1p-11;
constexpr double kSolidFrom = 4;
constexpr double kFaintBelow = 0x1p-13;
/// A sum of fewer terms is nearly exact in f32, as in x @ identity, so the parts' errors would show.
constexpr std::int64_t kFewestSolidTerms = 16;
/// The least that a row's largest element may be. Its unit, and any sum that matters times that,
/// are then normal numbers.
constexpr double kLeastPeak = 0x1p-100;
/// Under the first, few rows have enough solid terms. Over the second, f32 could not count the margins.
constexpr std::int64_t kShortestSplitK = 4 * kFewestSolidTerms;
constexpr std::int64_t kLongestSplitK = 1 << 22;

/// A panel's digits as the axes of a tensor, except for the batches that repeat it.
Digits distinct_digits(const IndexMap& map) {
  Digits digits = map.batch;
  std::erase_if(digits, [](const Digit& digit) { return digit.stride == 0; });
  for (const Digits* axis : {&map.row, &map.column}) digits.insert(digits.end(), axis->begin(), axis->end());
  return digits;
}

bool can_split(const Step& step) {
  if (!step.product || step.condition || step.product->groups || step.product->segments.size() > 1)
    return false;
  bool is_plain = step.product->k() >= kShortestSplitK && step.product->k() <= kLongestSplitK;
  for_each_access(*step.product, [&](const Access& panel, bool /*is_left*/) {
    is_plain &=
        panel.dtype == DType::f32 && !panel.lookup && std::ssize(distinct_digits(panel.map)) <= kMaxRank;
  });
  return is_plain;
}

/// The least power of two that is at least x. Adding x to 2^24 x rounds it up to that, or to 0 if it is one.
Value power_of_two_from(const Value& x) {
  const Value large = x * 0x1p24;
  return maximum((large + x) - large, x);
}

/// Of [batches, rows, k]. The last two have one element for each row.
struct SplitRows {
  Value high;
  Value low;
  Value unit;
  Value margin;
};

SplitRows split_rows(const Value& x, const Value& peak) {
  const Value unit = power_of_two_from(maximum(peak, kLeastPeak)) * (1 / kMostUnits);
  const Value units = x * (1 / unit);
  const Value high = cast(units, DType::f16);
  const Value low = cast((units - cast(high, DType::f32)) * (1 / kLowWeight), DType::f16);

  // No strict sum of two such rows overflows. Infinity and NaN are out of range too.
  const double greatest_peak = std::sqrt(0x1p126 / static_cast<double>(x.size(-1)));
  const Value is_in_range = (peak >= kLeastPeak) & (peak <= greatest_peak);
  const Value is_faint = (abs(units) < kFaintBelow) & (x != 0);
  const Value worth = cast(abs(units) >= kSolidFrom, DType::f32) - cast(is_faint, DType::f32);
  // A row of zeros has no error to outweigh.
  return {high, low, unit, sum(where(peak == 0, 1, where(is_in_range, worth, -1)), {-1}, true)};
}

/// The parts as a product reads them, and the units as its epilogue does.
struct SplitPanel {
  Access high;
  Access low;
  Access unit;
};

/// Has the program multiply each of its products by the units of the row and the column.
void restore_units(Step& step, const std::array<std::vector<SplitPanel>, 2>& sides) {
  std::vector<Instruction> program;
  const auto append = [&](const Instruction& instruction) {
    program.push_back(instruction);
    return static_cast<int>(program.size()) - 1;
  };
  std::array<std::vector<int>, 2> units;
  for (const int side : {0, 1}) {
    for (const SplitPanel& panel : sides[side]) {
      units[side].push_back(append({.op = ir::Op::input, .slot = static_cast<int>(step.loads.size())}));
      step.loads.push_back(panel.unit);
    }
  }
  std::vector<int> moved;
  for (Instruction instruction : step.program) {
    for (int i = 0; i < operand_count(instruction); ++i)
      instruction.operands[i] = moved[instruction.operands[i]];
    int value = append(instruction);
    for (const std::vector<int>& side : units) {
      if (instruction.op == ir::Op::matmul)
        value = append({.op = ir::Op::mul, .operands = {value, side[instruction.slot % side.size()]}});
    }
    moved.push_back(value);
  }
  step.program = std::move(program);
  for (Store& store : step.stores) store.value = moved[store.value];
  for (Reduction& reduction : step.reductions) {
    reduction.value = moved[reduction.value];
    reduction.position = moved[reduction.position];
  }
}

/// Lowers the splitting of one step's operands as a problem whose arguments are their panels.
class ProductSplitter {
 public:
  /// Adds its temporaries to `temporary_bytes`.
  ProductSplitter(const Step& step, const Drafter& drafter, std::vector<std::int64_t>& temporary_bytes)
      : step_(step),
        drafter_(drafter),
        temporary_bytes_(temporary_bytes),
        first_temporary_(static_cast<int>(temporary_bytes.size())) {}

  std::vector<Step> steps() && {
    for_each_access(*step_.product, [&](const Access& panel, bool is_left) { split(panel, is_left); });
    const Value is_safe = least_margin(0) + least_margin(1) >= step_.product->k() + kFewestSolidTerms;
    const Window safe = assembly_.add_temporary(DType::i32, {});
    const Window unsafe = assembly_.add_temporary(DType::i32, {});
    assembly_.run({{safe, cast(is_safe, DType::i32)}, {unsafe, cast(~is_safe, DType::i32)}}, drafter_);

    Draft draft = std::move(assembly_).finish();
    temporary_bytes_.insert(temporary_bytes_.end(), draft.temporary_bytes.begin(),
                            draft.temporary_bytes.end());
    for (Step& step : draft.steps) {
      for_each_buffer(step, [&](Buffer& buffer, std::int64_t& offset) {
        if (buffer.kind == Buffer::Kind::argument) offset += panels_[buffer.index].map.offset;
        buffer = outside(buffer);
      });
    }
    Step& fast = draft.steps.emplace_back(only_if(safe));
    fast.product = product_of_parts();
    restore_units(fast, sides_);
    draft.steps.emplace_back(only_if(unsafe)).product->is_fallback = true;
    return std::move(draft.steps);
  }

 private:
  /// From a buffer of the splitting's own problem to the same in the whole problem.
  [[nodiscard]] Buffer outside(Buffer buffer) const {
    if (buffer.kind == Buffer::Kind::argument) return panels_[buffer.index].buffer;
    return {buffer.kind, first_temporary_ + buffer.index};
  }

  /// As [batches, rows, k].
  Value read(const Access& panel) {
    Window window{{Buffer::Kind::argument, static_cast<int>(panels_.size())}};
    panels_.push_back(panel);
    for (const auto [extent, stride] : distinct_digits(panel.map)) {
      window.shape.push_back(extent);
      window.strides.push_back(stride);
    }
    return reshape(assembly_.read(window), {-1, extent_of(panel.map.row), extent_of(panel.map.column)});
  }

  Window stored(const Value& value) {
    Window window = assembly_.add_temporary(value.dtype(), value.shape());
    assembly_.run({{window, value}}, drafter_);
    return window;
  }

  /// The parts lie as the panel does, since tensor cores read f16 either way round.
  void split(const Access& panel, bool is_left) {
    const bool is_transposed = panel.map.column.back().stride != 1;
    const Value x = read(panel);
    const Value peak = amax(abs(x), {-1}, true);
    // One step for both the peaks and the parts would run along K, and so across a transposed panel's memory.
    const SplitRows rows = split_rows(x, is_transposed ? assembly_.read(stored(peak)) : peak);
    std::vector<PhaseOutput> outputs;
    const auto store = [&](const Value& value, bool transposes) {
      const Value laid = transposes ? transpose(value) : value;
      const Window window = assembly_.add_temporary(value.dtype(), laid.shape(), value.size(-1) > 1);
      outputs.push_back({window, laid});
      IndexMap map{.batch = repeated_as(panel.map.batch, window.strides[0]),
                   .row = normalized({{value.size(1), window.strides[transposes ? 2 : 1]}}),
                   .column = normalized({{value.size(2), window.strides[transposes ? 1 : 2]}})};
      return Access{outside(window.buffer), window.dtype, std::move(map)};
    };
    SplitPanel parts{store(rows.high, is_transposed), store(rows.low, is_transposed),
                     store(rows.unit, false)};
    IndexMap& units = parts.unit.map;
    units.column = broadcast_digits(is_left ? step_.columns : step_.rows);
    if (!is_left) std::swap(units.row, units.column);
    sides_[is_left ? 0 : 1].push_back(std::move(parts));

    const Window margins = assembly_.add_temporary(DType::f32, rows.margin.shape());
    outputs.push_back({margins, rows.margin});
    assembly_.run(outputs, drafter_);
    margins_[is_left ? 0 : 1].push_back(margins);
  }

  /// Batches that are `stride` apart, and repeat where these do.
  static Digits repeated_as(Digits batch, std::int64_t stride) {
    for (auto digit = batch.rbegin(); digit != batch.rend(); ++digit) {
      if (digit->stride != 0) digit->stride = std::exchange(stride, stride * digit->extent);
    }
    return normalized(batch);
  }

  Value least_margin(int side) {
    Value least = amin(assembly_.read(margins_[side].front()));
    return margins_[side].size() == 1 ? least : minimum(least, amin(assembly_.read(margins_[side].back())));
  }

  [[nodiscard]] Step only_if(const Window& condition) const {
    Step step = step_;
    step.condition = outside(condition.buffer);
    step.joint = Joint::none;
    return step;
  }

  [[nodiscard]] Product product_of_parts() const {
    const auto operand = [&](int side, Access SplitPanel::*part) {
      Operand parts;
      for (const SplitPanel& panel : sides_[side]) parts.panels.push_back(panel.*part);
      return parts;
    };
    const std::int64_t k = step_.product->k();
    return {.segments = {{k, operand(0, &SplitPanel::low), operand(1, &SplitPanel::high)},
                         {k, operand(0, &SplitPanel::high), operand(1, &SplitPanel::low), {kLowWeight}},
                         {k, operand(0, &SplitPanel::high), operand(1, &SplitPanel::high)}},
            .is_split = true};
  }

  const Step& step_;
  const Drafter& drafter_;
  std::vector<std::int64_t>& temporary_bytes_;
  int first_temporary_;
  Problem problem_{.arguments = std::vector<Layout>(1 + step_.product->panels())};
  Assembly assembly_{problem_};
  std::vector<Access> panels_;  ///< By argument.
  std::array<std::vector<SplitPanel>, 2> sides_;
  std::array<std::vector<Window>, 2> margins_;
};

}  // namespace

void split_products(Draft& draft, const Capabilities& capabilities, const Drafter& drafter) {
  std::vector<Step> steps;
  std::vector<std::size_t> starts;  // By step of the draft.
  bool follows_split = false;
  for (Step& step : draft.steps) {
    const std::size_t start = starts.emplace_back(steps.size());
    if (follows_split) step.joint = Joint::none;
    follows_split = can_split(step) && capabilities.splits(step);
    if (follows_split) {
      std::ranges::move(ProductSplitter(step, drafter, draft.temporary_bytes).steps(),
                        std::back_inserter(steps));
      draft.used |= kSplitProducts;
    } else {
      steps.push_back(step);
    }
    for (std::size_t index = start; step.original && index < steps.size(); ++index)
      steps[index].original = starts[*step.original] + index - start;
  }
  draft.steps = std::move(steps);
}

}  // namespace fusemm::lower
