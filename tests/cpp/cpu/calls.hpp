// Programs in the text form, run on the CPU back end.
#pragma once

#include "cpu/backend.hpp"
#include "support/call.hpp"
#include "support/text_graph.hpp"

namespace fusemm::cpu {

using test::graph_of;

inline void run(const target::Kernel& kernel, test::Call& call, void* workspace = nullptr) {
  kernel.run({test::addresses_of(call.arguments), call.scalars, test::addresses_of(call.results), workspace});
}

}  // namespace fusemm::cpu
