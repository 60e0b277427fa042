#include "gpu/plan/work.hpp"

#include <utility>

#include "core/integers.hpp"
#include "gpu/plan/main_loop.hpp"
#include "gpu/plan/tensors.hpp"
#include "lower/digits.hpp"
#include "lower/stored_values.hpp"

namespace fusemm::gpu {
namespace {

using ir::Op;

int weight_of(const lower::Instruction& instruction) {
  const bool is_fast = instruction.may_approximate;
  switch (instruction.op) {
    case Op::matmul:
    case Op::constant:
    case Op::scalar: return 0;
    case Op::arange: return 4;
    case Op::rsqrt: return 6;
    case Op::floor_divide:
    case Op::remainder: return 30;
    case Op::exp: return is_fast ? 5 : 10;
    case Op::div:
    case Op::sqrt: return is_fast ? 6 : 14;
    case Op::sigmoid: return is_fast ? 9 : 26;
    case Op::log:
    case Op::tanh:
    case Op::expm1:
    case Op::erf: return 22;
    case Op::log1p: return 30;
    case Op::log10: return 60;
    case Op::erfc: return is_fast ? 18 : 45;
    case Op::sin:
    case Op::cos:
    case Op::pow: return 100;
    case Op::topk_positions: return 2;
    case Op::argmax:
    case Op::argmin:
    case Op::logsumexp:
    case Op::sumexp: return 7;
    default: return 1;
  }
}

/// `is_uniform` says the same of the instructions before it.
bool is_same_throughout(const lower::Step& step, const lower::Instruction& instruction,
                        const std::vector<bool>& is_uniform) {
  if (instruction.op == Op::input) {
    const lower::Access& load = step.loads[instruction.slot];
    return !load.lookup && is_broadcast(load.map.row) && is_broadcast(load.map.column);
  }
  return instruction.op != Op::matmul && instruction.op != Op::arange &&
         std::ranges::all_of(operands_of(instruction), [&](int operand) { return is_uniform[operand]; });
}

/// By instruction: whether more than a picked column needs it.
std::vector<bool> runs_for_each_element(const lower::Step& step) {
  std::vector<bool> runs(step.program.size());
  for (const lower::Store& store : step.stores) runs[store.value] = true;
  for (const lower::Reduction& reduction : step.reductions) {
    if (!picked_column(step, reduction)) runs[reduction.value] = runs[reduction.position] = true;
  }
  for (std::size_t at = runs.size(); at-- > 0;) {
    for (const int operand : operands_of(step.program[at])) runs[operand] = runs[operand] || runs[at];
  }
  return runs;
}

/// By instruction: whether it follows from the program's reductions and from numbers alone.
std::vector<bool> row_values_of(const lower::Step& step) {
  std::vector<bool> found;
  for (const lower::Instruction& instruction : step.program) {
    const bool varies =
        instruction.op == Op::matmul || instruction.op == Op::arange || instruction.op == Op::input;
    found.push_back(
        ir::info(instruction.op).kind == ir::OpKind::reduction ||
        (!varies && std::ranges::all_of(operands_of(instruction), [&](int at) { return found[at]; })));
  }
  return found;
}

/// The largest of a row's equal values is any of them, which a tile that spans the row can store at once. So
/// the scales of codes need no second kernel.
void store_row_values(lower::Step& step) {
  if (!reduces_in_program(step)) return;
  const std::vector<bool> is_row_value = row_values_of(step);
  std::erase_if(step.reductions, [&](const lower::Reduction& reduction) {
    if (reduction.op != Op::amax || reduction.over_rows || !is_row_value[reduction.value] ||
        distinct(reduction.target.map.batch) != step.batches)
      return false;
    step.stores.push_back({reduction.value, reduction.target});
    return true;
  });
}

/// A dense tensor of `lines` lines for each batch, each padded to whole cache lines or, if short, vectors.
struct Padded {
  std::int64_t pitch;
  std::int64_t batch_stride;

