#include <algorithm>
#include <array>

#include "commands.hpp"
#include "core/config_text.hpp"
#include "core/words.hpp"
#include "fusemm/options.hpp"
#include "fusemm/tensor.hpp"
#include "namespaces.hpp"
#include "output.hpp"
#include "overwriting.hpp"

namespace fusemm::cli {
namespace {

constexpr std::string_view kMadeBy = "// Made by: fusemm configs";

constexpr std::string_view kCommonDeclarations = R"(
/// The default for `ShapeOf` below. Any template of three ints can take its place.
template <int M, int N, int K>
struct Shape {
  static constexpr int kM = M, kN = N, kK = K;
};

/// Finds the fastest of a kernel's `Count` instantiations for each key, on first use, and remembers it:
///
///     static Tuner<f16::kCount> tuner;
///     tuner.run({m, n, k}, [&](auto id) { kernel<id>(arguments); }, [&] { cudaStreamSynchronize(stream); });
///
/// Tuning runs the kernel many times, so a repeated run must do no harm. An id is skipped if the launch throws
/// or returns false. It is safe to share among threads.
template <int Count>
class Tuner {
 public:
  using Key = std::vector<long long>;

  /// Launches the winner, and returns its id. `wait` returns once all launched work is done.
  template <class Launch, class Wait>
  int run(const Key& key, Launch launch, Wait wait) {
    const int id = winner(key, launch, wait);
    if (!launch_id(id, launch, Ids())) throw std::runtime_error("the tuned config refused a later launch");
    return id;
  }

 private:
  using Ids = std::make_integer_sequence<int, Count>;
  static constexpr int kRounds = 3;
  static constexpr int kLaunchesPerRound = 4;

  template <int Id, class Launch>
  static bool launch_one(Launch& launch) {
    if constexpr (std::is_same_v<decltype(launch(std::integral_constant<int, Id>())), bool>) {
      return launch(std::integral_constant<int, Id>());
    } else {
      launch(std::integral_constant<int, Id>());
      return true;
    }
  }

  template <class Launch, int... Id>
  static bool launch_id(int id, Launch& launch, std::integer_sequence<int, Id...>) {
    static constexpr bool (*kLaunchers[])(Launch&) = {&launch_one<Id, Launch>...};
    return kLaunchers[id](launch);
  }

  /// Negative if the id cannot run.
  template <class Launch, class Wait>
  static double time(int id, Launch& launch, Wait& wait) {
    try {
      wait();
      const auto start = std::chrono::steady_clock::now();
      for (int turn = 0; turn < kLaunchesPerRound; ++turn) {
        if (!launch_id(id, launch, Ids())) return -1;
      }
      wait();
      return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    } catch (const std::exception&) {
      return -1;
    }
  }

  template <class Launch, class Wait>
  int winner(const Key& key, Launch& launch, Wait& wait) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (const auto found = winners_.find(key); found != winners_.end()) return found->second;
    std::vector<double> best(Count, 1e300);
    for (int round = 0; round < kRounds; ++round) {
      for (int id = 0; id < Count; ++id) {
        if (best[id] >= 0) best[id] = std::min(best[id], time(id, launch, wait));
      }
    }
    int fastest = -1;
    for (int id = 0; id < Count; ++id) {
      if (best[id] >= 0 && (fastest < 0 || best[id] < best[fastest])) fastest = id;
    }
    if (fastest < 0) throw std::runtime_error("no config can run this problem");
    return winners_[key] = fastest;
  }

  std::mutex mutex_;
  std::map<Key, int> winners_;
};
)";

struct Listing {
  DType dtype;
  std::vector<Config> configs;
};

template <class Item>
void check_distinct(std::string_view option, const std::vector<Item>& items) {
  for (auto item = items.begin(); item != items.end(); ++item) {
    if (std::find(items.begin(), item, *item) != item)
      throw InvalidArgument(text("{} has {} twice", option, *item));
  }
}

std::vector<Listing> listings_for(const ConfigsRequest& request) {
  check_distinct("--dtype", request.dtypes);
  check_distinct("--swizzle", request.swizzles);
  std::vector<Listing> listings;
  for (const std::string& name : request.dtypes) {
    Listing& listing = listings.emplace_back(Listing{parse_dtype(name)});
    for (const int swizzle : request.swizzles) {
      for (Config config : configs(listing.dtype, request.level)) {
        config.swizzle = swizzle;
        check_config(config);
        listing.configs.push_back(config);
      }
    }
  }
  return listings;
}

std::array<int, 3> warp_shape(const Config& config) {
  std::array<int, 3> shape = *config.tile;
  for (int axis = 0; axis < 3; ++axis) shape[axis] /= (*config.warps)[axis];
  return shape;
}

std::array<int, 3> instruction_shape(DType dtype) { return {16, 8, 256 / bits_of(dtype)}; }

std::string declare(const Listing& listing) {
  std::string source = text(R"(
namespace {} {{

inline constexpr int kCount = {};

template <int Id, template <int, int, int> class ShapeOf = Shape>
struct Config;
)",
                            to_string(listing.dtype), listing.configs.size());
  for (std::size_t id = 0; id < listing.configs.size(); ++id) {
    const Config& config = listing.configs[id];
    source += text(R"(
template <template <int, int, int> class ShapeOf>
struct Config<{0}, ShapeOf> {{
  using Tile = ShapeOf<{1}>;
  using Warp = ShapeOf<{2}>;
  using Instruction = ShapeOf<{3}>;
  static constexpr int kId = {0}, kStages = {4}, kSwizzle = {5};
}};
)",
                   id, join(*config.tile, ", "), join(warp_shape(config), ", "),
                   join(instruction_shape(listing.dtype), ", "), *config.stages, *config.swizzle);
  }
  return source + text("\n}}  // namespace {}\n", to_string(listing.dtype));
}

std::string header_for(const ConfigsRequest& request, const std::vector<Listing>& listings) {
  check_namespace(request.space);
  std::string source = text("{} --dtype {} --level {} --swizzle {}\n// It needs C++17.\n#pragma once\n\n",
                            kMadeBy, join(request.dtypes, ","), request.level, join(request.swizzles, ","));
  for (const char* name :
       {"algorithm", "chrono", "map", "mutex", "stdexcept", "type_traits", "utility", "vector"}) {
    source += text("#include <{}>\n", name);
  }
  source += text("\nnamespace {} {{\n{}", request.space, kCommonDeclarations);
  for (const Listing& listing : listings) source += declare(listing);
  return source + text("\n}}  // namespace {}\n", request.space);
}

}  // namespace

void list_configs(const ConfigsRequest& request) {
  const std::vector<Listing> listings = listings_for(request);
  const TextOutput header(request.header, request.force, {}, "a header of configs",
                          [](std::string_view old) { return old.starts_with(kMadeBy); });
  if (!request.header.empty()) return header.write(header_for(request, listings));
  constexpr std::string_view kRow = "{:5} {:>3}  {:12} {:10} {:12} {:>6} {:>7}\n";
  print(text(kRow, "dtype", "id", "tile", "warp", "instruction", "stages", "swizzle"));
  for (const auto& [dtype, listed] : listings) {
    for (std::size_t id = 0; id < listed.size(); ++id) {
      const Config& config = listed[id];
      print(text(kRow, to_string(dtype), id, join(*config.tile, "x"), join(warp_shape(config), "x"),
                 join(instruction_shape(dtype), "x"), *config.stages, *config.swizzle));
    }
  }
}

}  // namespace fusemm::cli
