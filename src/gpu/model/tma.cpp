#include "gpu/model/tma.hpp"

#include <bit>

#include "core/dtype.hpp"
#include "target/model/fault.hpp"

namespace fusemm::model {
namespace {

const gpu::TensorMapPlan& find_map(const gpu::Tables& tables, int slot) {
  require(slot >= 0 && slot < std::ssize(tables.maps), "tensor map {} is out of bounds: there are {}", slot,
          tables.maps.size());
  return tables.maps[slot];
}

/// A box's lines must run along the contiguous axis, and its sides stay within one digit.
void check_dimensions(const tile::TensorRef& ref, const gpu::Tables& tables, const gpu::TensorMapPlan& map) {
  require(ref.tma_rank == map.rank, "a TMA instruction of rank {} uses a map of rank {}", ref.tma_rank,
          map.rank);
  require(ref.columns.first + ref.columns.count - ref.batch.first <= tile::kMaxTmaDigits,
          "a TMA tensor has too many digits");
  for (const int dimension : {0, 1}) {
    const bool is_rows = (dimension == 0) == ref.transposed();
    const tile::AxisRef& axis = is_rows ? ref.rows : ref.columns;
    require(axis.count <= 1 || tables.digits[axis.first].extent.value % map.box[dimension] == 0,
            "a TMA box straddles a break in its tensor's layout");
    const tile::TmaCoordinates next =
        ref.coordinates(tables.digits.data(), 0, is_rows ? 1 : 0, is_rows ? 0 : 1);
    require(next.at[dimension] - (dimension == 1 && ref.tma_stops ? tile::kTmaWindow : 0) == 1,
            "a TMA box does not run along its tensor's rows and columns");
  }
}

}  // namespace

TmaTensor::TmaTensor(const Parameters& parameters, const tile::TensorRef& ref, DType dtype, BoxSize box,
                     int panel)
    : digits_(parameters.launch.tables.digits.data()),
      ref_(ref),
      map_(find_map(parameters.launch.tables, ref.slot + panel)),
      region_(parameters.memory.region(map_.buffer)),
      element_bytes_(bytes_of(map_.dtype)),
      line_bytes_(map_.box[0] * element_bytes_) {
  check_map();
  parameters.check_digits(ref);
  check_dimensions(ref, parameters.launch.tables, map_);
  if (ref.transposed()) std::swap(box.rows, box.columns);
  require(map_.box[0] == box.columns && map_.box[1] == box.rows && element_bytes_ == bytes_of(dtype),
          "the TMA box of {} is {} lines of {} {}, but the kernel expects {} of {} {}", region_.name(),
          map_.box[1], map_.box[0], to_string(map_.dtype), box.rows, box.columns, to_string(dtype));
}

void TmaTensor::check_map() const {
  constexpr int kLongestBoxSide = 256;
  constexpr std::int64_t kLargestExtent = std::int64_t{1} << 32;
  constexpr std::int64_t kStrideLimit = std::int64_t{1} << 40;
  const std::string& name = region_.name();
  require(map_.rank >= 2 && map_.rank <= tile::kMaxTmaRank,
          "the TMA rank of {} is {}: it must be from 2 to {}", name, map_.rank, tile::kMaxTmaRank);
  require(region_.is_aligned(map_.offset_bytes, kChunkBytes),
          "the TMA address of {} is misaligned: it needs {}-byte alignment", name, kChunkBytes);
  require(region_.spans(map_.offset_bytes), "the TMA address of {} lies outside it", name);
  for (int dimension = 0; dimension < map_.rank; ++dimension) {
    const std::int64_t extent = map_.extents[dimension];
    const std::int64_t stride = map_.stride_bytes[dimension];
    require(extent >= 1 && extent <= kLargestExtent, "a TMA extent of {} is {}: it must be from 1 to 2^32",
            name, extent);
    require(dimension == 0 || (stride >= 0 && stride < kStrideLimit && stride % kChunkBytes == 0),
            "a TMA stride of {} is {} bytes: it must be a multiple of {} from 0 to 2^40", name, stride,
            kChunkBytes);
  }
  require(map_.box[1] >= 1 && map_.box[1] <= kLongestBoxSide,
          "the TMA box of {} has {} lines: it may have up to {}", name, map_.box[1], kLongestBoxSide);
  require(line_bytes_ >= kChunkBytes && line_bytes_ <= tile::kLineBytes &&
              std::has_single_bit<std::uint64_t>(line_bytes_),
          "the TMA box of {} has lines of {} bytes: swizzles take 16, 32, 64 or 128", name, line_bytes_);
}

tile::TmaCoordinates TmaTensor::corner(int batch, std::int64_t row, std::int64_t column,
                                       std::int64_t end_line) const {
  return ref_.coordinates(digits_, batch, static_cast<int>(row), static_cast<int>(column),
                          static_cast<int>(end_line));
}

TmaTensor::Clip TmaTensor::clip(const tile::TmaCoordinates& corner, const Region& shared,
                                std::int64_t offset) const {
  require(shared.is_aligned(offset, tile::kLineBytes), "a TMA box is misaligned in shared memory, at byte {}",
          offset);
  require(corner.at[0] * element_bytes_ % kChunkBytes == 0,
          "a TMA box of {} is misaligned: its first coordinate is {}", region_.name(), corner.at[0]);
  Clip inside{map_.offset_bytes + corner.at[0] * element_bytes_,
              count_inside(corner.at[0], map_.box[0], map_.extents[0]) * element_bytes_,
              count_inside(corner.at[1], map_.box[1], map_.extents[1])};
  for (int dimension = 0; dimension < map_.rank; ++dimension) {
    const int coordinate = corner.at[dimension];
    require(coordinate >= 0, "a TMA coordinate of {} is {}", region_.name(), coordinate);
    if (coordinate >= map_.extents[dimension]) return {};
    // Addresses wrap round.
    const std::uint64_t step = dimension > 0 ? map_.stride_bytes[dimension] : 0;
    inside.offset = static_cast<std::int64_t>(inside.offset + coordinate * step);
  }
  return inside;
}

void TmaTensor::load(const tile::TmaCoordinates& corner, BoxSize needed, Region& shared,
                     std::int64_t offset) const {
  const Clip inside = clip(corner, shared, offset);
  if (ref_.transposed()) std::swap(needed.rows, needed.columns);
  require(needed.rows * needed.columns == 0 ||
              (needed.rows <= inside.lines && needed.columns * element_bytes_ <= inside.line_bytes),
          "the TMA map of {} ends too soon: zeros stand in for some of its elements", region_.name());
  for (std::int64_t line = 0; line < map_.box[1]; ++line) {
    std::byte bytes[tile::kLineBytes] = {};
    if (line < inside.lines) {
      std::memcpy(bytes,
                  region_.read(inside.offset + line * map_.stride_bytes[1], inside.line_bytes, kChunkBytes),
                  inside.line_bytes);
    }
    const std::int64_t start = offset + line * line_bytes_;
    for (std::int64_t at = 0; at < line_bytes_; at += kChunkBytes) {
      std::memcpy(shared.write(hardware_swizzle(start + at, line_bytes_), kChunkBytes, kChunkBytes),
                  bytes + at, kChunkBytes);
    }
  }
}

void TmaTensor::store(const tile::TmaCoordinates& corner, Region& shared, std::int64_t offset) const {
  const Clip inside = clip(corner, shared, offset);
  for (std::int64_t line = 0; line < inside.lines; ++line) {
    const std::int64_t start = offset + line * line_bytes_;
    for (std::int64_t at = 0; at < inside.line_bytes; at += kChunkBytes) {
      std::memcpy(region_.write(inside.offset + line * map_.stride_bytes[1] + at, kChunkBytes, kChunkBytes),
                  shared.read(hardware_swizzle(start + at, line_bytes_), kChunkBytes, kChunkBytes),
                  kChunkBytes);
    }
  }
}

}  // namespace fusemm::model
