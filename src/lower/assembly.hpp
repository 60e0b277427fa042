// A problem that is lowered in phases, each a problem of its own, whose steps then run in a given order.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "fusemm/value.hpp"
#include "lower/problem.hpp"
#include "lower/step.hpp"

namespace fusemm::lower {

/// A pipeline before its temporaries have been placed in the workspace.
struct Draft {
  std::vector<Step> steps;
  std::vector<std::int64_t> temporary_bytes;
  Fusions used = 0;
};

/// Lowers a problem, or one phase of it.
using Drafter = std::function<Draft(const Problem&)>;

/// A tensor in one of the whole problem's buffers.
struct Window {
  Buffer buffer;
  DType dtype = DType::f32;
  Dims shape;
  Dims strides;
  /// In a loop over chunks: how far it moves for each row before the chunk.
  std::int64_t row_stride = 0;
  bool is_padded = false;  ///< Each run of its last axis has whole cache lines to itself.

  friend bool operator==(const Window&, const Window&) = default;
};

struct PhaseOutput {
  Window window;
  Value value;
  bool is_update = false;  ///< The window has been written before, and the value may read it in place.
};

/// A part of the problem, lowered once. It may be appended any number of times.
struct Phase {
  Draft draft;
  std::vector<Window> results;
  std::vector<Buffer> updated;
  std::optional<std::size_t> first_run;  ///< Its first step, once it has been appended.
};

class Assembly {
 public:
  /// Keeps a reference to the problem. Every phase may read its arguments, at the same positions.
  explicit Assembly(const Problem& problem) : problem_(problem) {}

  [[nodiscard]] Window result(int index) const;
  Window add_temporary(DType dtype, const Dims& shape, bool is_padded = false);
  /// An input of the phase that reads it, with whatever earlier phases have written there.
  Value read(const Window& window);

  [[nodiscard]] Phase draft(const std::vector<PhaseOutput>& outputs, const Drafter& drafter);
  /// Adds the phase's steps, with temporaries of their own. Its windows move down by `first_row`.
  void append(Phase& phase, std::int64_t first_row = 0, std::optional<Buffer> condition = {});
  /// draft() and append(), for a phase that runs once.
  void run(const std::vector<PhaseOutput>& outputs, const Drafter& drafter,
           std::optional<Buffer> condition = {});

  [[nodiscard]] Draft finish() && { return std::move(whole_); }

 private:
  int position_of(const Window& window);
  [[nodiscard]] Layout layout_of(const Window& window) const;

  const Problem& problem_;
  std::vector<Window> read_;  ///< To a phase, these are further arguments after the problem's own.
  std::vector<Buffer> written_;
  Draft whole_;
};

/// What the draft's temporaries take together, if none lies in an argument or a result.
std::int64_t peak_bytes(const Draft& draft);

}  // namespace fusemm::lower
