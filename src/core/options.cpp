#include "fusemm/options.hpp"

#include <vector>

#include "core/config_fields.hpp"
#include "core/text.hpp"

namespace fusemm {
namespace {

constexpr std::array<std::string_view, 4> kPrecisions = {"strict", "tf32", "split", "fp8"};
constexpr std::array<std::string_view, 4> kStrategies = {"auto", "autotune", "naive", "residue_first"};
constexpr std::array<std::string_view, 2> kBackends = {"auto", "model"};
constexpr std::array<std::string_view, 5> kMainloops = {"wgmma", "mma", "simt", "gemv", "simd"};

std::string spell(Mainloop mainloop) { return std::string(to_string(mainloop)); }
std::string spell(int number) { return std::to_string(number); }
std::string spell(bool flag) { return flag ? "yes" : "no"; }

template <std::size_t kCount>
std::string spell(const std::array<int, kCount>& sizes) {
  return join(sizes, "x");
}

}  // namespace

std::string_view to_string(Precision precision) { return kPrecisions.at(static_cast<int>(precision)); }
std::string_view to_string(Strategy strategy) { return kStrategies.at(static_cast<int>(strategy)); }
std::string_view to_string(Backend backend) { return kBackends.at(static_cast<int>(backend)); }
std::string_view to_string(Mainloop mainloop) { return kMainloops.at(static_cast<int>(mainloop)); }

std::string to_string(const Tiling& tiling) {
  return text("shape={} cores={} core={} base={} steps={} depths={} l0_buffers={} order={} bias={}",
              join(tiling.shape, "x"), tiling.used_cores, join(tiling.core_shape, "x"),
              join(tiling.base_shape, "x"), join(tiling.steps, ","), join(tiling.depths, ","),
              join(tiling.l0_buffers, ","), tiling.order == TilingOrder::m_first ? "m_first" : "n_first",
              tiling.bias ? "yes" : "no");
}

std::string to_string(const Config& config) {
  std::vector<std::string> fields;
  for_each_config_field([&](std::string_view name, auto member) {
    if (const auto& field = config.*member) fields.push_back(text("{}={}", name, spell(*field)));
  });
  if (config.tiling) fields.push_back(to_string(*config.tiling));
  return join(fields, " ");
}

Precision parse_precision(std::string_view name) {
  return static_cast<Precision>(find_name("precision", name, kPrecisions));
}

Strategy parse_strategy(std::string_view name) {
  return static_cast<Strategy>(find_name("strategy", name, kStrategies));
}

Backend parse_backend(std::string_view name) {
  return static_cast<Backend>(find_name("backend", name, kBackends));
}

Mainloop parse_mainloop(std::string_view name) {
  return static_cast<Mainloop>(find_name("mainloop", name, kMainloops));
}

}  // namespace fusemm
