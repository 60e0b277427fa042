#include "c/status.hpp"

#include <array>

namespace fusemm::c {
namespace {

thread_local std::array<char, 4096> last_error{};

/// Allocates nothing, since memory may be what ran out.
fusemm_status fail_with(fusemm_status status, const std::exception& error) {
  last_error[std::string_view(error.what()).copy(last_error.data(), last_error.size() - 1)] = '\0';
  return status;
}

}  // namespace

fusemm_status status_of_exception() {
  try {
    throw;
  } catch (const InvalidArgument& error) {
    return fail_with(FUSEMM_INVALID_ARGUMENT, error);
  } catch (const Unsupported& error) {
    return fail_with(FUSEMM_UNSUPPORTED, error);
  } catch (const Interrupted& error) {
    return fail_with(FUSEMM_INTERRUPTED, error);
  } catch (const std::exception& error) {
    return fail_with(FUSEMM_FAILED, error);
  }
}

// Inside a namespace, definitions do not take their visibility from the header.
#pragma GCC visibility push(default)
extern "C" {

const char* fusemm_last_error(void) { return last_error.data(); }

void fusemm_set_interrupt_check(int (*check)(void)) { set_interrupt_check(check); }

}  // extern "C"
#pragma GCC visibility pop

}  // namespace fusemm::c
