#pragma once

#include <stdexcept>

#pragma GCC visibility push(default)
namespace fusemm {

/// The base of everything that fusemm throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The request is wrong. Nothing has been written.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// The request is valid, but this library, device or pinned config cannot do it. Nothing has been written.
class Unsupported : public Error {
 public:
  using Error::Error;
};

/// Compiling or running a kernel failed, or the model back end caught a fault.
class LaunchError : public Error {
 public:
  using Error::Error;
};

/// The interrupt check stopped a call. Nothing has been written, and the call can be made again.
class Interrupted : public Error {
 public:
  using Error::Error;
};

/// Gives anything but 0 to stop the call. It must not throw.
using InterruptCheck = int (*)();

/// While a call tunes, compiles or waits for another that does, its thread calls `check` about 50 times a
/// second. There is one check for the process. Null, the default, is none.
void set_interrupt_check(InterruptCheck check);

}  // namespace fusemm
#pragma GCC visibility pop
