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

/// Of a word that no call changes.
tile::u64 lasting_value(const gpu::Word& word, const ir::Graph& graph, int device) {
  using enum gpu::Word::Kind;
  if (word.kind == bad_index || word.kind == bad_end)
    return fault_tag(target::name_of_index(word.buffer, graph), word.kind == bad_end, word.value);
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
  check(driver().encode_tensor_map(
            encoded, tensor_map_type(map), map.rank, base + map.offset_bytes, extents, strides + 1, box,
            steps, 0, swizzle, line_bytes == tile::kLineBytes ? kPromoteTo256Bytes : kPromoteTo128Bytes, 0),
        "describe a tensor to TMA");
}

}  // namespace

Launcher::Launcher(const gpu::Launch& launch, const lower::Pipeline& pipeline, const ir::Graph& graph,
                   int device, bool overlaps)
    : launch_(&launch), pipeline_(&pipeline), overlaps_(overlaps) {
  const std::string source = gpu::source_of(launch);
  kernel_ = load_kernel(device, source, gpu::kernel_name(launch), launch.shared_bytes);
  if (!launch.folds.empty())
    fold_kernel_ = load_kernel(device, source, gpu::kFoldKernelName, kFoldSharedBytes);
  for (const gpu::FoldPlan& plan : launch.folds) folds_.push_back(plan.fold);

  const tile::ParamsLayout layout = launch.tables.layout();
  parameters_.resize(ceil_div(layout.bytes, sizeof(tile::TensorMap)));
  auto* const bytes = reinterpret_cast<std::byte*>(parameters_.data());
  std::memcpy(bytes, &launch.grid, sizeof launch.grid);
  std::copy(launch.tables.digits.begin(), launch.tables.digits.end(),
            reinterpret_cast<tile::FastDigit*>(bytes + layout.digits));
  auto* slot = reinterpret_cast<tile::u64*>(bytes + layout.words);
  for (const gpu::Word& word : launch.tables.words) *slot++ = lasting_value(word, graph, device);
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

void Launcher::run(const target::Arguments& arguments) const {
  // The driver copies the parameters during the launch, so each thread needs only one set.
  thread_local std::vector<tile::TensorMap> parameters;
  parameters = parameters_;
  const gpu::Tables& tables = launch_->tables;
  const tile::ParamsLayout layout = tables.layout();
  auto* const bytes = reinterpret_cast<std::byte*>(parameters.data());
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

  void* addresses[] = {bytes, const_cast<tile::FoldParams*>(folds_.data())};
  start(kernel_, launch_->blocks(), launch_->threads, launch_->shared_bytes, addresses, arguments.stream);
  if (fold_kernel_ == nullptr) return;
  start(fold_kernel_, launch_->fold_blocks, tile::kFoldThreads, kFoldSharedBytes, addresses,
        arguments.stream);
}

void Launcher::start(Handle function, int blocks, int threads, int shared_bytes, void** parameters,
                     Handle stream) const {
  static constexpr LaunchAttribute kMayStartEarly{6, {1}};
  LaunchConfig config{.shared_bytes = static_cast<unsigned>(shared_bytes),
                      .stream = stream,
                      .attributes = &kMayStartEarly,
                      .attribute_count = overlaps_ ? 1U : 0U};
  config.grid[0] = blocks;
  config.block[0] = threads;
  check(driver().launch(&config, function, parameters, nullptr), "launch a kernel");
}

}  // namespace fusemm::cuda