  Padded(std::int64_t lines, std::int64_t length, DType dtype) {
    const std::int64_t bytes = length * bytes_of(dtype);
    pitch =
        round_up(bytes, bytes > tile::kLineBytes ? tile::kLineBytes : lower::kMaxAlignment) / bytes_of(dtype);
    batch_stride = lines * pitch;
  }
};

}  // namespace

Work work_of(lower::Step step) {
  Work work{std::move(step)};
  store_row_values(work.step);
  for (lower::Store& store : work.step.stores) store.target.map = with_unit_digits(store.target.map);
  if (!work.step.product) return work;
  for (auto& [k, left, right, scale] : work.step.product->segments) {
    require(are_alike(right.panels.front(), right.panels.back()), "its two panels are laid out differently");
    for (lower::Operand* operand : {&left, &right}) {
      for (lower::Access& panel : operand->panels) {
        panel.map = with_unit_digits(panel.map);
        // Two coded operands are fp8, which the tensor cores read as it is.
        if (left.decoding && right.decoding) panel.dtype = lower::dtype_of_codes(operand->decoding->type);
      }
    }
  }
  work.accumulator = register_type(work.dtype());
  const lower::Access& left = work.first().left.panels.front();
  work.has_rounded_terms = left.buffer.kind == lower::Buffer::Kind::temporary && left.dtype == DType::bf16;
  return work;
}

bool divides_by_constant(const lower::Step& step, const lower::Instruction& instruction) {
  constexpr double kLargestDivisor = 1 << 24;
  if (instruction.op != Op::div || instruction.dtype != DType::f32) return false;
  const lower::Instruction& divisor = step.program[instruction.operands[1]];
  return divisor.op == Op::constant && divisor.literal.real > 1 && divisor.literal.real <= kLargestDivisor;
}

std::optional<PickedColumn> picked_column(const lower::Step& step, const lower::Reduction& reduction) {
  const std::vector<lower::Instruction>& program = step.program;
  const lower::Instruction& masked = program[reduction.value];
  if (reduction.op != Op::sum || reduction.over_rows || masked.op != Op::where) return std::nullopt;
  const lower::Instruction& mask = program[masked.operands[0]];
  const lower::Instruction& filler = program[masked.operands[2]];
  if (mask.op != Op::equal || filler.op != Op::constant || filler.literal != ir::Literal{})
    return std::nullopt;
  const auto uncast = [&](int at) -> const lower::Instruction& {
    const bool is_cast = program[at].op == Op::cast && program[at].dtype == DType::i32 &&
                         step.columns <= std::numeric_limits<int>::max();
    return program[is_cast ? program[at].operands[0] : at];
  };
  for (const int side : {0, 1}) {
    const lower::Instruction& columns = uncast(mask.operands.at(side));
    const lower::Instruction& label = uncast(mask.operands.at(1 - side));
    if (columns.op != Op::arange || label.op != Op::input) continue;
    const auto& [offset, batch, row, column] = step.indices[columns.slot];
    const lower::Access& load = step.loads[label.slot];
    if (offset == 0 && is_broadcast(batch) && is_broadcast(row) &&
        column == lower::Digits{{step.columns, 1}} && !load.lookup && is_broadcast(load.map.column))
      return PickedColumn{masked.operands[1], mask.operands.at(1 - side)};
  }
  return std::nullopt;
}

int program_weight(const lower::Step& step) {
  const int repeats = reduces_in_program(step) ? 2 : 1;

  int weight = static_cast<int>(step.stores.size()) * repeats;
  // The compiler works out once what is the same for all elements, such as dropout's keys.
  std::vector<bool> is_uniform;
  const std::vector<bool> runs = runs_for_each_element(step);
  // Nor does it repeat the long way from a row's magnitude to its scale.
  const auto is_for_a_row = [](const lower::Store& store) { return is_broadcast(store.target.map.column); };
  const bool stores_scales = repeats > 1 && std::ranges::any_of(step.stores, is_for_a_row);
  const std::vector<bool> is_scale = stores_scales ? row_values_of(step) : std::vector<bool>(runs.size());
  const std::vector<int> passes = stores_scales ? passes_of(step) : std::vector<int>();
  for (const lower::Instruction& instruction : step.program) {
    is_uniform.push_back(is_same_throughout(step, instruction, is_uniform));
    const std::size_t at = is_uniform.size() - 1;
    if (!runs[at] || (is_scale[at] && ir::info(instruction.op).kind != ir::OpKind::reduction)) continue;
    // Codes are made in the second pass alone.
    const int times = stores_scales && passes[at] > 0 ? 1 : repeats;
    if (divides_by_constant(step, instruction)) {
      weight += 5 * times;
    } else if (is_floating(instruction.dtype) || !is_uniform.back()) {
      weight += weight_of(instruction) * (instruction.dtype == DType::f64 ? 3 : 1) * times;
    }
  }
  for (const lower::Reduction& reduction : step.reductions) {
    if (picked_column(step, reduction)) continue;
    weight += weight_of({.op = reduction.op}) * (reduction.over_columns ? 1 : 2) * repeats;
  }
  return weight;
}

bool transposes_bytes(const Work& work) {
  const lower::Step& step = work.step;
  const auto stores_across = [](const lower::Store& store) {
    return is_transposed(store.target.map) && bytes_of(store.target.dtype) == 1 && !store.target.lookup;
  };
  const auto loads_along = [](const lower::Access& load) {
    return is_contiguous(load.map.column) && !is_broadcast(load.map.row);
  };
  return !work.is_pack && !reduces_in_program(step) && !selects(step) &&
         std::ranges::any_of(step.stores, stores_across) && std::ranges::any_of(step.loads, loads_along);
}

Work pack(std::vector<lower::Access>& operand, std::int64_t rows, std::int64_t k, RaggedAxis ragged,
          Memory& memory) {
  const DType dtype = operand.front().dtype;
  // Tensor cores read 16-bit operands either way round, so those are spared a transposition.
  const bool by_columns =
      ragged == RaggedAxis::columns
          ? bytes_of(dtype) > 1
          : ragged == RaggedAxis::none && is_transposed(operand.front().map) && bytes_of(dtype) == 2;
  const Padded padded(by_columns ? k : rows, by_columns ? rows : k, dtype);
  lower::IndexMap packed{.batch = operand.front().map.batch,
                         .row = {{rows, by_columns ? 1 : padded.pitch}},
                         .column = {{k, by_columns ? padded.pitch : 1}}};
  std::int64_t elements = padded.batch_stride;
  const bool is_gathered = operand.front().lookup.has_value();
  // Gathered batches may differ whatever their strides.
  if (is_gathered) packed.batch = lower::normalized({{lower::extent_of(packed.batch), 1}});
  for (auto digit = packed.batch.rbegin(); digit != packed.batch.rend(); ++digit) {
    if (digit->stride != 0) digit->stride = std::exchange(elements, elements * digit->extent);
  }

  // A batch that is repeated is copied once. As integers, elements keep their bits.
  const DType bits = bits_of(dtype) == 8    ? DType::u8
                     : bits_of(dtype) == 16 ? DType::i16
                     : bits_of(dtype) == 32 ? DType::i32
                                            : DType::i64;
  const auto once = [&](lower::Access access) {
    access.dtype = bits;
    if (is_gathered) return access;
    std::erase_if(access.map.batch, [](const lower::Digit& digit) { return digit.stride == 0; });
    access.map.batch = lower::normalized(access.map.batch);
    return access;
  };
  Work copy{.step = {.batches = distinct(packed.batch), .rows = rows, .columns = k}, .is_pack = true};
  for (lower::Access& panel : operand) {
    const int slot = static_cast<int>(copy.step.loads.size());
    copy.step.loads.push_back(once(panel));
    copy.step.program.push_back({.op = Op::input, .dtype = register_type(bits), .slot = slot});
    panel = {memory.allocate(elements * bytes_of(dtype)), dtype, packed};
    copy.step.stores.push_back({slot, once(panel)});
    panel.map.batch = lower::normalized(panel.map.batch);
  }
  return copy;
}

SeparateSplit split_separately(const Work& work, int parts, Memory& memory) {
  const lower::Step& step = work.step;
  const Padded padded(step.rows, step.columns, work.accumulator);
  const lower::IndexMap map{.batch = {{step.batches * parts, padded.batch_stride}},
                            .row = {{step.rows, padded.pitch}},
                            .column = {{step.columns, 1}}};
  SeparateSplit split{work, {.step = step, .accumulator = work.accumulator, .parts = parts}};
  split.total.step.product.reset();
  split.total.leaves_sums = std::exchange(split.parts.leaves_sums, false);
  split.parts.step = {.batches = step.batches,
                      .rows = step.rows,
                      .columns = step.columns,
                      .product = step.product,
                      .condition = step.condition};
  for (int panel = 0; panel < step.product->panels(); ++panel) {
    const std::int64_t bytes = step.batches * parts * padded.batch_stride * bytes_of(work.accumulator);
    const lower::Access partials{memory.allocate(bytes), work.accumulator, map};
    split.parts.step.program.push_back({.op = Op::matmul, .dtype = work.accumulator, .slot = panel});
    split.parts.step.stores.push_back({panel, partials});
    split.total.partials.push_back(partials);
  }
  return split;
}

}  // namespace fusemm::gpu
