#include "cpu/epilogue.hpp"

#include <algorithm>
#include <functional>

#include "core/convert.hpp"
#include "cpu/combine.hpp"
#include "cpu/lookup.hpp"

namespace fusemm::cpu {
namespace {

using ir::Op;

Source source_of(const simd::Strip& strip) {
  return {static_cast<const std::byte*>(strip.data), strip.pitch, strip.step};
}

/// Fills the chunk of row `row` with a value of the strip's kind, real or integer.
void fill_chunk(Target strip, std::int64_t row, DType type, Element value) {
  const auto fill = [&]<class T>(T element) {
    std::fill_n(reinterpret_cast<T*>(strip.data) + row * strip.pitch, simd::kChunk, element);
  };
  switch (type) {
    case DType::f32: return fill(static_cast<float>(value.real));
    case DType::f64: return fill(value.real);
    case DType::i32: return fill(static_cast<std::int32_t>(value.integer));
    default: return fill(value.integer);
  }
}

}  // namespace

StripEpilogue::StripEpilogue(const lower::Step& step, const StripProgram& program, const StepFolds& folds,
                             const Call& call, const std::array<std::int64_t, 3>& share, std::byte* scratch)
    : step_(step),
      program_(program),
      folds_(folds),
      call_(call),
      scratch_(scratch),
      strips_(reinterpret_cast<simd::Strip*>(scratch + program.strips_at)) {
  for (std::size_t position = 0; position < program.operations.size(); ++position) {
    const Operation& operation = program.operations[position];
    if (operation.is_uniform) strips_[position] = evaluate(operation, {}, {});
  }
  for (const auto& fold : folds) fold->begin(call, share, scratch);
}

StripEpilogue::~StripEpilogue() {
  for (const auto& fold : folds_) fold->end(scratch_);
}

void StripEpilogue::expect(const Block& block, PrefetchQueue& queue) const {
  for (const StripProgram::Prefetched& tensor : program_.prefetched) {
    queue.add(call_.address(*tensor.access), tensor.access->map, block, tensor.element_bytes);
  }
}

Target StripEpilogue::destination(const Block& block) const {
  if (!program_.only_copies) return {};
  const lower::Access& target = step_.stores[0].target;
  const Target start = {call_.address(target), inner_stride(target.map.row)};
  return start.from(0, row_offset(target.map, block.batch, block.rows.first) + block.columns.first,
                    program_.accumulator_bytes);
}

void StripEpilogue::take(const Block& block, const AccumulatorView& accumulators) {
  for (const auto& fold : folds_) fold->enter(block, scratch_);
  const Extent largest = program_.strip;
  for (std::int64_t row = 0; row < block.rows.count; row += largest.rows) {
    for (std::int64_t column = 0; column < block.columns.count; column += largest.columns) {
      AccumulatorView part = accumulators;
      for (const std::byte*& panel : part.panels) {
        if (panel != nullptr) panel += (row * accumulators.pitch + column) * program_.accumulator_bytes;
      }
      run_strip(
          {block.batch, block.rows.part(row, largest.rows), block.columns.part(column, largest.columns)},
          part);
    }
  }
}

void StripEpilogue::run_strip(const Block& strip, const AccumulatorView& accumulators) {
  for (const int position : program_.varying) {
    strips_[position] = evaluate(program_.operations[position], strip, accumulators);
  }
  // Stores come last, since they may overwrite a tensor whose memory a strip has borrowed.
  for (std::size_t i = 0; i < folds_.size(); ++i) {
    const lower::Reduction& reduction = step_.reductions[i];
    folds_[i]->add(strip, strips_[reduction.value], strips_[reduction.position], scratch_);
  }
  for (std::size_t i = 0; i < step_.stores.size(); ++i) {
    const lower::Store& store = step_.stores[i];
    program_.stores[i].scatter(source_of(strips_[store.value]), call_, store.target, strip);
  }
}

simd::Strip StripEpilogue::evaluate(const Operation& operation, const Block& strip,
                                    const AccumulatorView& accumulators) const {
  const lower::Instruction& instruction = *operation.instruction;
  if (instruction.op == Op::matmul) return {accumulators.panels[instruction.slot], accumulators.pitch, 1};
  // A broadcast axis has the same offset at every index, so any range will do for it.
  const Block block = {strip.batch, operation.by_row ? strip.rows : Range{0, 1},
                       operation.by_column ? strip.columns : Range{0, simd::kChunk}};
  const std::int64_t pitch = operation.by_row ? round_up(block.columns.count, simd::kChunk) : 0;
  const Target result = {scratch_ + operation.at, pitch};
  if (operation.pointwise != nullptr) {
    std::array<simd::Strip, 3> strips;
    for (std::size_t i = 0; i < operation.operands.size(); ++i) strips[i] = strips_[operation.operands[i]];
    operation.pointwise(strips.data(), block.extent(), result.data, pitch);
  } else {
    switch (instruction.op) {
      case Op::input: return load(operation, block, result);
      case Op::arange: write_indices(operation, block, result); break;
      case Op::constant:
        fill_chunk(result, 0, operation.type, {instruction.literal.real, instruction.literal.integer});
        break;
      case Op::scalar:
        fill_chunk(result, 0, operation.type, {call_.arguments.scalars[instruction.slot]});
        break;
      case Op::cast:
      case Op::promote: cast(operation, block.extent(), result); break;
      default: reduce_rows(operation, {block.rows.count, strip.columns.count}, result);
    }
  }
  return {result.data, pitch, operation.by_column ? 1 : 0};
}

simd::Strip StripEpilogue::load(const Operation& operation, const Block& block, Target result) const {
  const lower::Access& access = step_.loads[operation.instruction->slot];
  const std::byte* const base = call_.address(access);
  const Mover& read = operation.read;
  simd::Strip loaded = {result.data, result.pitch, operation.by_column ? 1 : 0};
  if (access.lookup && access.lookup->kind == lower::Lookup::Kind::list) {
    add_members(operation, block, result);
    return loaded;
  }
  for_each_patch(call_, access, block, [&](const Patch& patch) {
    const Source source = {base + patch.offset * read.from_bytes(), patch.pitch, patch.stride};
    const bool is_whole =
        patch.extent.rows == block.rows.count && patch.extent.columns == block.columns.count;
    if (operation.may_borrow && is_whole && patch.stride == 1 && block.columns.count % simd::kChunk == 0) {
      loaded = {source.data, source.pitch, 1};
    } else {
      read.move(source, result.from(patch.row, patch.column, read.to_bytes()), patch.extent);
    }
  });
  return loaded;
}

void StripEpilogue::add_members(const Operation& operation, const Block& block, Target result) const {
  const lower::Access& access = step_.loads[operation.instruction->slot];
  const lower::Lookup& lookup = access.lookup.value();
  const Mover& read = operation.read;
  for_each_entry(access, block, [&](const Patch& patch, std::int64_t entry) {
    const auto bound = [&](std::int64_t at) { return call_.index_at(lookup.index.buffer, DType::i32, at); };
    const Target totals = result.from(patch.row, patch.column, read.to_bytes());
    const Target terms = {scratch_ + program_.rounded_at, patch.extent.columns};
    combine(operation.type, totals, {terms.data, terms.pitch}, patch.extent,
            [](auto total, auto) { return static_cast<decltype(total)>(-0.0); });
    for (std::int64_t at = bound(entry), end = bound(entry + 1); at < end; ++at) {
      const std::int64_t offset =
          patch.offset + offset_at(lookup.digits, call_.index_at(lookup.members, DType::i32, at));
      read.move({call_.address(access) + offset * read.from_bytes(), patch.pitch, patch.stride}, terms,
                patch.extent);
      combine(operation.type, totals, {terms.data, terms.pitch}, patch.extent, std::plus());
    }
  });
}

void StripEpilogue::write_indices(const Operation& operation, const Block& block, Target result) const {
  for_each_patch(step_.indices[operation.instruction->slot], block, [&](const Patch& patch) {
    for (std::int64_t row = 0; row < patch.extent.rows; ++row) {
      auto* const numbers =
          reinterpret_cast<std::int64_t*>(result.data) + (patch.row + row) * result.pitch + patch.column;
      const std::int64_t first = patch.offset + row * patch.pitch;
      const std::int64_t stride = patch.stride;
      const std::int64_t count = patch.extent.columns;
      for (std::int64_t column = 0; column < count; ++column) numbers[column] = first + column * stride;
    }
  });
}

void StripEpilogue::cast(const Operation& operation, Extent extent, Target result) const {
  const simd::Strip& operand = strips_[operation.instruction->operands[0]];
  Source source = {static_cast<const std::byte*>(operand.data), operand.pitch};
  if (operation.round) {
    const Target rounded = {scratch_ + program_.rounded_at, result.pitch};
    operation.round->move(source, rounded, extent);
    source = {rounded.data, rounded.pitch};
  }
  operation.read.move(source, result, extent);
}

void StripEpilogue::reduce_rows(const Operation& operation, Extent extent, Target result) const {
  const Summariser& summariser = *operation.summariser;
  summariser.folders().along(strips_[operation.instruction->operands[0]], {}, extent,
                             summariser.summaries(scratch_));
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    fill_chunk(result, row, operation.type,
               summariser.reducer().finish(summariser.state(scratch_, row, extent.columns)));
  }
}

}  // namespace fusemm::cpu
