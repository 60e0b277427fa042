#include <algorithm>

#include "gpu/plan/main_loop.hpp"

namespace fusemm::gpu {

extern const MainLoop kWgmmaLoop;
extern const MainLoop kMmaLoop;
extern const MainLoop kGemvLoop;
extern const MainLoop kSimtLoop;

std::span<const MainLoop* const> main_loops() {
  static constexpr const MainLoop* kLoops[] = {&kWgmmaLoop, &kMmaLoop, &kGemvLoop, &kSimtLoop};
  return kLoops;
}

const MainLoop& main_loop(Mainloop choice) {
  const auto found = std::ranges::find(main_loops(), std::optional(choice), &MainLoop::choice);
  require(found != main_loops().end(), "{} is the CPU's main loop", to_string(choice));
  return **found;
}

}  // namespace fusemm::gpu
