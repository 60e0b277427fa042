// Boxes go by TMA into each block's stages, and are read back as a wgmma descriptor would address them.
#include "gpu/model/operand_tiles.hpp"
#include "gpu/model/tma.hpp"
#include "target/model/fault.hpp"

namespace fusemm::model {
namespace {

constexpr int kSlabRows = tile::BoxCut::kSlabRows;

void check_wgmma_shape(const gpu::Launch& launch) {
  constexpr int kWidestInstruction = 256;
  const tile::Shape& shape = launch.shape;
  const int width = shape.tile_columns();
  check_tensor_core_map(shape.map);
  require(
      shape.map.rows.warps % tile::kWarpgroupWarps == 0 && shape.map.columns.warps == 1 && shape.warps_k == 1,
      "wgmma needs whole warpgroups, one below the other");
  require(width <= kWidestInstruction &&
              (launch.work->accumulator != DType::i32 || width <= 24 || width % 16 == 0),
          "no wgmma instruction is {} columns wide", width);
  require(shape.stages >= 2 && shape.teams <= 2, "wgmma would hang with {} stages and {} teams", shape.stages,
          shape.teams);
}

/// One side's panels, and where a stage holds them: as slices of K that are each one line deep.
struct WgmmaOperand : OperandView {
  WgmmaOperand(const Parameters& parameters, Side which)
      : OperandView(parameters.launch, which), cut(operand.cut) {
    const tile::WgmmaMemory memory{parameters.launch.shape};
    start = is_left() ? 0 : memory.left_bytes();
    slices = is_left() ? 1 : memory.right_slices();
    const int line_bytes = is_coded ? tile.depth : tile::kLineBytes;
    require(tile.depth * element_bytes == slices * line_bytes && operand.dtype != DType::f64,
            "wgmma takes no step of {} {}", tile.depth, to_string(operand.dtype));
    require(!tile.transposed || (element_bytes == 2 && tile.rows % kSlabRows == 0),
            "wgmma transposes only whole slabs of 16-bit elements");
    require(cut.tile.rows == tile.rows && cut.tile.depth * slices == tile.depth &&
                cut.tile.transposed == tile.transposed && cut.line_bytes == line_bytes && cut.box_lines > 0 &&
                cut.sharers > 0,
            "an operand's boxes are cut from another tile than the kernel's");
    box = tile.transposed ? BoxSize{kSlabRows, cut.box_lines} : BoxSize{cut.box_lines, cut.tile.depth};
    for (int panel = 0; panel < panels; ++panel)
      tensors.emplace_back(parameters, operand.ref, operand.dtype, box, panel);
    const std::int64_t short_rows = (extent - 1) % cut.box_lines + 1;
    for (int panel = 0; panel < panels && !tile.transposed; ++panel) {
      tensors.emplace_back(parameters, operand.ref, operand.dtype, BoxSize{short_rows, box.columns},
                           panels + panel);
    }
  }

  [[nodiscard]] int rows_from(const Place& place) const {
    return static_cast<int>(extent - first_row(place));
  }

  [[nodiscard]] int slice_start(int slice) const {
    return start + slice * panels * tile.rows * cut.line_bytes;
  }

  /// Threads read codes, and the tensor cores everything else.
  [[nodiscard]] std::int64_t address_of(std::int64_t stage, int panel, int row, int k) const {
    if (is_coded) return stage + tile::swizzled(panel * tile.rows + row, k, cut.line_bytes);
    const int depth = cut.tile.depth;
    const int line = panel * tile.rows + (tile.transposed ? row / kSlabRows * depth + k % depth : row);
    const int along = tile.transposed ? row % kSlabRows : k % depth;
    const int offset = slice_start(k / depth) + line * tile::kLineBytes + along * element_bytes;
    return hardware_swizzle(stage + offset, tile::kLineBytes);
  }

  const tile::BoxCut& cut;
  BoxSize box;
  int start;
  int slices;
  std::vector<TmaTensor> tensors;  ///< For each panel, and then for each panel's short box.
};

class WgmmaLoop final : public MainLoop {
 public:
  explicit WgmmaLoop(const Parameters& parameters)
      : shape_(parameters.launch.shape),
        depth_(parameters.launch.grid.depth),
        stage_bytes_(tile::WgmmaMemory{shape_}.stage_bytes()),
        operands_{{{parameters, Side::left}, {parameters, Side::right}}},
        tiles_(parameters) {}

