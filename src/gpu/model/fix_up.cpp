#include "gpu/model/fix_up.hpp"

#include <algorithm>
#include "core/dtype.hpp"
#include "target/model/dense.hpp"
#include "target/model/fault.hpp"

namespace fusemm::model {

FixUpReplay::FixUpReplay(const Parameters& parameters)
    : shape_(parameters.launch.shape),
      accumulator_(parameters.launch.work->accumulator),
      counters_(parameters.address(parameters.launch.counters_slot)),
      slots_(parameters.address(parameters.launch.partial_sums_slot)) {
  parameters.memory.allow_exchange(*slots_.region);
}

bool FixUpReplay::gather(const HostItem& item, int rank, int warp, std::span<double> accumulators) {
  const std::int64_t size = bytes_of(accumulator_);
  const std::int64_t bytes = size * shape_.accumulators() * tile::kWarpSize;
  const auto slot = [&](int part) {
    return slots_.offset + shape_.fix_up_index(item.first_slot + part, rank, warp) * bytes;
  };

  std::byte* const mine = slots_.region->write(slot(item.part), bytes, kChunkBytes);
  for (std::size_t i = 0; i < accumulators.size(); ++i) {
    store_element(mine + i * size, element_of_sum(accumulators[i], accumulator_), accumulator_, accumulator_);
  }
  if (!arrive_last(item, rank, warp)) return false;

  std::vector<double> theirs(accumulators.size());
  for (int part = 0; part < item.parts; ++part) {
    widen(slots_.region->read(slot(part), bytes, kChunkBytes), accumulator_, std::ssize(accumulators),
          theirs.data(), 1);
    for (std::size_t i = 0; i < accumulators.size(); ++i)
      accumulators[i] = part == 0 ? theirs[i] : accumulated(accumulators[i] + theirs[i], accumulator_);
  }
  return true;
}

bool FixUpReplay::arrive_last(const HostItem& item, int rank, int warp) {
  constexpr std::int64_t kCounterBytes = 8;
  constexpr int kLargestCount = 0xffff;
  require(item.parts <= kLargestCount, "a fix-up's counter cannot reach {}", item.parts);
  const std::int64_t counter = counters_.offset + shape_.fix_up_index(item.tile, rank, warp) * kCounterBytes;
  const int arrivals = ++arrivals_[counter];
  if (arrivals == 1)
    std::memset(counters_.region->write(counter, kCounterBytes, kCounterBytes), 0, kCounterBytes);
  if (arrivals < item.parts) return false;
  arrivals_.erase(counter);
  return true;
}

ClusterSumReplay::ClusterSumReplay(const gpu::Launch& launch)
    : slots_({launch.shape, launch.epilogue_bytes}, launch.cluster_blocks()),
      accumulator_(launch.work->accumulator) {
  require(launch.blocks() == launch.grid.schedule.tiles * slots_.parts &&
              slots_.parts <= tile::ClusterSlots::kMostParts,
          "its clusters do not each have one tile");
  require(slots_.end() <= launch.shared_bytes, "the slots of a cluster's sums end at byte {} of {}",
          slots_.end(), launch.shared_bytes);
}

bool ClusterSumReplay::gather(const HostItem& item, int warp, std::span<double> accumulators) {
  const int owner = slots_.owner(warp);
  // The owner's own part stays in its registers.
  const auto place = [&](int part) {
    return std::pair(owner, part == owner ? -1 - warp : slots_.slot(warp, part));
  };
  require(place(item.part).second + slots_.slot_bytes <= slots_.end(), "a cluster's sums pass their slots");
  require(filled_.try_emplace(place(item.part), accumulators.begin(), accumulators.end()).second,
          "two parts of a cluster's sum share a slot");
  if (item.part + 1 < item.parts) return false;
  std::ranges::copy(filled_.extract(place(owner)).mapped(), accumulators.begin());
  for (int part = 0; part < item.parts; ++part) {
    if (part == owner) continue;
    const std::vector<double> theirs = std::move(filled_.extract(place(part)).mapped());
    for (std::size_t i = 0; i < accumulators.size(); ++i)
      accumulators[i] = accumulated(accumulators[i] + theirs[i], accumulator_);
  }
  return true;
}

}  // namespace fusemm::model
