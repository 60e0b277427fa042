#pragma once

#include "fusemm/options.hpp"

namespace fusemm {

/// Calls visit(name, pointer to member) for each field of Config but the tiling.
template <class Visit>
void for_each_config_field(Visit visit) {
  visit("mainloop", &Config::mainloop);
  visit("tile", &Config::tile);
  visit("warps", &Config::warps);
  visit("stages", &Config::stages);
  visit("epilogue_stages", &Config::epilogue_stages);
  visit("cluster", &Config::cluster);
  visit("swizzle", &Config::swizzle);
  visit("split_k", &Config::split_k);
  visit("stream_k", &Config::stream_k);
  visit("pingpong", &Config::pingpong);
  visit("swap_operands", &Config::swap_operands);
  visit("pack_a", &Config::pack_a);
  visit("pack_b", &Config::pack_b);
  visit("skew", &Config::skew);
  visit("split_in_cluster", &Config::split_in_cluster);
}

/// `config`, but for the fields that `pinned` sets.
inline Config overridden(Config config, const Config& pinned) {
  for_each_config_field([&](std::string_view, auto member) {
    if (pinned.*member) config.*member = pinned.*member;
  });
  return config;
}

}  // namespace fusemm
