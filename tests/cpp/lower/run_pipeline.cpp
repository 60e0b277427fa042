#include <algorithm>
#include <map>
#include <vector>

#include "core/dtype.hpp"
#include "lower/digits.hpp"
#include "lower/interpret.hpp"
#include "lower/pipeline.hpp"
#include "target/indices.hpp"

namespace fusemm::test {
namespace {

using ir::Op;
using lower::Access;
using lower::Buffer;
using lower::Reducer;

/// The values of a program's instructions, for each column of a row.
using Row = std::vector<std::vector<Element>>;

std::int64_t offset_at(const lower::IndexMap& map, std::int64_t batch, std::int64_t row,
                       std::int64_t column) {
  return map.offset + offset_of(map.batch, batch) + offset_of(map.row, row) + offset_of(map.column, column);
}

/// All buffers, and who last wrote each byte of the workspace and each element of a result.
class Memory {
 public:
  Memory(const lower::Pipeline& pipeline, Call& call)
      : pipeline_(pipeline),
        call_(call),
        workspace_(pipeline.workspace_bytes),
        writers_(workspace_.size()),
        written_(call.results.size()) {}

  void next_step() { ++step_; }

  Element load(const Access& access, std::int64_t offset) {
    if (access.buffer.kind == Buffer::Kind::result)
      require(last_written_.at(access.buffer.index) < step_, "a result is read only once it is whole");
    if (access.buffer.kind == Buffer::Kind::temporary) {
      const Writer& writer = writers_.at(workspace_byte(access, offset));
      require(writer.temporary == access.buffer.index && writer.step < step_,
              "an earlier step wrote what is read");
      last_read_[access.buffer.index] = step_;
    }
    return load_element(address(access, offset), access.dtype);
  }

  void store(const Access& access, std::int64_t offset, Element value, DType type) {
    require(access.buffer.kind != Buffer::Kind::argument, "arguments are never written");
    if (access.buffer.kind == Buffer::Kind::result) {
      if (!access.lookup) written_[access.buffer.index].push_back(offset);
      last_written_[access.buffer.index] = step_;
    } else {
      for (std::int64_t byte = 0; byte < bytes_of(access.dtype); ++byte) {
        Writer& writer = writers_.at(workspace_byte(access, offset) + byte);
        require((writer.temporary == access.buffer.index) == access.lookup.has_value(),
                "only a scatter writes an element again");
        require(writer.step < step_ && last_read_[writer.temporary] < step_,
                "a step's temporaries lie apart");
        writer = {access.buffer.index, step_};
      }
    }
    store_element(address(access, offset), value, type, access.dtype);
  }

  std::int64_t integer(const lower::IndexTensor& index, std::int64_t offset) {
    return load({index.buffer, index.dtype}, offset).integer;
  }

  void invert(const lower::Step& step) {
    const auto& [lookup, table, members] = step.inversion.value();
    const lower::IndexTensor& index = lookup.index;
    const DType dtype = members ? DType::i32 : DType::i64;
    std::vector<std::byte> entries(target::table_bytes(step));
    std::vector<std::byte> listed(4 * step.batches * step.columns);
    target::invert(
        step, [&](std::int64_t offset) { return integer(index, offset); }, entries.data(),
        members ? listed.data() : nullptr);
    const auto store_all = [&](Buffer buffer, const std::vector<std::byte>& bytes) {
      for (std::int64_t at = 0; at < std::ssize(bytes) / bytes_of(dtype); ++at)
        store({buffer, dtype}, at, {.integer = target::read_index(bytes.data(), dtype, at)}, dtype);
    };
    store_all(table, entries);
    if (members) store_all(*members, listed);
  }

  void check_results_were_written_once() {
    for (std::size_t i = 0; i < written_.size(); ++i) {
      std::vector<std::int64_t> offsets(call_.results[i].size());
      for (std::int64_t at = 0; at < std::ssize(offsets); ++at) offsets[at] = call_.results[i].offset_of(at);
      std::sort(offsets.begin(), offsets.end());
      std::sort(written_[i].begin(), written_[i].end());
      require(offsets == written_[i], "each element of a result is written once");
    }
  }

 private:
  struct Writer {
    int temporary = -1;
    int step = 0;
  };

  [[nodiscard]] std::int64_t workspace_byte(const Access& access, std::int64_t offset) const {
    return pipeline_.temporary_offsets[access.buffer.index] + offset * bytes_of(access.dtype);
  }

