// The loops whose threads work alone: the naive product, and the sum of a K split's parts.
#include "gpu/model/operand_tiles.hpp"
#include "target/model/fault.hpp"

namespace fusemm::model {
namespace {

class NaiveLoop final : public MainLoop {
 public:
  explicit NaiveLoop(const Parameters& parameters) : parameters_(parameters) {
    const tile::Shape& shape = parameters.launch.shape;
    require(shape.thread_rows() == 1 && shape.map.columns.per_thread() == 1,
            "a naive thread has one element");
  }

  void run(const tile::WorkItem& /*item*/, std::span<ThreadBlock> cluster) override {
    constexpr std::int64_t kRun = 64;
    const gpu::Launch& launch = parameters_.launch;
    ThreadBlock& block = cluster.front();
    for (std::int64_t k = 0; k < launch.grid.depth; k += kRun) {
      const Range ks{k, std::min(k + kRun, launch.grid.depth)};
      read({launch, Side::left}, 0, block.place, ks, left_);
      for (int panel = 0; panel < launch.shape.right_panels; ++panel) {
        read({launch, Side::right}, panel, block.place, ks, right_);
        multiply_add(left_, right_, {block.place.rows, block.place.columns, ks.end - k},
                     launch.work->accumulator, block.sums[panel]);
      }
    }
  }

 private:
  void read(const OperandView& view, int panel, const Place& place, Range ks, Matrix& values) const {
    const Tensor tensor = parameters_.tensor(view.operand.ref, view.element_bytes, panel);
    values.reset(ks.end - ks.begin, view.rows_inside(place));
    for (std::int64_t row = 0; row < view.rows_inside(place); ++row) {
      for (std::int64_t k = ks.begin; k < ks.end; ++k) {
        const std::byte* const element =
            tensor.read(tensor.offset(place.tile.batch, view.first_row(place) + row, k));
        widen(element, view.operand.dtype, 1, values.row(k - ks.begin) + row, 1);
      }
    }
  }

  Parameters parameters_;
  Matrix left_;
  Matrix right_;
};

class SumOfPartsLoop final : public MainLoop {
 public:
  explicit SumOfPartsLoop(const Parameters& parameters)
      : launch_(parameters.launch),
        accumulator_(launch_.work->accumulator),
        vector_(launch_.shape.map.columns.vector) {
    const tile::Shape& shape = launch_.shape;
    require(shape.thread_rows() == 1 && shape.map.columns.per_thread() == vector_,
            "a thread that adds parts has one vector");
    for (int panel = 0; panel < shape.right_panels; ++panel) {
      panels_.push_back(parameters.tensor(launch_.right.ref, bytes_of(accumulator_), panel));
    }
    parameters.check_vector(launch_.right.ref.columns, vector_, bytes_of(accumulator_));
  }

  void run(const tile::WorkItem& item, std::span<ThreadBlock> cluster) override {
    ThreadBlock& block = cluster.front();
    const auto parts = static_cast<int>(launch_.grid.depth);
    for (std::size_t panel = 0; panel < panels_.size(); ++panel) {
      for (int part = 0; part < parts; ++part)
        add(panels_[panel], item.batch * parts + part, block.place, block.sums[panel]);
    }
  }

 private:
  /// A row's last vector takes in padding, which nothing uses. Being aligned, it cannot leave the workspace.
  void add(const Tensor& tensor, int batch, const Place& place, Matrix& sums) const {
    for (std::int64_t row = 0; row < place.rows; ++row) {
      for (std::int64_t column = 0; column < place.columns; column += vector_) {
        const std::int64_t count = count_inside(column, vector_, place.columns);
        double part[kChunkBytes];
        widen(tensor.read(tensor.offset(batch, place.first_row + row, place.first_column + column), count,
                          vector_),
              accumulator_, count, part, 1);
        double* const sum = sums.row(row) + column;
        for (std::int64_t i = 0; i < count; ++i) sum[i] = accumulated(sum[i] + part[i], accumulator_);
      }
    }
  }

  const gpu::Launch& launch_;
  DType accumulator_;
  int vector_;
  std::vector<Tensor> panels_;
};

}  // namespace

std::unique_ptr<MainLoop> make_naive_loop(const Parameters& parameters) {
  return std::make_unique<NaiveLoop>(parameters);
}

std::unique_ptr<MainLoop> make_sum_of_parts_loop(const Parameters& parameters) {
  return std::make_unique<SumOfPartsLoop>(parameters);
}

}  // namespace fusemm::model
