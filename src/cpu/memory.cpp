#include "cpu/memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <new>

#include "lower/step.hpp"

namespace fusemm::cpu {
namespace {

constexpr std::int64_t kHugePage = 2 << 20;

}  // namespace

void prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] std::int64_t bytes) {
#ifdef MADV_HUGEPAGE
  auto room = static_cast<std::size_t>(bytes);
  if (std::align(kHugePage, kHugePage, start, room) != nullptr) {
    madvise(start, room / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

std::shared_ptr<void> allocate(std::int64_t bytes) {
  // On huge pages a packed block is contiguous in physical memory too, so it covers the L2 cache evenly.
  const std::int64_t alignment = bytes >= kHugePage / 8 ? kHugePage : lower::kWorkspaceAlignment;
  const std::int64_t size = round_up(std::max<std::int64_t>(bytes, 1), alignment);
  void* const memory = std::aligned_alloc(alignment, size);
  if (memory == nullptr) throw std::bad_alloc();
  prefer_huge_pages(memory, size);
  return {memory, [](void* address) { std::free(address); }};
}

std::byte* thread_memory(std::int64_t bytes) {
  thread_local struct {
    std::shared_ptr<void> memory;
    std::int64_t bytes = 0;
  } block;
  if (bytes > block.bytes) {
    const std::int64_t grown = std::max(bytes, block.bytes + block.bytes / 2);
    block = {allocate(grown), grown};
  }
  return static_cast<std::byte*>(block.memory.get());
}

}  // namespace fusemm::cpu