  void* address(const Access& access, std::int64_t offset) {
    if (access.buffer.kind == Buffer::Kind::temporary) return &workspace_[workspace_byte(access, offset)];
    HostTensor& tensor =
        (access.buffer.kind == Buffer::Kind::result ? call_.results : call_.arguments)[access.buffer.index];
    require(tensor.dtype() == access.dtype, "an access has its tensor's type");
    return static_cast<char*>(tensor.data()) + offset * bytes_of(access.dtype);
  }

  const lower::Pipeline& pipeline_;
  Call& call_;
  int step_ = 0;
  std::vector<char> workspace_;
  std::vector<Writer> writers_;
  std::map<int, int> last_read_;     ///< The step, by temporary.
  std::map<int, int> last_written_;  ///< The step, by result.
  std::vector<std::vector<std::int64_t>> written_;
};

class StepRunner {
 public:
  StepRunner(const lower::Step& step, Memory& memory, const Call& call)
      : step_(step),
        memory_(memory),
        call_(call),
        folds_(step.reductions.size()),
        row_(step.columns, std::vector<Element>(step.program.size())) {}

  void run() {
    if (const lower::Groups* groups = groups_of(step_)) {
      for (std::int64_t group = 0; group < groups->count; ++group)
        ends_.push_back(memory_.integer(groups->ends, offset_at(groups->ends.map, group, 0, 0)));
    }
    if (step_.product) {
      for (const lower::Segment& segment : step_.product->segments) {
        segments_.push_back({segment, gather(segment.left, step_.rows, segment.k),
                             gather(segment.right, step_.columns, segment.k)});
      }
    }
    for (batch_ = 0; batch_ < step_.batches; ++batch_) {
      for (row_index_ = 0; row_index_ < step_.rows; ++row_index_) {
        for (std::size_t i = 0; i < step_.program.size(); ++i) compute_row(i);
        for (std::int64_t column = 0; column < step_.columns; ++column) write(column);
      }
    }
    for (std::size_t i = 0; i < folds_.size(); ++i) {
      const Reducer reducer = reducer_of(step_.reductions[i].op, step_.reductions[i].value);
      for (const auto& [offset, state] : folds_[i]) {
        memory_.store(step_.reductions[i].target, offset, reducer.finish(state), reducer.result_type());
      }
    }
  }

 private:
  using Panels = std::vector<std::vector<double>>;

  struct GatheredSegment {
    const lower::Segment& segment;
    Panels left;
    Panels right;
  };

  /// Nothing for an element that a scatter leaves out.
  std::optional<std::int64_t> locate(const Access& access, std::int64_t batch, std::int64_t row,
                                     std::int64_t column) {
    const std::int64_t offset = offset_at(access.map, batch, row, column);
    if (!access.lookup) return offset;
    const lower::IndexTensor& index = access.lookup->index;
    const std::int64_t place =
        target::place_of(*access.lookup, memory_.integer(index, offset_at(index.map, batch, row, column)));
    return place < 0 ? std::nullopt : std::optional(offset + offset_of(access.lookup->digits, place));
  }

  Element load(const Access& access, std::int64_t batch, std::int64_t row, std::int64_t column) {
    if (!access.lookup || access.lookup->kind != lower::Lookup::Kind::list)
      return memory_.load(access, locate(access, batch, row, column).value());
    const lower::Lookup& list = *access.lookup;
    const std::int64_t entry = offset_at(list.index.map, batch, row, column);
    const Reducer sum(Op::sum, register_type(access.dtype));
    Reducer::State total;
    for (std::int64_t at = memory_.integer(list.index, entry); at < memory_.integer(list.index, entry + 1);
         ++at) {
      const std::int64_t member = offset_of(list.digits, memory_.integer({list.members, DType::i32}, at));
      total = sum.combine(
          total, Reducer::single(memory_.load(access, offset_at(access.map, batch, row, column) + member)));
    }
    return total.value;
  }

  Panels gather(const lower::Operand& operand, std::int64_t rows, std::int64_t whole_k) {
    Panels panels;
    for (const Access& panel : operand.panels) {
      std::vector<double>& values = panels.emplace_back();
      for (std::int64_t line = 0; line < extent_of(panel.map.batch) * rows; ++line) {
        for (std::int64_t k = 0; k < whole_k; ++k) {
          const Element element = load(panel, line / rows, line % rows, k);
          values.push_back(element.real + static_cast<double>(element.integer));
        }
      }
    }
    return panels;
  }

