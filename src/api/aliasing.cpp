#include "api/aliasing.hpp"

#include <string_view>

#include "api/region.hpp"
#include "fusemm/error.hpp"

namespace fusemm::api {
namespace {

using lower::Access;
using lower::Buffer;

std::string_view shares(Overlap found) { return found == Overlap::yes ? "shares" : "may share"; }

Overlap overlap_of(const Operands& operands, std::size_t one, std::size_t other) {
  return overlap(region_of(*operands.tensor(one)), region_of(*operands.tensor(other)));
}

/// Checks every write of one output against every read of one argument.
class InPlaceCheck {
 public:
  InPlaceCheck(const Operands& operands, std::size_t output, std::size_t argument)
      : operands_(operands), output_(output), argument_(argument) {}

  void run(const lower::Pipeline& pipeline) const {
    const Buffer result{Buffer::Kind::result, static_cast<int>(output_ - operands_.arguments.size())};
    for (const lower::Step& step : pipeline.steps) {
      for (const lower::Store& store : step.stores) {
        if (store.target.buffer == result) check_write(pipeline, {&step, &store.target, true});
      }
      for (const lower::Reduction& reduction : step.reductions) {
        if (reduction.target.buffer == result) check_write(pipeline, {&step, &reduction.target, false});
      }
    }
  }

 private:
  struct Write {
    const lower::Step* step;
    const Access* target;
    bool is_store;
  };

  void check_write(const lower::Pipeline& pipeline, const Write& write) const {
    for (const lower::Step& step : pipeline.steps) {
      if (step.product) {
        for_each_access(*step.product, [&](const Access& operand, bool) {
          refuse_shared(operand, write, "is an operand of a product");
        });
      }
      if (&step < write.step) continue;
      for (const Access& read : other_reads_of(step)) refuse_shared(read, write, "is an index");
      for (const Access& load : step.loads) {
        if (&step > write.step) {
          refuse_shared(load, write, "is read again after the output is written");
        } else if (!is_in_place(load, write)) {
          refuse_shared(load, write, "is read at other places than where it is written");
        }
      }
    }
  }

  [[nodiscard]] bool is_read(const Access& access) const {
    return access.buffer == Buffer{Buffer::Kind::argument, static_cast<int>(argument_)};
  }
  [[nodiscard]] StridedRegion read_by(const Access& read) const {
    return region_of(read, operands_.tensor(argument_)->data);
  }
  [[nodiscard]] StridedRegion written_by(const Write& write) const {
    return region_of(*write.target, operands_.tensor(output_)->data);
  }

  [[nodiscard]] bool is_in_place(const Access& load, const Write& write) const {
    if (!write.is_store || !is_read(load) || load.lookup || write.target->lookup) return false;
    const StridedRegion from = read_by(load);
    const StridedRegion to = written_by(write);
    const lower::IndexMap& map = write.target->map;
    return from.address == to.address && from.element_bytes == to.element_bytes &&
           load.map.batch == map.batch && load.map.row == map.row && load.map.column == map.column;
  }

  void refuse_shared(const Access& read, const Write& write, std::string_view reason) const {
    if (!is_read(read)) return;
    const Overlap found = overlap(read_by(read), written_by(write));
    if (found == Overlap::no) return;
    throw InvalidArgument(
        text("{} {} memory with {}, which {}: an output may share memory only with a side input, and only "
             "when each element is read where it is written",
             operands_.name(output_), shares(found), operands_.name(argument_), reason));
  }

  const Operands& operands_;
  std::size_t output_;
  std::size_t argument_;
};

}  // namespace

void check_distinct_elements(const Operands& operands, std::size_t output) {
  const TensorView& view = *operands.tensor(output);
  const Overlap found = self_overlap(region_of(view));
  if (found == Overlap::no) return;
  throw InvalidArgument(
      text("{} with shape {} and strides {} {} memory with itself: each element of an output "
           "needs its own address",
           operands.name(output), to_string(view.shape), to_string(view.strides), shares(found)));
}

void check_sharing(const Operands& operands, std::size_t output, std::size_t other,
                   const lower::Pipeline& pipeline) {
  if (other < operands.arguments.size()) return InPlaceCheck(operands, output, other).run(pipeline);
  const Overlap found = overlap_of(operands, output, other);
  if (found == Overlap::no) return;
  throw InvalidArgument(text("{} {} memory with {}: outputs must be disjoint", operands.name(output),
                             shares(found), operands.name(other)));
}

void check_apart_as_prepared(const Operands& operands, std::size_t output, std::size_t argument) {
  const Overlap found = overlap_of(operands, output, argument);
  if (found == Overlap::no) return;
  throw InvalidArgument(
      text("{} {} memory with {}, but the launch was not prepared in place: prepare another",
           operands.name(output), shares(found), operands.name(argument)));
}

void check_update(const Operands& operands, std::size_t output, std::size_t argument) {
  if (operands.form(argument) != nullptr)
    throw InvalidArgument(text("{} is quantized, and cannot be updated", operands.name(argument)));
  const TensorView& given = *operands.tensor(output);
  const TensorView& wanted = *operands.tensor(argument);
  bool is_same = given.data == wanted.data;
  for (int axis = 0; axis < given.shape.size(); ++axis)
    is_same &= given.shape[axis] == 1 || given.strides[axis] == wanted.strides[axis];
  if (!is_same)
    throw InvalidArgument(text("{} is an update of {}, and must be that very tensor", operands.name(output),
                               operands.name(argument)));
}

void check_apart_from_update(const Operands& operands, std::size_t updated, std::size_t other) {
  const Overlap found = overlap_of(operands, updated, other);
  if (found == Overlap::no) return;
  throw InvalidArgument(
      text("{} is updated, and {} memory with {}: pass it once, and take views of it in the function",
           operands.name(updated), shares(found), operands.name(other)));
}

void check_apart(const Operands& operands, std::size_t operand, const void* workspace, std::size_t bytes) {
  const StridedRegion scratch{
      reinterpret_cast<std::intptr_t>(workspace), static_cast<std::int64_t>(bytes), {}};
  const Overlap found = overlap(scratch, region_of(*operands.tensor(operand)));
  if (found == Overlap::no) return;
  throw InvalidArgument(
      text("the workspace {} memory with {}: they must be disjoint", shares(found), operands.name(operand)));
}

}  // namespace fusemm::api
