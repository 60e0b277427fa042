#include "gpu/model/fix_up.hpp"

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

}  // namespace fusemm::model
