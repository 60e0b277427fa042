#pragma once

#include <vector>

#include "gpu/cuda/driver.hpp"
#include "gpu/plan/launch.hpp"
#include "target/kernel.hpp"

namespace fusemm::cuda {

/// One launch, compiled and loaded. The launch and the pipeline must outlive it.
class Launcher {
 public:
  Launcher(const gpu::Launch& launch, const lower::Pipeline& pipeline, const ir::Graph& graph, int device,
           bool overlaps);

  /// The device is current.
  void run(const target::Arguments& arguments) const;

 private:
  /// Of an address or a scalar.
  [[nodiscard]] tile::u64 word_value(const gpu::Word& word, const target::Arguments& arguments) const;
  void start(Handle function, int blocks, int threads, int shared_bytes, void** parameters,
             Handle stream) const;

  const gpu::Launch* launch_;
  const lower::Pipeline* pipeline_;
  bool overlaps_;
  Handle kernel_ = nullptr;
  Handle fold_kernel_ = nullptr;
  /// The parameters that no call changes, in aligned blocks.
  std::vector<tile::TensorMap> parameters_;
  std::vector<tile::FoldParams> folds_;
};

}  // namespace fusemm::cuda
