#include "gpu/plan/ports.hpp"

#include <algorithm>
#include <utility>

#include "gpu/plan/main_loop.hpp"
#include "gpu/plan/operands.hpp"
#include "gpu/plan/tensors.hpp"
#include "lower/digits.hpp"
#include "lower/interpret.hpp"

namespace fusemm::gpu {
namespace {

tile::TensorRef add_side_tensor(Launch& launch, const lower::Access& access, int vector) {
  if (launch.work->ragged() == RaggedAxis::columns) vector = 1;
  return add_tensor(launch.tables, only(access), std::min(vector, launch.shape.map.columns.vector));
}

Port decoded_load(Launch& launch, const lower::Access& load, const Memory& memory) {
  const QuantizedForm& form = memory.form_of(load.buffer);
  require(std::in_range<int>(form.padded_k()) && std::in_range<int>(form.rows() * form.padded_k() / kCodeRun),
          "a load decodes rows of under 2^31 codes, and under 2^38 in all");
  Tables& tables = launch.tables;
  Port port{.kind = PortKind::decoded_load, .ref = add_digits(tables, load.map)};
  const int vector = column_vector(load, memory);
  const bool fits_a_thread =
      launch.shape.map.columns.vector % vector == 0 && launch.work->ragged() != RaggedAxis::columns;
  port.ref.vector = fits_a_thread ? vector : 1;
  port.ref.slot = add_address(tables, load.buffer);
  for (const std::int64_t byte : {form.scales_at(), form.zero_points_at(), form.tensor_scale_at()})
    add_address(tables, load.buffer, byte);
  add_word(tables, {Word::Kind::number, load.map.offset});
  port.coded = {code_of(form.type), table_type(form.table_dtype()), form.has_zero_points,
                static_cast<int>(tables.digits.size())};
  tables.digits.push_back({tile::Divisor::of(form.padded_k() / kCodeRun)});
  tables.digits.push_back({tile::Divisor::of(form.group()), form.padded_rows()});
  return port;
}

}  // namespace

int store_vector(const Work& work, const lower::Access& target, const Memory& memory) {
  return column_vector(target, memory, work.is_pack ? Tail::partial : Tail::whole);
}

Port direct_load(Launch& launch, const lower::Access& load, const Memory& memory) {
  if (load.is_decoded) return decoded_load(launch, load, memory);
  if (const PartialSums* sums = memory.partial_sums_of(load.buffer)) {
    const Port port{PortKind::folded_load, add_tensor(launch.tables, only(sums->of(load)), 1)};
    add_word(launch.tables, {Word::Kind::number, sums->slots});
    add_word(launch.tables, {.kind = Word::Kind::scalar, .scale = {sums->factor}});
    return port;
  }
  PortKind kind = lower::is_broadcast(load.map.column) ? PortKind::row_load : PortKind::direct_load;
  if (load.lookup)
    kind = load.lookup->kind == lower::Lookup::Kind::list ? PortKind::summed_load : PortKind::gathered_load;
  return {kind, add_side_tensor(launch, load, column_vector(load, memory)), 0,
          add_lookup(launch.tables, load.lookup)};
}

Port direct_store(Launch& launch, const lower::Access& target, const Memory& memory) {
  if (!target.lookup && lower::is_broadcast(target.map.column))
    return {PortKind::row_store, add_tensor(launch.tables, only(target), 1)};
  const int vector = store_vector(*launch.work, target, memory);
  Port port{target.lookup ? PortKind::scattered_store : PortKind::direct_store,
            add_side_tensor(launch, target, vector), 0, add_lookup(launch.tables, target.lookup)};
  if (port.ref.vector == 2 &&
      launch.shape.map.columns.can_trade(vector, static_cast<int>(bytes_of(target.dtype))))
    port.ref.vector = vector;
  return port;
}

void add_direct_ports(Launch& launch, const Memory& memory) {
  const lower::Step& step = launch.work->step;
  for (const lower::Access& load : step.loads) launch.loads.push_back(direct_load(launch, load, memory));
  for (const lower::Store& store : step.stores) {
    launch.stores.push_back(direct_store(launch, store.target, memory));
  }
}

bool has_direct_loads(const Launch& launch) {
  return std::any_of(launch.loads.begin(), launch.loads.end(), [](const Port& port) {
    return port.kind == PortKind::direct_load || port.kind == PortKind::gathered_load;
  });
}

void add_common_ports(Launch& launch) {
  const lower::Step& step = launch.work->step;
  tile::Shape& shape = launch.shape;
  for (const lower::IndexMap& map : step.indices) {
    Port port{PortKind::indices, add_digits(launch.tables, map)};
    port.ref.slot = add_word(launch.tables, {Word::Kind::number, map.offset});
    launch.indices.push_back(port);
  }
  launch.first_scalar_slot = static_cast<int>(launch.tables.words.size());
  for (const lower::Instruction& instruction : step.program) {
    if (instruction.op != ir::Op::scalar) continue;
    add_word(
        launch.tables,
        {.kind = Word::Kind::scalar, .dtype = lower::type_of(instruction), .scale = {1, instruction.slot}});
  }

  for (const Port& port : launch.loads) {
    constexpr int kMostFoldedColumns = 16;
    const bool fits = port.ref.columns.count == 0 ||
                      (shape.unrolled && shape.map.columns.per_thread() <= kMostFoldedColumns);
    require(port.kind != PortKind::folded_load || fits, "a thread has no room for the sums of its columns");
  }

  bool folds_columns = lower::reduces_in_program(step);
  const bool takes_long_rows = launch.loop == &kPointwiseLoop;
  require(!folds_columns || ((shape.map.columns.warps == 1 || takes_long_rows) &&
                             shape.map.columns.extent() >= step.columns),
          "no warp spans the {} columns that the program reduces", step.columns);
  // The program runs again after each reduction that it uses, so the cost of a chain grows as its square.
  constexpr int kLongestChain = 8;
  require(!folds_columns || std::ranges::max(lower::passes_of(step)) <= kLongestChain,
          "over {} of its reductions follow one another", kLongestChain);
  if (step.condition) launch.condition_slot = add_address(launch.tables, *step.condition);
  for (const lower::Reduction& reduction : step.reductions) {
    folds_columns |= reduction.over_columns;
    shape.ragged_rows |= !reduction.over_columns && step.rows % shape.map.rows.extent() != 0;
  }
  shape.ragged_columns = folds_columns && step.columns % shape.map.columns.extent() != 0;
}

}  // namespace fusemm::gpu
