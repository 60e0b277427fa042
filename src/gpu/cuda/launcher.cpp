#include "gpu/cuda/launcher.hpp"

#include <bit>
#include <cstring>

#include "core/convert.hpp"
#include "core/dtype.hpp"
#include "core/integers.hpp"
#include "gpu/codegen/codegen.hpp"
#include "gpu/cuda/device.hpp"
#include "gpu/cuda/fault.hpp"
#include "gpu/cuda/module.hpp"
#include "target/indices.hpp"

namespace fusemm::cuda {
namespace {

/// Room for the widest reducer's state in each thread.
constexpr int kFoldSharedBytes = tile::kFoldThreads * 16;

/// But for TF32, which it rounds, TMA only needs to know an element's size.
int tensor_map_type(const gpu::TensorMapPlan& map) {
  constexpr int kTf32 = 11;
  constexpr int kUnsignedBySize[] = {0, 1, 2, 4};
  return map.rounds_to_tf32 ? kTf32 : kUnsignedBySize[std::countr_zero<std::uint64_t>(bytes_of(map.dtype))];
}

/// The value of a parameter word that is the same in every call.
tile::u64 constant_value(const gpu::Word& word, const lower::Pipeline& pipeline, const ir::Graph& graph,
                         int device) {
  using enum gpu::Word::Kind;
  if (word.kind == bad_index || word.kind == bad_end)
    return fault_tag(target::name_of_index(word.buffer, pipeline, graph), word.kind == bad_end, word.value);
  if (word.kind != fault) return word.value;
  const DeviceScope scope(device, DeviceScope::Context::primary);
  return fault_address();
}

void encode(void* encoded, const gpu::TensorMapPlan& map, std::byte* base) {
  constexpr int kPromoteTo128Bytes = 2;
  constexpr int kPromoteTo256Bytes = 3;
  std::uint64_t extents[tile::kMaxTmaRank];
  std::uint64_t strides[tile::kMaxTmaRank];
  unsigned box[tile::kMaxTmaRank];
  unsigned steps[tile::kMaxTmaRank];
  for (int dimension = 0; dimension < map.rank; ++dimension) {
    extents[dimension] = map.extents[dimension];
    strides[dimension] = map.stride_bytes[dimension];
    box[dimension] = dimension < 2 ? map.box[dimension] : 1;
    steps[dimension] = 1;
  }
  const std::uint64_t line_bytes = map.box[0] * bytes_of(map.dtype);
  const int swizzle = std::countr_zero(line_bytes / 16);
  // Where lines straddle those of the cache, fetching pairs of them costs up to a tenth of the time.
  const bool fetches_pairs = line_bytes == tile::kLineBytes && strides[1] % tile::kLineBytes == 0;
  check(driver().encode_tensor_map(encoded, tensor_map_type(map), map.rank, base + map.offset_bytes, extents,
                                   strides + 1, box, steps, 0, swizzle,
                                   fetches_pairs ? kPromoteTo256Bytes : kPromoteTo128Bytes, 0),
        "describe a tensor to TMA");
}

}  // namespace

Launcher::Launcher(const gpu::JoinedLaunches& kernel, const lower::Pipeline& pipeline, const ir::Graph& graph,
                   int device, bool overlaps)
    : pipeline_(&pipeline), overlaps_(overlaps) {
  for (const gpu::Launch* sibling : kernel.siblings) {
    add_parameter(*sibling, graph, device);
    blocks_ += sibling->blocks();
  }
  if (kernel.prologue != nullptr) add_parameter(*kernel.prologue, graph, device);

  const gpu::Launch& first = *kernel.siblings.front();
  const std::string source = gpu::source_of(kernel);
  kernel_ = load_kernel(device, source, gpu::kernel_name(kernel), shared_bytes_);
  if (first.fold_blocks > 0)
    fold_kernel_ = load_kernel(device, source, gpu::kFoldKernelName, kFoldSharedBytes);
  for (const gpu::FoldPlan& plan : first.folds) folds_.push_back(plan.fold);
}

void Launcher::add_parameter(const gpu::Launch& launch, const ir::Graph& graph, int device) {
  shared_bytes_ = std::max(shared_bytes_, launch.shared_bytes);
  const tile::ParamsLayout layout = launch.tables.layout();
  launches_.push_back({&launch, parameters_.size()});
  parameters_.resize(parameters_.size() + ceil_div(layout.bytes, sizeof(tile::TensorMap)));
  auto* const bytes = reinterpret_cast<std::byte*>(&parameters_[launches_.back().start]);
  tile::Grid grid = launch.grid;
  grid.first_block = blocks_;
  std::memcpy(bytes, &grid, sizeof grid);
  std::copy(launch.tables.digits.begin(), launch.tables.digits.end(),
            reinterpret_cast<tile::FastDigit*>(bytes + layout.digits));
  auto* slot = reinterpret_cast<tile::u64*>(bytes + layout.words);
  for (const gpu::Word& word : launch.tables.words) *slot++ = constant_value(word, *pipeline_, graph, device);
}

tile::u64 Launcher::word_value(const gpu::Word& word, const target::Arguments& arguments) const {
  if (word.kind == gpu::Word::Kind::address) {
    return reinterpret_cast<std::uintptr_t>(target::address_of(word.buffer, *pipeline_, arguments)) +
           word.value;
  }
  tile::u64 bits = 0;
  store_element(&bits, {.real = word.scale.value(arguments.scalars)}, DType::f64, word.dtype);
  return bits;
}

void Launcher::bind(const gpu::Tables& tables, std::byte* bytes, const target::Arguments& arguments) const {
  const tile::ParamsLayout layout = tables.layout();
  for (std::size_t slot = 0; slot < tables.words.size(); ++slot) {
    const gpu::Word& word = tables.words[slot];
    if (word.kind != gpu::Word::Kind::address && word.kind != gpu::Word::Kind::scalar) continue;
    const tile::u64 value = word_value(word, arguments);
    std::memcpy(bytes + layout.words + slot * sizeof value, &value, sizeof value);
  }
  for (std::size_t slot = 0; slot < tables.maps.size(); ++slot) {
    const gpu::TensorMapPlan& map = tables.maps[slot];
    auto* const encoded = reinterpret_cast<tile::TensorMap*>(bytes + layout.maps) + slot;
    if (slot > 0 && map == tables.maps[slot - 1]) {
      encoded[0] = encoded[-1];
    } else {
      encode(encoded, map, target::address_of(map.buffer, *pipeline_, arguments));
    }
  }
}

void Launcher::run(const target::Arguments& arguments) const {
  // The driver copies the parameters during the launch, so each thread needs only one set.
  thread_local std::vector<tile::TensorMap> parameters;
  thread_local std::vector<void*> addresses;
  parameters = parameters_;
  addresses.clear();
  for (const auto& [launch, start] : launches_) {
    addresses.push_back(&parameters[start]);
    bind(launch->tables, reinterpret_cast<std::byte*>(&parameters[start]), arguments);
  }

  const gpu::Launch& first = *launches_.front().launch;
  start(kernel_,
        {{blocks_, 1, 1},
         {static_cast<unsigned>(first.threads), 1, 1},
         static_cast<unsigned>(shared_bytes_),
         arguments.stream},
        first.shape.split == tile::Split::cluster ? first.cluster_blocks() : 1, !first.needs_idle_gpu,
        addresses.data());
  if (fold_kernel_ == nullptr) return;
  void* with_folds[] = {addresses.front(), const_cast<tile::FoldParams*>(folds_.data())};
  start(fold_kernel_,
        {{static_cast<unsigned>(first.fold_blocks), 1, 1},
         {tile::kFoldThreads, 1, 1},
         kFoldSharedBytes,
         arguments.stream},
        1, true, with_folds);
}

void Launcher::start(Handle function, LaunchConfig config, int cluster, bool may_start_early,
                     void** parameters) const {
  constexpr int kMayStartEarly = 6;
  constexpr int kClusterShape = 4;
  constexpr int kClusterPolicy = 5;
  // By default, clusters of four double up on some SMs and leave others idle.
  constexpr int kBalanceLoad = 2;
  // Every chip that has clusters overlaps its launches.
  const LaunchAttribute attributes[] = {
      {kMayStartEarly, {1}}, {kClusterShape, {cluster, 1, 1}}, {kClusterPolicy, {kBalanceLoad}}};
  config.attributes = attributes;
  config.attribute_count = cluster > 1 ? 3 : overlaps_ && may_start_early ? 1 : 0;
  check(driver().launch(&config, function, parameters, nullptr), "launch a kernel");
}

}  // namespace fusemm::cuda
