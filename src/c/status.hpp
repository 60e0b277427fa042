// From C++ errors to the statuses of the C interface.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "fusemm/fusemm.h"

namespace fusemm::c {

/// For the exception that is being handled. It also sets this thread's last error.
fusemm_status status_of_exception();

template <class Work>
fusemm_status guarded(Work work) {
  try {
    work();
    return FUSEMM_OK;
  } catch (const std::exception&) {
    return status_of_exception();
  }
}

template <class T>
T* required(T* pointer, std::string_view name) {
  if (pointer == nullptr) throw InvalidArgument(text("{} is NULL", name));
  return pointer;
}

/// NULL stands for no items.
template <class T>
std::span<T> required_items(T* items, std::size_t count, std::string_view name) {
  return {count == 0 ? items : required(items, name), count};
}

/// Sets `*handle` to what `make` gives, or to NULL if that fails.
template <class Handle, class Make>
fusemm_status create(Handle** handle, std::string_view name, Make make) {
  return guarded([&] {
    *required(handle, name) = nullptr;
    *handle = make();
  });
}

}  // namespace fusemm::c
