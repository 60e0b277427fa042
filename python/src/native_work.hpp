// What the library needs from Python while it works, and what it may hold of Python's.
#pragma once

#include <memory>

#include "bindings.hpp"
#include "cpu/threads.hpp"

namespace fusemm::python {

/// What torch.set_num_threads allows this thread, or 0 if PyTorch has not been imported.
int pytorch_threads();

template <class Work>
auto without_gil(Work work) {
  const nb::gil_scoped_release released;
  return work();
}

/// The same, for work that may run kernels on the CPU.
template <class Work>
auto on_host_threads(Work work) {
  const cpu::ThreadLimit limit(pytorch_threads());
  return without_gil(work);
}

/// Points to `address`, and keeps `owner` alive. Any thread may drop it, with or without the GIL.
std::shared_ptr<void> owned_by(nb::handle owner, void* address = nullptr);

inline void* to_stream(nb::handle number) {
  return reinterpret_cast<void*>(nb::cast<std::uintptr_t>(number));  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace fusemm::python
