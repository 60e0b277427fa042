// Runs a step's program on a rectangle of elements. Where they come from and go to is the caller's affair.
#pragma once

#include <span>
#include <vector>

#include "lower/interpret.hpp"

namespace fusemm::model {

/// One value for each element of the rectangle, row by row.
using Plane = std::vector<Element>;

/// Indexed by the step's slots.
struct Planes {
  std::vector<Plane> products;
  std::vector<Plane> loads;
  std::vector<Plane> indices;
  std::vector<Plane> stores;
  std::vector<Plane> reduced;
  std::vector<Plane> positions;  ///< Of each reduction.
};

class Interpreter {
 public:
  /// `scalars` has a value for each `scalar` instruction, in order.
  Interpreter(const lower::Step& step, int panels, std::span<const Element> scalars);

  /// Gives every plane this size. Their contents are then arbitrary.
  void resize(std::int64_t rows, std::int64_t columns);
  Planes& planes() { return planes_; }
  [[nodiscard]] const Planes& planes() const { return planes_; }
  /// Fills the planes of the stores and reductions from the others. Rows that it reduces must be whole.
  void run();

  [[nodiscard]] DType type_of(int value) const { return lower::type_of(step_.program[value]); }
  [[nodiscard]] lower::Reducer reducer(std::size_t reduction) const;
  /// The state of element `at` alone.
  [[nodiscard]] lower::Reducer::State single(std::size_t reduction, std::int64_t at) const {
    return lower::Reducer::single(planes_.reduced[reduction][at], planes_.positions[reduction][at].integer);
  }

 private:
  /// Instructions that need nothing of other columns, and the row reduction after them, if there is one.
  struct Pass {
    std::vector<int> instructions;
    int reduction = -1;
  };

  std::span<Element> registers(std::int64_t column);
  void compute(const Pass& pass, std::span<Element> values, std::int64_t at) const;
  void reduce_row(int position);
  void put(std::span<const Element> values, std::int64_t at);

  const lower::Step& step_;
  std::vector<Pass> passes_;
  std::vector<Element> uniform_;    ///< Registers that hold the constants and scalars.
  std::vector<Element> registers_;  ///< One set, or one for each column if there are several passes.
  std::int64_t rows_ = 0;
  std::int64_t columns_ = 0;
  Planes planes_;
};

}  // namespace fusemm::model
