#include "gpu/model/operand_feed.hpp"

#include <bit>
#include <cmath>
#include <utility>

#include "core/integers.hpp"
#include "gpu/plan/operands.hpp"
#include "target/model/fault.hpp"

namespace fusemm::model {
namespace {

template <class Index>
tile::Span<Index> narrowed(tile::Span<tile::i64> span) {
  return {span.tile, static_cast<Index>(span.first), static_cast<Index>(span.end)};
}

}  // namespace

OperandFeed::OperandFeed(const Parameters& parameters, const lower::Operand& operand,
                         const gpu::OperandLoaders& loaders, bool is_left)
    : parameters_(parameters),
      operand_(operand),
      loaders_(loaders),
      loader_(loaders.loader()),
      vectors_(std::get_if<tile::VectorLoader>(&loaders.values)),
      boxes_(std::get_if<tile::BoxLoader>(&loaders.values)),
      gathered_(std::get_if<tile::GatherLoader>(&loaders.values)),
      is_left_(is_left) {
  const tile::Shape& shape = parameters.launch.shape;
  std::array extents{(is_left ? shape.map.rows : shape.map.columns).extent(), shape.tile_k};
  if (loader_.has_transposed_codes) std::swap(extents[0], extents[1]);
  require(loader_.rows == extents[0] &&
              loader_.k == (loader_.code_bits > 0 ? extents[1] * loader_.code_bits / 8 : extents[1]) &&
              loader_.panels == (is_left ? shape.left_panels : shape.right_panels),
          "a loader brings another tile than the kernel multiplies");
  check_decoding();
  const tile::TensorRef& ref = loader_.tensor;
  if (gathered_ != nullptr) {
    const tile::AxisRef& along = loader_.transposed ? ref.rows : ref.columns;
    const tile::TensorRef& index = gathered_->lookup.index;
    require(shape.gathers, "no threads run a loader that gathers");
    require(
        along.count == 1 && along.contiguous && (loader_.transposed ? index.rows : index.columns).count == 0,
        "a gathered line is not one run of memory");
    return;
  }
  if (vectors_ != nullptr) {
    parameters.check_vector(loader_.transposed ? ref.rows : ref.columns, ref.vector, loader_.element_bytes);
    const tile::LookupRef& lookup = vectors_->lookup;
    parameters.check_one_entry(loader_.transposed ? lookup.index.rows : lookup.index.columns, ref.vector);
    require(lookup.exists() == operand.panels.front().lookup.has_value(),
            "a loader and its lookup do not belong together");

    if (vectors_->swizzle_bytes == 0)
      registers_.emplace("the operand registers", loader_.panels * loader_.panel_bytes());
    return;
  }
  const std::int64_t rows = is_left ? parameters.launch.grid.rows : parameters.launch.grid.columns;
  for (int map = 0; map < loader_.panels * (boxes_->has_short_box ? 2 : 1); ++map) {
    const BoxSize box{map < loader_.panels ? boxes_->box_rows() : (rows - 1) % boxes_->box_lines + 1,
                      loader_.transposed ? boxes_->box_lines : boxes_->slice_k()};
    maps_.emplace_back(parameters, ref, loaders.dtype, box, map);
  }
}

void OperandFeed::check_decoding() const {
  const lower::Decoding decoding = operand_.decoding.value_or(lower::Decoding{});
  require(gpu::code_of(operand_) == (is_left_ ? parameters_.launch.shape.code : tile::Code::none) &&
              loader_.has_transposed_codes == decoding.is_transposed &&
              loaders_.scales.exists() == !decoding.scales.empty() &&
              loaders_.zero_points.exists() == !decoding.zero_points.empty(),
          "it does not decode what its operands hold");
  require(!loaders_.scales.exists() || decoding.group % loaders_.scales.group == 0,
          "parts of {} of K straddle groups of {}", loaders_.scales.group, decoding.group);
}

std::int64_t OperandFeed::stage_start(int stage) const {
  return std::int64_t{stage} * tile::TmaMemory{parameters_.launch.shape}.stage_bytes();
}

/// Boxes are read back as the tensor cores address them, and not as the loader placed them.
std::int64_t OperandFeed::address_of(int stage, int panel, tile::OperandPoint at) const {
  if (vectors_ != nullptr)
    return vectors_->panel_start(registers_ ? 0 : stage, panel) + vectors_->offset_in_panel(at);
  const int line_bytes = boxes_ != nullptr ? boxes_->line_bytes : tile::kLineBytes;
  const int line_length = line_bytes / loader_.element_bytes;
  const int slice_k = loader_.transposed ? tile::kLineBytes / loader_.element_bytes : line_length;
  const int line = loader_.transposed ? at.row / line_length * slice_k + at.k % slice_k : at.row;
  const int along = (loader_.transposed ? at.row : at.k) % line_length;
  const int slice = at.k / slice_k * loader_.panels + panel;
  const int offset =
      loader_.start + (slice * loader_.rows * slice_k + along) * loader_.element_bytes + line * line_bytes;
  return hardware_swizzle(stage_start(stage) + offset, line_bytes);
}

void OperandFeed::load(std::span<ThreadBlock> cluster, int stage, tile::KRange<tile::i64> range,
                       tile::KStep<tile::i64> step) {
  if (boxes_ != nullptr) return copy_boxes(cluster, stage, range, step);
  for (ThreadBlock& block : cluster) {
    const std::int64_t start = gathered_ != nullptr ? stage_start(stage) + loader_.start : 0;
    if (gathered_ != nullptr)
      block.shared.vacate({start, start + std::int64_t{loader_.panels} * loader_.panel_bytes()});
    for (int panel = 0; panel < loader_.panels; ++panel) {
      if (gathered_ != nullptr) {
        copy_lines(block, panel, stage, step);
      } else if (parameters_.launch.wide_indices) {
        copy_vectors<tile::i64>(block, panel, stage, step);
      } else {
        copy_vectors<int>(block, panel, stage, step);
      }
    }
  }
}

void OperandFeed::copy_lines(ThreadBlock& block, int panel, int stage, tile::KStep<tile::i64> step) {
  const tile::GatherLoader& loader = *gathered_;
  const tile::FastDigit* const digits = parameters_.launch.tables.digits.data();
  const CheckedTensor tensor = parameters_.tensor(loader.tensor, loader.element_bytes, panel);
  const CheckedLookup lookup(parameters_, loader.lookup);
  tile::KStep<tile::i64> lines{span_of(block).first, rows_of(block)};
  tile::KStep<tile::i64> along = step;
  if (loader.transposed) std::swap(lines, along);
  for (int chunk = 0; chunk < tile::GatherLoader::kThreads * loader.passes() * loader.slices(); ++chunk) {
    const int thread = chunk % tile::GatherLoader::kThreads;
    const int pass = chunk / tile::GatherLoader::kThreads % loader.passes();
    const int slice = chunk / tile::GatherLoader::kThreads / loader.passes();
    const bool exists = loader.line(thread, pass) < lines.count;
    if (!loader.has_line(thread, pass)) continue;
    std::byte* const to = block.shared.write(
        stage_start(stage) + loader.offset_in_stage(thread, panel, pass, slice), kChunkBytes, kChunkBytes);
    std::memset(to, 0, kChunkBytes);
    const int bytes = exists ? loader.present_bytes(thread, slice, along.count) : 0;
    if (bytes == 0) continue;
    const int line = static_cast<int>(lines.first) + loader.line(thread, pass);
    const std::int64_t offset =
        loader.line_offset(loader.tensor, digits, block.item.batch, line) +
        lookup.offset(loader.line_offset(loader.lookup.index, digits, block.item.batch, line)).value();
    require(std::in_range<int>(offset / loader.tensor.vector),
            "the chunks before a gathered line overflow 32 bits");
    std::memcpy(to,
                tensor.read(offset + along.first + loader.along(thread, slice), bytes / loader.element_bytes,
                            loader.tensor.vector),
                bytes);
  }
}

template <class Index>
void OperandFeed::copy_vectors(ThreadBlock& block, int panel, int stage, tile::KStep<tile::i64> step) {
  const tile::VectorLoader loader = *vectors_;
  const tile::FastDigit* const digits = parameters_.launch.tables.digits.data();
  const CheckedTensor tensor = parameters_.tensor(loader.tensor, loader.element_bytes, panel);
  const auto elements = loader.elements_of<Index>({static_cast<Index>(step.first), step.count});
  const int vector = loader.tensor.vector;
  const std::int64_t bytes = std::int64_t{vector} * loader.element_bytes;
  Region& memory = registers_ ? *registers_ : block.shared;
  const std::optional<CheckedLookup> lookup = parameters_.lookup(vectors_->lookup);
  const std::int64_t start = address_of(stage, panel, {});
  memory.vacate({start, start + loader.panel_bytes()});
  for (int thread = 0; thread < loader.threads && loader.takes_part(thread); ++thread) {
    const auto cursor = loader.cursor(digits, block.item.batch, narrowed<Index>(span_of(block)), thread);
    for (int pass = 0; pass < loader.passes(); ++pass) {
      std::byte* const to =
          memory.write(start + loader.offset_in_panel(loader.point(thread, pass)), bytes, bytes);
      std::memset(to, 0, bytes);
      const int present = loader.present(cursor, thread, pass, elements.count);
      if (present == 0) continue;
      const std::int64_t count = loader.is_async() ? present : vector;
      std::int64_t offset = loader.source(std::int64_t{0}, digits, cursor, thread, pass, elements.first);
      if (lookup) {
        const auto first_row = static_cast<Index>(span_of(block).first);
        offset +=
            lookup->offset(loader.entry(digits, block.item.batch, first_row, thread, pass, elements.first))
                .value();
      }
      std::memcpy(to, tensor.read(offset, count, vector), count * loader.element_bytes);
    }
  }
}

void OperandFeed::copy_boxes(std::span<ThreadBlock> cluster, int stage, tile::KRange<tile::i64> range,
                             tile::KStep<tile::i64> step) {
  const std::int64_t start = stage_start(stage) + loader_.start;
  const tile::KStep elements = loader_.elements_of(step);
  std::vector<std::int64_t> received(cluster.size());
  for (ThreadBlock& block : cluster) {
    require(block.shared.is_aligned(stage_start(stage), tile::TmaMemory::kAlignment),
            "a stage is misaligned");
    block.shared.vacate({start, start + std::int64_t{loader_.panels} * loader_.panel_bytes()});
  }
  for (int rank = 0; rank < std::ssize(cluster); ++rank) {
    require(boxes_->group_of(rank) >> cluster.size() == 0, "a multicast group reaches past its cluster");
    const tile::Span span = span_of(cluster[rank]);
    std::int64_t lines = span.end - span.first;
    std::int64_t length = elements.count;
    if (loader_.has_transposed_codes) {
      length = round_up(lines, kCodeRun) * loader_.code_bits / 8;
      lines = step.count;
    }
    const auto copy = [&](const tile::BoxLoader::Box& box) {
      const TmaTensor& map = maps_.at(box.map - loader_.tensor.slot);
      const BoxSize needed{
          count_inside(box.first.row, boxes_->box_rows(), lines),
          count_inside(box.first.k, loader_.transposed ? boxes_->box_lines : boxes_->slice_k(), length)};
      for (int other = 0; other < std::ssize(cluster); ++other) {
        if ((boxes_->group_of(rank) >> other & 1) == 0) continue;
        map.load(box.corner, needed, cluster[other].shared, stage_start(stage) + box.offset);
        received[other] += map.box_bytes();
      }
    };
    boxes_->each_box(parameters_.launch.tables.digits.data(), cluster[rank].item.batch, narrowed<int>(span),
                     {.k = static_cast<int>(range.k), .first = static_cast<int>(range.first)},
                     static_cast<int>((step.first - range.first) / parameters_.launch.shape.tile_k), rank,
                     copy);
  }
  for (int rank = 0; rank < std::ssize(cluster); ++rank) {
    const int expected = boxes_->bytes(narrowed<int>(span_of(cluster[rank])));
    require(received[rank] == expected, "a stage's barrier waits for {} bytes, but TMA brings {}", expected,
            received[rank]);
  }
}

void OperandFeed::read(ThreadBlock& block, int panel, int stage, tile::KStep<tile::i64> step,
                       Matrix& values) {
  const int tile_k = parameters_.launch.shape.tile_k;
  const int rows = rows_of(block);
  const int run = std::min(kChunkBytes / loader_.element_bytes, loader_.line_length());
  const std::int64_t bytes = std::int64_t{run} * loader_.element_bytes;
  Region& memory = registers_ ? *registers_ : block.shared;
  std::vector<std::byte> codes(loader_.code_bits > 0 ? loader_.k : 0);
  const int lines = loader_.has_transposed_codes ? tile_k : loader_.transposed ? loader_.k : rows;
  for (int line = 0; line < lines; ++line) {
    for (int along = 0; along < (loader_.transposed ? rows : loader_.k); along += run) {
      const auto at = loader_.transposed ? tile::OperandPoint{along, line} : tile::OperandPoint{line, along};
      const std::byte* const chunk = memory.read(address_of(stage, panel, at), bytes, bytes);
      if (codes.empty()) {
        widen(chunk, loaders_.dtype, run, values.row(at.k) + at.row, loader_.transposed ? 1 : values.pitch());
      } else {
        std::memcpy(&codes[at.k], chunk, bytes);
      }
    }
    if (codes.empty()) continue;
    for (int at = 0; at < (loader_.has_transposed_codes ? rows : tile_k); ++at) {
      (loader_.has_transposed_codes ? values.row(line)[at] : values.row(at)[line]) =
          code_at(codes.data(), operand_.decoding->type, at);
    }
  }
  if (loaders_.dtype == DType::f32 && parameters_.launch.loop->uses_tensor_cores)
    narrow_to_tf32(rows, values);
  if (loaders_.scales.exists()) apply_tables(block, panel, step, values);
  // Codes past the end are finite, and meet the other operand's zeros.
  for (int k = step.count; k < tile_k && codes.empty(); ++k) {
    require(std::all_of(values.row(k), values.row(k) + rows, [](double value) { return value == 0; }),
            "K is not covered exactly once: elements past its end enter the product");
  }
}

/// TMA rounds ties to even, a main loop rounds them away, and tensor cores cut the low bits off.
void OperandFeed::narrow_to_tf32(int rows, Matrix& values) const {
  constexpr std::uint32_t kLostBits = 0x1fff;
  constexpr std::uint32_t kHalf = 0x1000;
  for (int k = 0; k < loader_.k; ++k) {
    for (double& value : std::span(values.row(k), rows)) {
      auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(value));
      if (parameters_.launch.loop->rounds_to_tf32) bits += kHalf;
      if (boxes_ != nullptr && maps_.front().rounds_to_tf32())
        bits += (bits & (kLostBits + 1)) != 0 ? kHalf : kHalf - 1;
      if (std::isfinite(value)) value = std::bit_cast<float>(bits & ~kLostBits);
    }
  }
}

