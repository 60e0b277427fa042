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

}  // namespace fusemm::gpu
