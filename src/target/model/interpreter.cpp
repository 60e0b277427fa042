#include "target/model/interpreter.hpp"

#include "target/model/fault.hpp"

namespace fusemm::model {

Interpreter::Interpreter(const lower::Step& step, int panels, std::span<const Element> scalars)
    : step_(step), passes_(1), uniform_(step.program.size()) {
  for (int position = 0; position < std::ssize(step.program); ++position) {
    const lower::Instruction& instruction = step.program[position];
    if (instruction.op == ir::Op::constant) {
      uniform_[position] = lower::evaluate(instruction, step.program, uniform_);
    } else if (instruction.op == ir::Op::scalar) {
      uniform_[position] = scalars.front();
      scalars = scalars.subspan(1);
    } else if (ir::info(instruction.op).kind == ir::OpKind::reduction) {
      passes_.back().reduction = position;
      passes_.emplace_back();
    } else {
      require(instruction.op != ir::Op::matmul || instruction.slot < panels,
              "the program reads panel {} of the product, which has {}", instruction.slot, panels);
      passes_.back().instructions.push_back(position);
    }
  }
  planes_.products.resize(panels);
  planes_.loads.resize(step.loads.size());
  planes_.indices.resize(step.indices.size());
  planes_.stores.resize(step.stores.size());
  planes_.reduced.resize(step.reductions.size());
  planes_.positions.resize(step.reductions.size());
}

void Interpreter::resize(std::int64_t rows, std::int64_t columns) {
  rows_ = rows;
  columns_ = columns;
  for (auto* group : {&planes_.products, &planes_.loads, &planes_.indices, &planes_.stores, &planes_.reduced,
                      &planes_.positions}) {
    for (Plane& plane : *group) {
      if (std::ssize(plane) < rows * columns) plane.resize(rows * columns);
    }
  }
  const std::size_t sets = passes_.size() > 1 ? columns : 1;
  while (registers_.size() < sets * uniform_.size())
    registers_.insert(registers_.end(), uniform_.begin(), uniform_.end());
}

lower::Reducer Interpreter::reducer(std::size_t reduction) const {
  return {step_.reductions[reduction].op, type_of(step_.reductions[reduction].value)};
}

void Interpreter::run() {
  for (std::int64_t row = 0; row < rows_; ++row) {
    for (const Pass& pass : passes_) {
      for (std::int64_t column = 0; column < columns_; ++column) {
        compute(pass, registers(column), row * columns_ + column);
        if (pass.reduction < 0) put(registers(column), row * columns_ + column);
      }
      if (pass.reduction >= 0) reduce_row(pass.reduction);
    }
  }
}

std::span<Element> Interpreter::registers(std::int64_t column) {
  return std::span(registers_).subspan(passes_.size() > 1 ? column * uniform_.size() : 0, uniform_.size());
}

void Interpreter::compute(const Pass& pass, std::span<Element> values, std::int64_t at) const {
  for (const int position : pass.instructions) {
    const lower::Instruction& instruction = step_.program[position];
    switch (instruction.op) {
      case ir::Op::matmul: values[position] = planes_.products[instruction.slot][at]; break;
      case ir::Op::input: values[position] = planes_.loads[instruction.slot][at]; break;
      case ir::Op::arange: values[position] = planes_.indices[instruction.slot][at]; break;
      default: values[position] = lower::evaluate(instruction, step_.program, values);
    }
  }
}

void Interpreter::reduce_row(int position) {
  const lower::Instruction& instruction = step_.program[position];
  const int operand = instruction.operands[0];
  const lower::Reducer row_reducer(instruction.op, type_of(operand));
  lower::Reducer::State state;
  for (std::int64_t column = 0; column < columns_; ++column) {
    state = row_reducer.combine(state, lower::Reducer::single(registers(column)[operand]));
  }
  const Element total = row_reducer.finish(state);
  for (std::int64_t column = 0; column < columns_; ++column) registers(column)[position] = total;
}

void Interpreter::put(std::span<const Element> values, std::int64_t at) {
  for (std::size_t i = 0; i < step_.stores.size(); ++i) planes_.stores[i][at] = values[step_.stores[i].value];
  for (std::size_t i = 0; i < step_.reductions.size(); ++i) {
    const lower::Reduction& reduction = step_.reductions[i];
    planes_.reduced[i][at] = values[reduction.value];
    planes_.positions[i][at] = is_arg_reduction(reduction.op) ? values[reduction.position] : Element{};
  }
}

}  // namespace fusemm::model
