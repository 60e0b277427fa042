#include "gpu/cuda/fault.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "gpu/cuda/device.hpp"
#include "gpu/tile/lookup.hpp"
#include "target/indices.hpp"

namespace fusemm::cuda {
namespace {

/// A tag has the extent in its low bits, and its subject's number above them.
constexpr int kExtentBits = 48;
constexpr std::size_t kMostSubjects = (1 << (64 - kExtentBits)) - 1;
constexpr std::size_t kPageBytes = 65'536;

struct alignas(kPageBytes) FaultPage {
  tile::FaultRecord record;
};

struct Subjects {
  std::mutex mutex;
  /// A tensor's name, and whether it holds ends. The first two entries serve once the table is full.
  std::vector<std::pair<std::string, bool>> known{{"a tensor", false}, {"a tensor", true}};
};

/// Never freed, since kernels and exit handlers outlive static objects.
FaultPage* fault_page = nullptr;
Subjects& fault_subjects() {
  static auto* const subjects = new Subjects;
  return *subjects;
}

}  // namespace

std::uint64_t fault_address() {
  static const std::uint64_t address = [] {
    constexpr unsigned kPortableAndMapped = 3;
    const RelaxedCapture relaxed;
    auto* const page = new FaultPage;
    std::uint64_t mapped = 0;
    check(driver().register_host(page, sizeof *page, kPortableAndMapped), "map the page for faults");
    check(driver().mapped_address(&mapped, page, 0), "map the page for faults");
    fault_page = page;
    std::atexit([] {
      if (const std::string fault = describe_fault(); !fault.empty())
        std::fprintf(stderr, "fusemm: %s\n", fault.c_str());
    });
    return mapped;
  }();
  return address;
}

std::uint64_t fault_tag(const std::string& name, bool is_end, std::int64_t extent) {
  auto& [mutex, known] = fault_subjects();
  const std::lock_guard lock(mutex);
  std::uint64_t number = std::ranges::find(known, std::pair(name, is_end)) - known.begin();
  if (number == kMostSubjects) number = is_end ? 1 : 0;
  if (number == known.size()) known.emplace_back(name, is_end);
  return (number + 1) << kExtentBits | std::min(extent, (std::int64_t{1} << kExtentBits) - 1);
}

std::string describe_fault() {
  if (fault_page == nullptr || fault_page->record.tag == 0) return "";
  const auto [value, tag] = fault_page->record;
  auto& [mutex, known] = fault_subjects();
  const std::lock_guard lock(mutex);
  const auto& [name, is_end] = known.at((tag >> kExtentBits) - 1);
  const auto extent = static_cast<std::int64_t>(tag & ((std::uint64_t{1} << kExtentBits) - 1));
  return "a kernel stopped because " +
         (is_end ? target::describe_bad_end : target::describe_bad_index)(name, value, extent);
}

}  // namespace fusemm::cuda
