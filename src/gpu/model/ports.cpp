#include "gpu/model/ports.hpp"

#include "core/dtype.hpp"
#include "core/integers.hpp"
#include "lower/interpret.hpp"
#include "target/model/fault.hpp"

namespace fusemm::model {
namespace {

using gpu::PortKind;

constexpr int kNanInEveryType = 0xff;

bool is_staged(PortKind kind) { return kind == PortKind::staged_load || kind == PortKind::staged_store; }

/// The subtile buffers that each warp has for the port.
int ring_stages(PortKind kind, const tile::Shape& shape) {
  if (kind == PortKind::coalesced_store) return 2 * shape.map.rows.blocks;
  return kind == PortKind::staged_load    ? shape.load_stages
         : kind == PortKind::staged_store ? shape.store_stages
                                          : 0;
}

tile::SubtileBuffer buffer_of(const gpu::Port& port, DType dtype, const tile::Shape& shape) {
  return {shape.map.rows.span(), shape.map.columns.span(), static_cast<int>(bytes_of(dtype)),
          port.ref.transposed()};
}

}  // namespace

std::optional<Area> area_of(const gpu::Port& port, DType dtype, const tile::Shape& shape) {
  if (port.kind == PortKind::column_load) {
    const std::int64_t line =
        round_up(shape.map.columns.extent(), tile::kWarpSize) * bytes_of(register_type(dtype));
    return Area{"", port.shared_offset, line * shape.warps(), kChunkBytes};
  }
  if (!is_staged(port.kind) && port.kind != PortKind::coalesced_store) return std::nullopt;
  // Threads swizzle from the start of a buffer, and TMA from the start of shared memory.
  const tile::SubtileBuffer buffer = buffer_of(port, dtype, shape);
  return Area{"", port.shared_offset,
              std::int64_t{buffer.bytes()} * ring_stages(port.kind, shape) * shape.warps(),
              is_staged(port.kind) ? 8 * buffer.line_bytes() : kChunkBytes};
}

TensorPort::TensorPort(const Parameters& parameters, const gpu::Port& port, DType dtype)
    : shape_(parameters.launch.shape),
      port_(port),
      dtype_(dtype),
      element_bytes_(static_cast<int>(bytes_of(dtype))),
      vector_(port.kind == PortKind::direct_load || port.kind == PortKind::decoded_load ||
                      port.kind == PortKind::direct_store || port.lookup.exists()
                  ? port.ref.vector
                  : 1),
      may_store_padding_(parameters.launch.work->is_pack),
      buffer_(buffer_of(port, dtype, shape_)),
      lookup_(parameters.lookup(port.lookup)),
      digits_(parameters.launch.tables.digits.data()) {
  if (is_staged(port.kind)) {
    boxes_.emplace(parameters, port.ref, dtype, BoxSize{buffer_.rows, buffer_.columns});
  } else {
    tensor_.emplace(parameters.tensor(port.ref, element_bytes_));
  }
  if (port.kind == PortKind::folded_load) {
    slots_ = parameters.word(port.ref.slot + 1, gpu::Word::Kind::number).value;
    factor_ = parameters.scalar(port.ref.slot + 2).real;
  }
  if (port.kind == PortKind::decoded_load) {
    for (const int part : {1, 2, 3}) tables_.push_back(parameters.tensor(port.ref, sizeof(float), part));
    first_code_ = parameters.word(port.ref.slot + 4, gpu::Word::Kind::number).value;
  }
  check_kind(parameters);
}

void TensorPort::check_kind(const Parameters& parameters) const {
  constexpr int kMatrixColumns = 16;
  const gpu::Launch& launch = parameters.launch;
  const tile::TensorRef& ref = port_.ref;
  parameters.check_vector(ref.columns, vector_, port_.kind == PortKind::decoded_load ? 1 : element_bytes_);
  const bool trades =
      port_.kind >= PortKind::direct_store && shape_.map.columns.can_trade(vector_, element_bytes_);
  require(shape_.map.columns.vector % vector_ == 0 || trades,
          "a vector of {} elements is not all one thread's", vector_);
  parameters.check_one_entry(port_.lookup.index.columns, vector_);
  const bool follows_index = port_.kind == PortKind::gathered_load || port_.kind == PortKind::summed_load ||
                             port_.kind == PortKind::scattered_store;
  require(follows_index == port_.lookup.exists(), "a port and its lookup do not belong together");
  if (port_.kind == PortKind::row_load) {
    require(ref.columns.count == 0 || launch.grid.columns == 1, "a row load's tensor varies along its rows");
  }
  if (port_.kind == PortKind::row_store) {
    require(ref.columns.count == 0 && shape_.map.columns.extent() >= launch.grid.columns,
            "a row store needs a tile that spans its rows");
  }
  if (port_.kind == PortKind::transposed_store) {
    parameters.check_vector(ref.rows, ref.vector, element_bytes_);
    require(shape_.map.rows.vector % ref.vector == 0 &&
                (shape_.ragged_rows || launch.grid.rows % ref.vector == 0),
            "a run of {} rows is not all one thread's, or not all there", ref.vector);
  }
  if (port_.kind == PortKind::folded_load) {
    require(dtype_ == DType::f32 && (ref.rows.count == 0 || ref.columns.count == 0),
            "a folded load is of f32 along one axis");
  }
  if (port_.kind == PortKind::realigned_load) {
    require(ref.columns.count == 1 && ref.columns.contiguous, "a realigned load needs contiguous rows");
    require(shape_.map.columns.vector * element_bytes_ == kChunkBytes && element_bytes_ <= 2 &&
                shape_.map.rows.per_block() == 1,
            "a realigned load fills whole chunks of one row with elements of 1 or 2 bytes");
  }
  if (!area_of(port_, dtype_, shape_)) return;
  require(launch.loop->uses_tma, "only a kernel with TMA has ports that use shared memory");
  if (port_.kind == PortKind::column_load) {
    require(ref.rows.count == 0 || launch.grid.rows == 1, "a column load's tensor varies down its columns");
    return;
  }
  const int stages = ring_stages(port_.kind, shape_);
  require(stages >= 1 && (port_.kind != PortKind::staged_load || stages <= shape_.map.subtiles()),
          "a ring of {} buffers cannot serve {} subtiles", stages, shape_.map.subtiles());
  require(element_bytes_ != 2 || buffer_.columns % kMatrixColumns == 0,
          "subtiles of 16-bit elements move {} columns at a time", kMatrixColumns);
  require(port_.kind != PortKind::staged_load || element_bytes_ == 2 || !buffer_.transposed,
          "a staged load transposes only 16-bit elements");
  if (port_.kind == PortKind::coalesced_store) {
    require(tile::kWarpSize % buffer_.columns == 0 && buffer_.line_bytes() >= kChunkBytes,
            "a coalesced store cannot turn subtiles of {} columns", buffer_.columns);
    require(ref.columns.count == 1 && ref.columns.contiguous, "a coalesced store needs contiguous rows");
  }
}

void TensorPort::load(const Warp& warp, Plane& values) const {
  if (boxes_) return load_staged(warp, values);
  if (port_.kind == PortKind::summed_load) return load_sums(warp, values);
  if (port_.kind == PortKind::folded_load) return load_folded(warp, values);
  const std::int64_t width = warp.columns.size();
  for (std::int64_t i = 0; i < warp.rows.size(); ++i) {
    if (i > 0 && port_.ref.rows.count == 0 && !lookup_) {
      std::copy_n(values.begin(), width, values.begin() + i * width);
      continue;
    }
    for (std::int64_t j = 0; j < width; j += vector_) {
      if (port_.kind == PortKind::decoded_load) {
        const std::int64_t first = first_code_ + offset_of(warp, i, j).value();
        require(first % vector_ == 0, "a vector of codes is misaligned");
        for (int v = 0; v < count_inside(j, vector_, width); ++v)
          values[i * width + j + v] = {.real = decoded(first, v)};
        continue;
      }
      const std::byte* const from = tensor_->read(offset_of(warp, i, j).value(), vector_, vector_);
      for (std::int64_t v = 0; v < count_inside(j, vector_, width); ++v) {
        values[i * width + j + v] = load_element(from + v * element_bytes_, dtype_);
      }
    }
  }
}

/// All codes of a vector take the scale of the first.
float TensorPort::decoded(std::int64_t first, int place) const {
  const tile::CodedRef& coded = port_.coded;
  const tile::Field field = tile::field_of(coded.code, first + place);
  const auto byte = static_cast<std::uint8_t>(static_cast<int>(tensor_->read(field.word)[field.shift / 8]) >>
                                              field.shift % 8);
  const float code = code_at(&byte, static_cast<CodeType>(static_cast<int>(coded.code) - 1), 0);
  const tile::Field entry = coded.entry_of(digits_, first);
  const auto of = [&](const CheckedTensor& table) {
    return table_value(table.read(entry.word) + entry.shift / 8,
                       dtype_of_scales(static_cast<ScaleType>(coded.table)));
  };
  const float tensor_scale =
      coded.table == tile::TableType::ue4m3 ? table_value(tables_[2].read(0), DType::f32) : 1;
  return (code - (coded.has_zero_points ? of(tables_[1]) : 0)) * (of(tables_[0]) * tensor_scale);
}

std::optional<std::int64_t> TensorPort::offset_of(const Warp& warp, std::int64_t i, std::int64_t j) const {
  const auto moved = lookup_ ? lookup_->offset(lookup_->entry(warp.batch, warp.rows[i], warp.columns[j])) : 0;
  if (!moved) return std::nullopt;
  return *moved + tensor_->offset(warp.batch, warp.rows[i], warp.columns[j]);
}

void TensorPort::load_sums(const Warp& warp, Plane& values) const {
  using lower::Reducer;
  const Reducer sum(ir::Op::sum, register_type(dtype_));
  const std::int64_t width = warp.columns.size();
  for (std::int64_t i = 0; i < warp.rows.size(); ++i) {
    for (std::int64_t j = 0; j < width; j += vector_) {
      Element* const totals = &values[i * width + j];
      std::fill_n(totals, vector_, Element{.real = -0.0});
      const std::int64_t start = tensor_->offset(warp.batch, warp.rows[i], warp.columns[j]);
      for (const std::int64_t moved :
           lookup_->member_offsets(lookup_->entry(warp.batch, warp.rows[i], warp.columns[j]))) {
        const std::byte* const from = tensor_->read(start + moved, vector_, vector_);
        for (std::int64_t v = 0; v < vector_; ++v)
          totals[v] = sum.combine(Reducer::single(totals[v]),
                                  Reducer::single(load_element(from + v * element_bytes_, dtype_)))
                          .value;
      }
    }
  }
}

void TensorPort::load_folded(const Warp& warp, Plane& values) const {
  const std::int64_t width = warp.columns.size();
  for (std::int64_t at = 0; at < warp.rows.size() * width; ++at) {
    const bool repeats = port_.ref.columns.count == 0 ? at % width > 0 : at >= width;
    if (repeats) {
      values[at] = values[at - (port_.ref.columns.count == 0 ? 1 : width)];
      continue;
    }
    const std::byte* const slots =
        tensor_->read(offset_of(warp, at / width, at % width).value(), slots_, tile::kPartialSumVector);
    double total = 0;
    for (std::int64_t slot = 0; slot < slots_; ++slot)
      total += load_element(slots + slot * element_bytes_, dtype_).real;
    values[at] = {.real = rounded_to(dtype_, total * factor_)};
  }
}

void TensorPort::store(const Warp& warp, const Plane& values, DType type) const {
  if (boxes_) return store_staged(warp, values, type);
  if (port_.kind == PortKind::row_store) return store_down_columns(warp, values, type, 1);
  if (port_.kind == PortKind::transposed_store)
    return store_down_columns(warp, values, type, warp.columns.size());
  const std::int64_t width = warp.columns.size();
  for (std::int64_t i = 0; i < warp.rows.size(); ++i) {
    for (std::int64_t j = 0; j < width; j += vector_) {
      const std::optional<std::int64_t> offset = offset_of(warp, i, j);
      if (!offset) continue;
      std::byte* const to = tensor_->write(*offset, vector_);
      require(j + vector_ <= width || may_store_padding_, "a vector stores padding past the last column");
      std::memset(to, kNanInEveryType, std::int64_t{vector_} * element_bytes_);
      for (std::int64_t v = 0; v < count_inside(j, vector_, width); ++v)
        store_element(to + v * element_bytes_, values[i * width + j + v], type, dtype_);
    }
  }
}

void TensorPort::store_down_columns(const Warp& warp, const Plane& values, DType type,
                                    std::int64_t columns) const {
  const std::int64_t height = warp.rows.size();
  for (std::int64_t j = 0; j < columns; ++j) {
    for (std::int64_t i = 0, run = 1; i < height; i += run) {
      run = i + port_.ref.vector <= height ? port_.ref.vector : 1;
      std::byte* const to = tensor_->write(offset_of(warp, i, j).value(), static_cast<int>(run));
      for (std::int64_t v = 0; v < run; ++v)
        store_element(to + v * element_bytes_, values[(i + v) * warp.columns.size() + j], type, dtype_);
    }
  }
}

TensorPort::BufferedSubtile TensorPort::subtile_at(const Warp& warp, int position) const {
  const int row_block = position % shape_.map.rows.blocks;
  const int column_block = position / shape_.map.rows.blocks;
  const std::int64_t row = std::int64_t{row_block} * buffer_.rows;
  const std::int64_t column = std::int64_t{column_block} * buffer_.columns;
  const int stages = ring_stages(port_.kind, shape_);
  return {boxes_->corner(warp.batch, warp.rows.block_start(row_block), warp.columns.block_start(column_block),
                         (buffer_.transposed ? warp.block->item.columns : warp.block->item.rows).end),
          port_.shared_offset + std::int64_t{warp.index * stages + position % stages} * buffer_.bytes(),
          row * warp.columns.size() + column,
          {count_inside(row, buffer_.rows, warp.rows.size()),
           count_inside(column, buffer_.columns, warp.columns.size())}};
}

void TensorPort::load_staged(const Warp& warp, Plane& values) const {
  Region& shared = warp.block->shared;
  for (int position = 0; position < shape_.map.subtiles(); ++position) {
    const BufferedSubtile subtile = subtile_at(warp, position);
    if (subtile.inside.rows * subtile.inside.columns == 0) continue;
    shared.vacate({subtile.offset, subtile.offset + buffer_.bytes()});
    boxes_->load(subtile.corner, subtile.inside, shared, subtile.offset);
    const std::byte* const bytes = shared.read(subtile.offset, buffer_.bytes(), kChunkBytes);
    for (int i = 0; i < subtile.inside.rows; ++i) {
      for (int j = 0; j < subtile.inside.columns; ++j) {
        values[subtile.first + i * warp.columns.size() + j] =
            load_element(bytes + buffer_.offset(i, j), dtype_);
      }
    }
  }
}

void TensorPort::store_staged(const Warp& warp, const Plane& values, DType type) const {
  Region& shared = warp.block->shared;
  for (int position = 0; position < shape_.map.subtiles(); ++position) {
    const BufferedSubtile subtile = subtile_at(warp, position);
    if (subtile.inside.rows * subtile.inside.columns == 0) continue;
    shared.vacate({subtile.offset, subtile.offset + buffer_.bytes()});
    std::byte* const bytes = shared.write(subtile.offset, buffer_.bytes(), kChunkBytes);
    std::memset(bytes, kNanInEveryType, buffer_.bytes());
    for (int i = 0; i < subtile.inside.rows; ++i) {
      for (int j = 0; j < subtile.inside.columns; ++j) {
        store_element(bytes + buffer_.offset(i, j), values[subtile.first + i * warp.columns.size() + j], type,
                      dtype_);
      }
    }
    boxes_->store(subtile.corner, shared, subtile.offset);
  }
}

}  // namespace fusemm::model