  void run(const tile::WorkItem& item, std::span<ThreadBlock> cluster) override {
    for (int step = item.k_begin; step < item.k_end; ++step, slot_ = (slot_ + 1) % shape_.stages) {
      const std::int64_t k = std::int64_t{step} * shape_.tile_k;
      const Range ks{k, std::min(k + shape_.tile_k, depth_)};
      for (ThreadBlock& block : cluster) block.shared.vacate({stage(), stage() + stage_bytes_});
      received_.assign(cluster.size(), 0);
      for (int rank = 0; rank < std::ssize(cluster); ++rank) {
        for (const WgmmaOperand& operand : operands_) {
          for (int slice = 0; slice < operand.slices; ++slice)
            produce(operand, operand.elements_of(ks), slice, rank, cluster);
        }
      }
      for (int rank = 0; rank < std::ssize(cluster); ++rank) consume(ks, received_[rank], cluster[rank]);
    }
  }

 private:
  [[nodiscard]] std::int64_t stage() const { return slot_ * stage_bytes_; }

  /// Blocks in one row of the cluster share the left operand, and those in one column the right.
  void produce(const WgmmaOperand& operand, Range elements, int slice, int rank,
               std::span<ThreadBlock> cluster) {
    const auto group_of = [&](int block) {
      return operand.is_left() ? block % shape_.cluster_rows : block / shape_.cluster_rows;
    };
    const int sharer = operand.is_left() ? rank / shape_.cluster_rows : rank % shape_.cluster_rows;
    const tile::BoxCut& cut = operand.cut;
    const Place& place = cluster[rank].place;
    for (int first = 0; first < cut.boxes(); first += cut.sharers) {
      if (!cut.is_loaded(first + sharer, operand.rows_from(place))) break;
      const bool is_short = cut.is_short(first + sharer, operand.rows_from(place));
      const tile::OperandPoint point = cut.point(first + sharer);
      const std::int64_t row = operand.first_row(place) + point.row;
      const std::int64_t k = elements.begin + std::int64_t{slice} * cut.tile.depth + point.k;
      const BoxSize needed{count_inside(row, operand.box.rows, operand.extent),
                           count_inside(k, operand.box.columns, elements.end)};
      for (int panel = 0; panel < operand.panels; ++panel) {
        const TmaTensor& tensor = operand.tensors[is_short ? operand.panels + panel : panel];
        const std::int64_t to = stage() + operand.slice_start(slice) +
                                std::int64_t{panel * cut.boxes() + first + sharer} * cut.box_bytes();
        for (int other = 0; other < std::ssize(cluster); ++other) {
          if (cut.sharers > 1 ? group_of(other) != group_of(rank) : other != rank) continue;
          tensor.load(tensor.corner(place.tile.batch, row, k), needed, cluster[other].shared, to);
          received_[other] += tensor.box_bytes();
        }
      }
    }
  }

  void consume(Range ks, std::int64_t received, ThreadBlock& block) {
    int expected = 0;
    for (const WgmmaOperand& operand : operands_) {
      expected += operand.slices * operand.panels * operand.cut.loaded_bytes(operand.rows_from(block.place));
    }
    require(received == expected, "a stage's barrier waits for {} bytes, but TMA brings {}", expected,
            received);
    require(block.shared.is_aligned(stage(), tile::WgmmaMemory::kAlignment), "a stage is misaligned");
    if (!block.place.is_inside()) return;
    for (const WgmmaOperand& operand : operands_) {
      for (int panel = 0; panel < operand.panels; ++panel) {
        tiles_.gather(operand, panel, block.place, block.shared,
                      [&](int row, int k) { return operand.address_of(stage(), panel, row, k); });
        tiles_.narrow(operand, panel, block.place,
                      operand.tensors[panel].rounds_to_tf32() ? Tf32::ties_to_even : Tf32::cut);
      }
    }
    tiles_.multiply(ks, block);
  }

  const tile::Shape& shape_;
  std::int64_t depth_;
  std::int64_t stage_bytes_;
  std::array<WgmmaOperand, 2> operands_;
  OperandTiles tiles_;
  std::vector<std::int64_t> received_;  ///< By rank, in the present step.
  int slot_ = 0;
};

}  // namespace

std::unique_ptr<MainLoop> make_wgmma_loop(const Parameters& parameters) {
  check_wgmma_shape(parameters.launch);
  return std::make_unique<WgmmaLoop>(parameters);
}

}  // namespace fusemm::model
