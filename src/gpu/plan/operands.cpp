#include "gpu/plan/operands.hpp"

#include <limits>
#include <numeric>
#include <utility>

#include "core/integers.hpp"
#include "gpu/plan/cost.hpp"
#include "gpu/plan/main_loop.hpp"
#include "gpu/plan/tma.hpp"
#include "lower/digits.hpp"

namespace fusemm::gpu {
namespace {

/// The K of one instruction.
constexpr int kShortestGroup = 16;
constexpr int kTableVector = 4;

bool suits_fp8_cores(const lower::Decoding& decoding) {
  return (decoding.type == CodeType::e4m3 || decoding.type == CodeType::e5m2) &&
         decoding.group % kDecodedK == 0 && decoding.zero_points.empty() && !decoding.is_transposed;
}

/// Codes times scales that are relative to the tensor's may pass the range of f16.
bool overflows_f16(const lower::Decoding& decoding) {
  return decoding.dtype == DType::f16 && !decoding.scales.empty() &&
         decoding.scales[0].dtype == DType::e4m3 &&
         (decoding.type == CodeType::e4m3 || decoding.type == CodeType::e5m2);
}

/// The same memory, as 32-bit words.
lower::Access as_words(lower::Access table) {
  const std::int64_t entries = sizeof(float) / bytes_of(table.dtype);
  if (entries == 1) return table;
  lower::IndexMap& map = table.map;
  map.column.back().extent /= entries;
  map.column.back().stride = entries;
  map.offset /= entries;
  for (lower::Digits* axis : {&map.batch, &map.row, &map.column}) {
    for (lower::Digit& digit : *axis) digit.stride /= entries;
    *axis = lower::normalized(*axis);
  }
  table.dtype = DType::f32;
  return table;
}

/// How many consecutive rows of a tile's `rows` are sure to share their scales, if blocks have `block_rows`.
/// Only the tables, which have a word for each row, tell where rows lie in their blocks: the codes may be a
/// packed copy.
int rows_in_a_block(const std::vector<lower::Access>& tables, std::int64_t block_rows, int rows,
                    const Memory& memory) {
  std::int64_t count = std::gcd(block_rows, rows);
  for (const lower::Access& table : tables) {
    const lower::Digits& down = table.map.row;
    if (count == 1 || down.empty() || down.back().stride != 1) return 1;
    const std::int64_t first_row =
        table.map.offset - memory.form_of(table.buffer).scales_at() / bytes_of(table.dtype);
    count = std::gcd(count, std::gcd(first_row, down.size() > 1 ? down.back().extent : 0));
    for (const lower::Digit& digit : lower::joined(table.map.batch, {down.begin(), down.end() - 1}))
      count = std::gcd(count, digit.stride);
  }
  return static_cast<int>(count);
}

/// Whether four words down the rows are one aligned run of memory.
bool has_row_vectors(const std::vector<lower::Access>& panels, const Memory& memory) {
  return std::ranges::all_of(panels, [&](lower::Access panel) {
    std::swap(panel.map.row, panel.map.column);
    return column_vector(panel, memory, Tail::partial) == kTableVector;
  });
}

/// Its columns become parts of a row of codes, several of which may share a word.
tile::TableLoader add_table(Launch& launch, std::vector<lower::Access> panels, const lower::Operand& operand,
                            int rows, RaggedAxis ragged, const Memory& memory) {
  if (panels.empty()) return {};
  require(are_alike(panels.front(), panels.back()), "the scales of its two panels are laid out differently");
  const DType dtype = panels.front().dtype;
  const std::int64_t group = operand.decoding.value().group;
  const int k = launch.shape.tile_k;
  const std::array extents = has_transposed_codes(operand) ? std::array{k, rows} : std::array{rows, k};
  const std::int64_t word_k = group * sizeof(float) / bytes_of(dtype);
  const auto part_k = static_cast<int>(std::gcd(word_k, kDecodedK));
  for (lower::Access& panel : panels) panel = as_words(panel);
  // A group's tile may start at any row. Only fp8 gains from blocks.
  const bool is_aligned = ragged == RaggedAxis::none;
  const int block_rows = is_aligned && !is_decoded(operand)
                             ? rows_in_a_block(panels, operand.decoding->block_rows, rows, memory)
                             : 1;
  lower::Digits& columns = panels.front().map.column;
  if (!columns.empty() && word_k > part_k) columns.push_back({word_k / part_k, 0});
  const bool has_vectors =
      is_aligned && block_rows == 1 && extents[0] % kTableVector == 0 && has_row_vectors(panels, memory);
  const tile::TableLoader table{.tensor = add_tensor(launch.tables, panels, has_vectors ? kTableVector : 1),
                                .panels = static_cast<int>(panels.size()),
                                .rows = extents[0],
                                .parts = std::max(extents[1] / part_k, 1),
                                .part_k = part_k,
                                .start = launch.shape.table_bytes,
                                .type = table_type(dtype),
                                .group = dtype == DType::f32 ? part_k : static_cast<int>(group),
                                .block_rows = block_rows};
  launch.shape.table_bytes += table.bytes();
  return table;
}

OperandLoaders start_loaders(Launch& launch, const lower::Operand& operand, int rows, bool is_left,
                             const Memory& memory) {
  if (!operand.decoding) return {operand.dtype()};
  const RaggedAxis ragged = launch.work->ragged(is_left);
  return {.dtype = operand.dtype(),
          .scales = add_table(launch, operand.decoding->scales, operand, rows, ragged, memory),
          .zero_points = add_table(launch, operand.decoding->zero_points, operand, rows, ragged, memory)};
}

void require_wgmma_layout(const tile::Loader& loader, int narrowest_slab) {
  require(!loader.transposed || loader.element_bytes == 2,
          "only 16-bit operands may have a K that is not contiguous");
  require(!loader.transposed || loader.rows % narrowest_slab == 0,
          "an operand whose K is not contiguous needs a multiple of {} of the tile", narrowest_slab);
}

/// What any loader of that side knows, but for its tensor.
tile::Loader start_loader(const Launch& launch, const lower::Operand& operand, bool is_left) {
  const tile::Shape& shape = launch.shape;
  tile::Loader loader{.element_bytes = static_cast<int>(bytes_of(operand.dtype())),
                      .panels = static_cast<int>(operand.panels.size()),
                      .rows = (is_left ? shape.map.rows : shape.map.columns).extent(),
                      .k = is_decoded(operand) ? shape.code_bytes() : shape.tile_k,
                      .code_bits = is_decoded(operand) ? bits_of(shape.code) : 0,
                      .transposed = is_transposed(operand.map()),
                      .has_transposed_codes = has_transposed_codes(operand)};
  if (loader.has_transposed_codes) {
    require(loader.rows % kCodeRun == 0 && loader.panels == 1,
            "a tile of transposed codes has one panel, and a multiple of {} rows", kCodeRun);
    loader.k = std::exchange(loader.rows, shape.tile_k) * loader.code_bits / 8;
  }
  return loader;
}

/// Whether the cache gains nothing from keeping an operand, since each line is read at one moment only.
bool is_streamed(const Launch& launch, const lower::Operand& operand, bool is_left, int multicast,
                 const Gpu& gpu) {
  constexpr std::int64_t kFewTokens = 64;
  const Work& work = *launch.work;
  const tile::FragmentMap& map = launch.shape.map;
  if (distinct(operand.map().batch) < work.step.batches && work.ragged(is_left) != RaggedAxis::columns)
    return false;
  const std::int64_t rows = work.typical(tile::GroupAxis::rows, work.step.rows);
  const std::int64_t columns = work.typical(tile::GroupAxis::columns, work.step.columns);
  const std::int64_t readers =
      is_left ? ceil_div(columns, map.columns.extent()) : work.classes * ceil_div(rows, map.rows.extent());
  // In decoding, even the small weights add up to more than the cache, and would push out the kernels' code.
  const bool is_decoding =
      (is_left ? columns : rows) <= kFewTokens && (is_left ? rows : columns) > kFewTokens;
  if (is_decoding && readers <= 2 * std::int64_t{multicast}) return true;
  return readers <= multicast && distinct_bytes(operand.panels.front()) > real(gpu.l2_bytes) / 4;
}

}  // namespace

bool decodes(const Gpu& gpu, const lower::Operand& left, const lower::Operand& right) {
  if (left.decoding && right.decoding)
    return gpu.has_wgmma() && suits_fp8_cores(*left.decoding) && suits_fp8_cores(*right.decoding);
  const lower::Decoding& only = left.decoding ? *left.decoding : right.decoding.value();
  return only.type != CodeType::int2 && bytes_of(only.dtype) == 2 && only.group % kShortestGroup == 0 &&
         !overflows_f16(only) && (!only.is_transposed || gpu.has_wgmma());
}

tile::Code code_of(const lower::Operand& operand) {
  return is_decoded(operand) ? code_of(operand.decoding->type) : tile::Code::none;
}

tile::TableType table_type(DType dtype) { return static_cast<tile::TableType>(type_of_scales(dtype)); }

bool is_plain(const lower::Operand& operand) {
  return !operand.decoding || (!is_decoded(operand) && operand.decoding->scales.empty());
}

void start_segments(Launch& launch, std::array<int, 2> panel, const Memory& memory) {
  const Work& work = *launch.work;
  require(!is_decoded(work.first().right),
          "codes are decoded only on the left, which takes a swap of operands");
  launch.shape.code = code_of(work.first().left);
  launch.shape.groups = work.group_axis();
  launch.shape.empty_ranges =
      work.step.product->groups || (work.segments().size() > 1 && launch.shape.split != tile::Split::none);
  for (const lower::Segment& segment : work.segments()) {
    launch.segments.push_back({start_loaders(launch, segment.left, panel[0], true, memory),
                               start_loaders(launch, segment.right, panel[1], false, memory)});
    if (segment.scale == lower::Scale{}) continue;
    launch.segments.back().scale_slot = add_word(
        launch.tables, {.kind = Word::Kind::scalar, .dtype = work.accumulator, .scale = segment.scale});
  }
}

tile::VectorLoader vector_loader(Launch& launch, const lower::Operand& operand, bool is_left, int vector) {
  require(!has_transposed_codes(operand), "only wgmma decodes transposed codes");
  tile::VectorLoader loader{start_loader(launch, operand, is_left), launch.shape.warps() * tile::kWarpSize};
  loader.tensor = add_tensor(launch.tables, operand.panels, vector);
  loader.lookup = add_lookup(launch.tables, operand.panels.front().lookup);
  return loader;
}

bool is_gathered_in_chunks(const lower::Operand& operand, RaggedAxis ragged, const Memory& memory) {
  const lower::Access& access = operand.panels.front();
  const auto along = is_transposed(access.map) ? &lower::IndexMap::row : &lower::IndexMap::column;
  const std::int64_t bytes = bytes_of(access.dtype);
  const auto [least, most] = reach_of(access);
  return bytes <= 2 && (access.map.*along).size() == 1 &&
         lower::is_broadcast(access.lookup.value().index.map.*along) &&
         operand_vector(operand.panels, memory, Tail::partial, ragged) * bytes ==
             tile::GatherLoader::kChunkBytes &&
         (most - least) * bytes / tile::GatherLoader::kChunkBytes <= std::numeric_limits<int>::max();
}

tile::GatherLoader gather_loader(Launch& launch, const lower::Operand& operand, bool is_left,
                                 const Memory& memory) {
  const tile::Shape& shape = launch.shape;
  require(is_gathered_in_chunks(operand, launch.work->ragged(is_left), memory),
          "it gathers only whole aligned lines of 8-bit or 16-bit elements, from under 32 GiB");
  require((is_left ? shape.cluster_columns : shape.cluster_rows) == 1,
          "a cluster cannot share a gathered operand");
  tile::GatherLoader loader{start_loader(launch, operand, is_left)};
  loader.start = is_left ? 0 : tile::TmaMemory{shape}.left_bytes();
  require_wgmma_layout(loader, tile::kSlabRows);
  require(!loader.transposed || loader.k * loader.element_bytes == tile::kLineBytes,
          "beside codes, it gathers only rows");
  loader.tensor =
      add_tensor(launch.tables, operand.panels, tile::GatherLoader::kChunkBytes / loader.element_bytes);
  loader.lookup = add_lookup(launch.tables, operand.panels.front().lookup);
  return loader;
}

tile::BoxLoader box_loader(Launch& launch, const lower::Operand& operand, bool is_left,
                           const Setting& setting) {
  const Work& work = *launch.work;
  const tile::Shape& shape = launch.shape;
  const lower::IndexMap& map = operand.map();
  // Blocks in one row of the cluster share the left operand, and those in one column the right.
  tile::BoxLoader loader{start_loader(launch, operand, is_left)};
  loader.start = is_left ? 0 : tile::TmaMemory{shape}.left_bytes();
  loader.line_bytes = is_decoded(operand) ? shape.code_bytes() : tile::kLineBytes;
  loader.multicast = is_left ? shape.cluster_columns : shape.cluster_rows;
  loader.rank_stride = is_left ? shape.cluster_rows : 1;
  const RaggedAxis ragged = work.ragged(is_left);
  loader.has_short_box = !loader.transposed && !loader.has_transposed_codes && ragged == RaggedAxis::none;
  require_wgmma_layout(loader, tile::kNarrowestSlab);
  if (loader.transposed) loader.line_bytes = std::gcd(loader.rows, tile::kSlabRows) * loader.element_bytes;
  require(loader.lines() % (8 * loader.multicast) == 0, "the tile does not divide among the cluster");

  // The largest box that the blocks can share evenly and that the layout has room for.
  int& lines = loader.box_lines = loader.transposed ? loader.slice_k() : loader.rows / loader.multicast;
  const auto fits = [&] {
    // Short boxes leave out more of what lies past a group.
    if (lines > (ragged == RaggedAxis::rows ? tile::kSlabRows : 256) ||
        loader.lines() / loader.multicast % lines != 0)
      return false;
    return loader.transposed ? loader.slice_k() % lines == 0
                             : map.row.size() <= 1 || map.row.back().extent % lines == 0;
  };
  while (lines > 8 && !fits()) lines -= 8;
  const BoxShape box{loader.box_rows(), loader.transposed ? lines : loader.slice_k()};
  const std::string_view obstacle = tma_obstacle(operand.panels, setting.memory, box, ragged);
  require(obstacle.empty(), "TMA cannot load an operand: {}", obstacle);

  // The next group's rows would only be discarded, but multiplying zeros takes less power.
  loader.tensor = add_tma_tensor(launch.tables, operand.panels, box, ragged != RaggedAxis::none);
  std::vector<TensorMapPlan>& maps = launch.tables.maps;
  for (int slot = loader.tensor.slot; slot < loader.tensor.slot + loader.panels; ++slot) {
    maps[slot].rounds_to_tf32 = operand.dtype() == DType::f32;
    if (!loader.has_short_box) continue;
    TensorMapPlan shorter = maps[slot];
    shorter.box[1] = static_cast<int>((shorter.extents[1] - 1) % lines + 1);
    maps.push_back(shorter);
  }
  loader.tensor.used_once = is_streamed(launch, operand, is_left, loader.multicast, setting.gpu);
  return loader;
}

}  // namespace fusemm::gpu
