// The loops whose threads copy the operands a vector at a time: mma, simt and gemv.
#include <bit>
#include <optional>

#include "gpu/model/operand_tiles.hpp"
#include "target/model/fault.hpp"

namespace fusemm::model {
namespace {

/// One side's panels, and where its threads put them.
struct CopiedOperand : OperandView {
  CopiedOperand(const Parameters& parameters, Side which) : OperandView(parameters.launch, which) {
    for (int panel = 0; panel < panels; ++panel)
      tensors.push_back(parameters.tensor(operand.ref, element_bytes, panel));
    threads = parameters.launch.threads;
  }

  [[nodiscard]] tile::TileCopy copy() const { return {tile, operand.ref.vector, threads}; }
  [[nodiscard]] int panel_bytes() const { return tile.rows * tile.depth * element_bytes; }
  [[nodiscard]] std::int64_t offset_in_panel(int row, int k) const {
    const int line = tile.transposed ? k : row;
    const int byte = (tile.transposed ? row : k) * element_bytes;
    const int line_bytes = tile.line_length() * element_bytes;
    return swizzle_unit == 0 ? line * line_bytes + byte
                             : tile::swizzled(line, byte, line_bytes, swizzle_unit);
  }

  std::vector<Tensor> tensors;
  int threads = 0;
  int swizzle_unit = 0;       ///< 0 if it is not swizzled.
  bool cuts_vectors = false;  ///< Whether a copy can stop short of a whole vector.
  Tf32 rounding = Tf32::unused;
};

using CopiedOperands = std::array<CopiedOperand, 2>;

CopiedOperands copied_operands(const Parameters& parameters) {
  return {{{parameters, Side::left}, {parameters, Side::right}}};
}

void check_copy(const Parameters& parameters, const CopiedOperand& operand) {
  const tile::TensorRef& ref = operand.operand.ref;
  parameters.check_vector(operand.tile.transposed ? ref.rows : ref.columns, ref.vector,
                          operand.element_bytes);
  for (const int size : {operand.tile.rows, operand.tile.depth, operand.threads}) {
    require(std::has_single_bit(static_cast<unsigned>(size)),
            "a tile copy's sizes must be powers of two, not {}", size);
  }
  require(ref.vector <= operand.tile.line_length() &&
              operand.swizzle_unit <= operand.tile.line_length() * operand.element_bytes,
          "an operand's lines of {} elements are too short", operand.tile.line_length());
}

class CopyingLoop final : public MainLoop {
 public:
  /// Where operands pass through registers, a memory of the loop's own stands for those.
  enum class Stages : bool { in_registers, in_shared_memory };

  CopyingLoop(const Parameters& parameters, CopiedOperands operands, Stages stages)
      : launch_(parameters.launch), operands_(std::move(operands)), tiles_(parameters) {
    std::int64_t bytes = 0;
    for (const CopiedOperand& operand : operands_) {
      check_copy(parameters, operand);
      starts_.push_back(bytes);
      bytes += std::int64_t{launch_.shape.stages} * operand.panels * operand.panel_bytes();
      if (operand.is_coded) bytes += std::int64_t{launch_.shape.stages} * launch_.shape.table_bytes();
    }
    if (stages == Stages::in_registers) registers_.emplace("the operand registers", bytes);
  }

  void run(const tile::WorkItem& item, std::span<ThreadBlock> cluster) override {
    const tile::Shape& shape = launch_.shape;
    ThreadBlock& block = cluster.front();
    Region& memory = registers_ ? *registers_ : block.shared;
    const auto steps = static_cast<int>(launch_.grid.schedule.k_steps.value);
    for (int step = item.k_begin; step < item.k_end; ++step) {
      const auto k = tile::remainder_first_offset<std::int64_t>(step, steps, shape.tile_k);
      const Range ks{k, step == 0 ? launch_.grid.depth : k + shape.tile_k};
      const int stage = (step - item.k_begin) % shape.stages;
      for (const CopiedOperand& operand : operands_) {
        for (int panel = 0; panel < operand.panels; ++panel) {
          const std::int64_t start = starts_[static_cast<int>(operand.side)] +
                                     std::int64_t{stage * operand.panels + panel} * operand.panel_bytes();
          fetch(operand, operand.tensors[panel], block.place, operand.elements_of(ks), memory, start);
          tiles_.gather(operand, panel, block.place, memory,
                        [&](int row, int along_k) { return start + operand.offset_in_panel(row, along_k); });
          tiles_.narrow(operand, panel, block.place, operand.rounding);
        }
      }
      tiles_.multiply(ks, block);
    }
  }

