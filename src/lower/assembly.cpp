#include "lower/assembly.hpp"

#include <algorithm>
#include <stdexcept>

#include "core/dtype.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "lower/passes.hpp"

namespace fusemm::lower {

Window Assembly::result(int index) const {
  const ir::Node& node = problem_.graph.nodes[problem_.graph.results[index]];
  return {{Buffer::Kind::result, index}, node.dtype, node.shape, problem_.results[index].strides};
}

Window Assembly::add_temporary(DType dtype, const Dims& shape, bool is_padded) {
  constexpr std::int64_t kCacheLineBytes = 128;
  Dims padded = shape;
  if (is_padded)
    padded[shape.size() - 1] = round_up(shape[shape.size() - 1], kCacheLineBytes / bytes_of(dtype));
  return {add_temporary_to(whole_.temporary_bytes, padded, dtype),
          dtype,
          shape,
          contiguous_strides(padded),
          0,
          is_padded};
}

int Assembly::position_of(const Window& window) {
  const auto place = std::ranges::find(read_, window) - read_.begin();
  if (place == std::ssize(read_)) read_.push_back(window);
  return static_cast<int>(std::ssize(problem_.arguments) + place);
}

Value Assembly::read(const Window& window) {
  return ir::make({.op = ir::Op::input,
                   .dtype = window.dtype,
                   .shape = window.shape,
                   .attributes = {position_of(window)}});
}

Layout Assembly::layout_of(const Window& window) const {
  const auto [kind, index] = window.buffer;
  if (kind == Buffer::Kind::temporary) return {window.strides};
  return {window.strides,
          (kind == Buffer::Kind::argument ? problem_.arguments : problem_.results)[index].alignment};
}

Phase Assembly::draft(const std::vector<PhaseOutput>& outputs, const Drafter& drafter) {
  Phase phase;
  if (outputs.empty()) return phase;
  Problem part{.arguments = problem_.arguments, .has_new_results = problem_.has_new_results};
  std::vector<Value> values;
  for (const auto& [window, value, is_update] : outputs) {
    values.push_back(ir::promote(value, window.dtype));
    phase.results.push_back(window);
    Layout& layout = part.results.emplace_back(layout_of(window));
    // A result of the whole may itself be an update.
    if (window.buffer.kind == Buffer::Kind::result)
      layout.updates = problem_.results[window.buffer.index].updates;
    if (!is_update) continue;
    layout.updates = position_of(window);
    phase.updated.push_back(window.buffer);
  }
  for (const Window& window : read_) part.arguments.push_back(layout_of(window));
  part.graph = ir::flattened(values);
  part.graph.argument_names = problem_.graph.argument_names;
  part.graph.argument_names.resize(part.arguments.size());
  phase.draft = drafter(part);
  for (Step& step : phase.draft.steps) {
    for (Store& store : step.stores) {
      const Buffer& buffer = store.target.buffer;
      if (buffer.kind != Buffer::Kind::result || !phase.results[buffer.index].is_padded) continue;
      const Dims& shape = phase.results[buffer.index].shape;
      store.ends_in_padding = store.target.map.column == Digits{{shape[shape.size() - 1], 1}};
    }
  }
  return phase;
}

void Assembly::append(Phase& phase, std::int64_t first_row, std::optional<Buffer> condition) {
  const auto first_temporary = static_cast<int>(whole_.temporary_bytes.size());
  const auto move = [&](Buffer& buffer, std::int64_t& offset) {
    const auto own = buffer.index - std::ssize(problem_.arguments);
    if (buffer.kind == Buffer::Kind::temporary) {
      buffer.index += first_temporary;
    } else if (buffer.kind == Buffer::Kind::result || own >= 0) {
      const Window& window = buffer.kind == Buffer::Kind::result ? phase.results[buffer.index] : read_[own];
      if (buffer.kind == Buffer::Kind::argument && window.buffer.kind != Buffer::Kind::argument &&
          std::ranges::count(written_, window.buffer) == 0)
        throw std::logic_error("a phase reads what none before it wrote");
      buffer = window.buffer;
      offset += first_row * window.row_stride;
    }
  };
  const std::size_t first_step = whole_.steps.size();
  for (Step step : phase.draft.steps) {
    for_each_buffer(step, move);
    for (const Access& write : writes_of(step))
      step.overwrites |= std::ranges::count(phase.updated, write.buffer) > 0;
    if (step.original) {
      *step.original += phase.first_run.value_or(first_step);
    } else if (phase.first_run) {
      step.original = *phase.first_run + whole_.steps.size() - first_step;
    }
    if (condition) std::tie(step.condition, step.joint) = std::pair(condition, Joint::none);
    whole_.steps.push_back(std::move(step));
  }
  if (!phase.first_run) {
    phase.first_run = first_step;
    for (const Window& window : phase.results) written_.push_back(window.buffer);
  }
  std::ranges::copy(phase.draft.temporary_bytes, std::back_inserter(whole_.temporary_bytes));
  whole_.used |= phase.draft.used;
}

void Assembly::run(const std::vector<PhaseOutput>& outputs, const Drafter& drafter,
                   std::optional<Buffer> condition) {
  Phase phase = draft(outputs, drafter);
  append(phase, 0, condition);
}

std::int64_t peak_bytes(const Draft& draft) {
  Pipeline pipeline{draft.steps};
  place_temporaries({}, draft.temporary_bytes, pipeline);
  return pipeline.workspace_bytes;
}

}  // namespace fusemm::lower
