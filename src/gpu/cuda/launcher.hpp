#pragma once

#include <vector>

#include "gpu/cuda/driver.hpp"
#include "gpu/plan/launch.hpp"
#include "target/kernel.hpp"

namespace fusemm::cuda {

/// One kernel and its fold, compiled and loaded. The launches and the pipeline must outlive it.
class Launcher {
 public:
  Launcher(const gpu::JoinedLaunches& kernel, const lower::Pipeline& pipeline, const ir::Graph& graph,
           int device, bool overlaps);

  /// The device is current.
  void run(const target::Arguments& arguments) const;

 private:
  /// One launch's parameter of the kernel.
  struct Parameter {
    const gpu::Launch* launch;
    std::size_t start;  ///< In parameters_.
  };

  void add_parameter(const gpu::Launch& launch, const ir::Graph& graph, int device);
  /// Sets the addresses, the scalars and the tensor maps.
  void bind(const gpu::Tables& tables, std::byte* bytes, const target::Arguments& arguments) const;
  /// The value of a word that holds an address or a scalar.
  [[nodiscard]] tile::u64 word_value(const gpu::Word& word, const target::Arguments& arguments) const;
  /// `cluster` is the blocks in a cluster, or 1 if the kernel has that compiled in.
  void start(Handle function, LaunchConfig config, int cluster, bool may_start_early,
             void** parameters) const;

  const lower::Pipeline* pipeline_;
  bool overlaps_;
  Handle kernel_ = nullptr;
  Handle fold_kernel_ = nullptr;
  unsigned blocks_ = 0;
  int shared_bytes_ = 0;
  std::vector<Parameter> launches_;
  /// The bytes of all parameters, with the constants filled in. The element type only gives the alignment.
  std::vector<tile::TensorMap> parameters_;
  std::vector<tile::FoldParams> folds_;
};

}  // namespace fusemm::cuda