 private:
  static void fetch(const CopiedOperand& operand, const Tensor& tensor, const Place& place, Range ks,
                    Region& memory, std::int64_t start) {
    const tile::TileCopy copy = operand.copy();
    const std::int64_t vector_bytes = std::int64_t{copy.vector} * operand.element_bytes;
    memory.vacate({start, start + operand.panel_bytes()});
    for (int pass = 0; pass < copy.passes(); ++pass) {
      for (int thread = 0; thread < copy.threads && copy.takes_part(thread); ++thread) {
        const tile::OperandPoint at = copy.point(thread, pass);
        std::byte* const to =
            memory.write(start + operand.offset_in_panel(at.row, at.k), vector_bytes, vector_bytes);
        const std::int64_t rows = operand.rows_inside(place) - at.row;
        const std::int64_t depth = ks.end - ks.begin - at.k;
        const std::int64_t present =
            std::min(rows, depth) <= 0 ? 0
            : operand.cuts_vectors ? std::min<std::int64_t>(copy.tile.transposed ? rows : depth, copy.vector)
                                   : copy.vector;
        if (present < copy.vector) std::memset(to, 0, vector_bytes);
        if (present == 0) continue;
        const std::int64_t offset =
            tensor.offset(place.tile.batch, operand.first_row(place) + at.row, ks.begin + at.k);
        std::memcpy(to, tensor.read(offset, present, copy.vector), present * operand.element_bytes);
      }
    }
  }

  const gpu::Launch& launch_;
  CopiedOperands operands_;
  std::vector<std::int64_t> starts_;
  std::optional<Region> registers_;
  OperandTiles tiles_;
};

}  // namespace

std::unique_ptr<MainLoop> make_mma_loop(const Parameters& parameters) {
  constexpr int kShortestAsyncCopy = 4;
  const tile::Shape& shape = parameters.launch.shape;
  check_tensor_core_map(shape.map);
  CopiedOperands operands = copied_operands(parameters);
  const int instruction_depth = std::max(32 / operands[1].element_bytes, 8);
  require(shape.map.columns.repeats == 2 && shape.stages >= 2,
          "mma needs fragments of 16 x 16, and two stages");
  require(shape.tile_k % (2 * instruction_depth * shape.warps_k) == 0,
          "K is not covered exactly once: {} warps cannot share a step of {} in pairs of instructions",
          shape.warps_k, shape.tile_k);
  for (CopiedOperand& operand : operands) {
    const int size = operand.element_bytes;
    require(size > 1 || operand.is_coded || (operand.operand.dtype == DType::i8 && !operand.tile.transposed),
            "of 8-bit operands, mma takes only int8 with a contiguous K");
    const bool is_by_matrices = size == 2 || (size <= 4 && !operand.tile.transposed);
    operand.swizzle_unit = is_by_matrices ? kChunkBytes : 2 * kChunkBytes;
    operand.cuts_vectors = operand.operand.ref.vector * size >= kShortestAsyncCopy;
    operand.rounding = Tf32::ties_away;
  }
  return std::make_unique<CopyingLoop>(parameters, std::move(operands),
                                       CopyingLoop::Stages::in_shared_memory);
}

std::unique_ptr<MainLoop> make_simt_loop(const Parameters& parameters) {
  const tile::Shape& shape = parameters.launch.shape;
  require(shape.stages == 2 && shape.warps_k == 1, "simt has two stages, and no warps along K");
  return std::make_unique<CopyingLoop>(parameters, copied_operands(parameters),
                                       CopyingLoop::Stages::in_registers);
}

std::unique_ptr<MainLoop> make_gemv_loop(const Parameters& parameters) {
  const tile::Shape& shape = parameters.launch.shape;
  CopiedOperands operands = copied_operands(parameters);
  auto& [left, right] = operands;
  require(shape.map.warps() == 1 && shape.map.rows.lanes == tile::kWarpSize &&
              left.tile.rows == tile::kWarpSize && right.panels == 1,
          "gemv has a row in each lane of one warp, and one right panel");
  const tile::TileCopy copy = left.copy();
  require(copy.vectors() >= copy.threads &&
              (copy.tile.transposed || copy.tile.depth == tile::kWarpSize * copy.vector),
          "K is not covered exactly once: gemv's threads cannot share a step of {}", shape.tile_k);
  require(!left.is_coded || copy.vector == kChunkBytes, "gemv decodes only whole chunks");
  // A thread's 4-bit codes are neighbours along K only in pairs.
  const int run = copy.tile.transposed                               ? 1
                  : left.is_coded && shape.decoding.code_bits() == 4 ? 2
                                                                     : copy.vector;
  require(right.operand.ref.vector <= run, "gemv's right vectors are longer than a thread's run of K");
  // Each thread reads the right operand along K for itself, whichever way it lies.
  right.tile.transposed = false;
  right.threads = 1;
  return std::make_unique<CopyingLoop>(parameters, std::move(operands), CopyingLoop::Stages::in_registers);
}

}  // namespace fusemm::model