void OperandFeed::apply_tables(const ThreadBlock& block, int panel, tile::KStep<tile::i64> step,
                               Matrix& values) const {
  const gpu::Launch& launch = parameters_.launch;
  std::vector<std::byte> tables(launch.shape.table_bytes);
  const auto codes =
      tile::CodeTile<tile::i64>::of(loader_, span_of(block), step.first, step.first + step.count);
  for (const tile::TableLoader& table : {loaders_.scales, loaders_.zero_points}) {
    if (!table.exists()) continue;
    const CheckedTensor tensor = parameters_.tensor(table.tensor, sizeof(float), panel);
    table.each_vector(launch.tables.digits.data(), block.item.batch, codes, 0, 1,
                      [&](int own, std::int64_t source, int words, tile::u32 to) {
                        if (own == panel && words > 0)
                          std::memcpy(&tables.at(to), tensor.read(source, words, table.tensor.vector),
                                      words * sizeof(float));
                      });
  }
  const DType dtype = launch.work->dtype();
  const bool is_transposed = loader_.has_transposed_codes;
  const bool scales_chunks = launch.loop->scales_chunks && launch.shape.chunk_steps > 0 && !is_transposed;
  for (int k = 0; k < step.count; ++k) {
    for (int row = 0; row < rows_of(block); ++row) {
      const auto of = [&](const tile::TableLoader& table) {
        const int code = is_transposed ? row : k;
        const tile::u32 word = table.offset(code, panel * table.rows + (is_transposed ? k : row));
        return table_value(&tables.at(word + table.shift(codes.first, code) / 8),
                           operand_.decoding->scales[panel].dtype);
      };
      double& value = values.row(k)[row];
      if (loaders_.zero_points.exists())
        value = rounded_to(scales_chunks ? dtype : DType::f32, value - of(loaders_.zero_points));
      value *= of(loaders_.scales);
      if (!scales_chunks) value = rounded_to(launch.loop->uses_tensor_cores ? dtype : DType::f32, value);
    }
  }
}

}  // namespace fusemm::model