  [[nodiscard]] Reducer reducer_of(Op op, int value) const {
    return {op, lower::type_of(step_.program[value])};
  }

  [[nodiscard]] std::int64_t at(const lower::IndexMap& map, std::int64_t column) const {
    return offset_at(map, batch_, row_index_, column);
  }

  void compute_row(std::size_t position) {
    const lower::Instruction& instruction = step_.program[position];
    if (ir::info(instruction.op).kind != ir::OpKind::reduction) {
      for (std::int64_t column = 0; column < step_.columns; ++column)
        row_[column][position] = compute(instruction, column);
      return;
    }
    const Reducer reducer = reducer_of(instruction.op, instruction.operands[0]);
    Reducer::State state;
    for (const auto& values : row_)
      state = reducer.combine(state, Reducer::single(values[instruction.operands[0]]));
    for (auto& values : row_) values[position] = reducer.finish(state);
  }

  Element compute(const lower::Instruction& instruction, std::int64_t column) {
    const int slot = instruction.slot;
    switch (instruction.op) {
      case Op::matmul: return convert({.real = dot(slot, column)}, DType::f64, instruction.dtype);
      case Op::input: return load(step_.loads[slot], batch_, row_index_, column);
      case Op::arange: return {.integer = at(step_.indices.at(slot), column)};
      case Op::scalar: return convert({.real = call_.scalars.at(slot)}, DType::f64, instruction.dtype);
      default: return lower::evaluate(instruction, step_.program, row_[column]);
    }
  }

  [[nodiscard]] double dot(int panel, std::int64_t column) const {
    using Axis = lower::Groups::Axis;
    const lower::Groups* const groups = groups_of(step_);
    const bool splits_k = groups != nullptr && groups->axis == Axis::k;
    std::int64_t batch = batch_;
    if (groups != nullptr && !splits_k) {
      batch =
          std::ranges::upper_bound(ends_, groups->axis == Axis::rows ? row_index_ : column) - ends_.begin();
      if (batch == groups->count) return 0;
    }
    double sum = 0;
    for (const auto& [segment, left, right] : segments_) {
      // The side that the groups split has one batch.
      const auto line = [&, k = segment.k](const Panels& side, std::int64_t rows, std::int64_t row) {
        const std::vector<double>& values = side[panel % side.size()];
        return &values[(batch * rows + row) * k % std::ssize(values)];
      };
      const double* a = line(left, step_.rows, row_index_);
      const double* b = line(right, step_.columns, column);
      for (std::int64_t k = splits_k && batch > 0 ? ends_[batch - 1] : 0;
           k < (splits_k ? ends_[batch] : segment.k); ++k)
        sum += a[k] * b[k];
      sum *= segment.scale.value(call_.scalars);
    }
    return sum;
  }

  void write(std::int64_t column) {
    const std::vector<Element>& values = row_[column];
    for (const lower::Store& store : step_.stores) {
      if (const auto offset = locate(store.target, batch_, row_index_, column))
        memory_.store(store.target, *offset, values[store.value], lower::type_of(step_.program[store.value]));
    }
    for (std::size_t i = 0; i < folds_.size(); ++i) {
      const lower::Reduction& reduction = step_.reductions[i];
      const bool is_placed = reduction.op == Op::argmax || reduction.op == Op::argmin;
      const auto one =
          Reducer::single(values[reduction.value], is_placed ? values[reduction.position].integer : 0);
      Reducer::State& state = folds_[i][at(reduction.target.map, column)];
      state = reducer_of(reduction.op, reduction.value).combine(state, one);
    }
  }

  const lower::Step& step_;
  Memory& memory_;
  const Call& call_;
  std::vector<std::int64_t> ends_;
  std::vector<GatheredSegment> segments_;
  std::vector<std::map<std::int64_t, Reducer::State>> folds_;  ///< By reduction, then by offset.
  std::int64_t batch_ = 0;
  std::int64_t row_index_ = 0;
  Row row_;
};

}  // namespace

void run_pipeline(const lower::Pipeline& pipeline, Call& call) {
  Memory memory(pipeline, call);
  for (const lower::Step& step : pipeline.steps) {
    memory.next_step();
    step.inversion ? memory.invert(step) : StepRunner(step, memory, call).run();
  }
  memory.check_results_were_written_once();
}

}  // namespace fusemm::test
