#include "native_work.hpp"

#include <unistd.h>

#include "fusemm/error.hpp"
#include "gpu/cuda/memory.hpp"
#include "gpu/cuda/reclaim.hpp"

namespace fusemm::python {
namespace {

/// What a handler raises stays pending in this thread, until Interrupted has come back to Python.
int run_signal_handlers() {
  const bool is_main_thread = gettid() == getpid();
  if (!is_main_thread) return 0;
  const nb::gil_scoped_acquire held;
  return PyErr_CheckSignals();
}

void keep_pending_exception(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Interrupted&) {
    if (PyErr_Occurred() == nullptr) PyErr_SetNone(PyExc_KeyboardInterrupt);
  }
}

}  // namespace

// OpenMP has a count for each thread, and PyTorch sets that of a new thread only when it is asked for it.
int pytorch_threads() {
  static const nb::handle torch = interned("torch");
  static nb::handle get_num_threads;
  if (!get_num_threads.is_valid()) {
    const nb::handle module = PyDict_GetItem(PyImport_GetModuleDict(), torch.ptr());
    if (!module.is_valid() || !nb::hasattr(module, "get_num_threads")) return 0;
    get_num_threads = nb::getattr(module, "get_num_threads").release();
  }
  return nb::cast<int>(call(get_num_threads));
}

std::shared_ptr<void> owned_by(nb::handle owner, void* address) {
  return {address, [kept = owner.inc_ref()](void* /*address*/) {
            if (!nb::is_alive()) return;
            const nb::gil_scoped_acquire held;
            kept.dec_ref();
          }};
}

void bind_native_work(nb::module_& module) {
  set_interrupt_check(&run_signal_handlers);
  nb::register_exception_translator(&keep_pending_exception);
  module.def("wait_for_default_stream",
             [](int gpu) { without_gil([&] { cuda::synchronize(gpu, nullptr); }); });
  module.def("keep_if_captured", [](nb::handle memory, int gpu, nb::handle stream) {
    cuda::keep_if_captured(owned_by(memory), gpu, to_stream(stream));
  });
}

}  // namespace fusemm::python
