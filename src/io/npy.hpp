// NumPy's .npy files.
#pragma once

#include <string>

#include "core/new_file.hpp"
#include "io/array.hpp"

namespace fusemm::io {

/// Takes versions 1 to 3, either byte order and either axis order. Throws an InvalidArgument that names the
/// file when it is cut short, inconsistent or of a type that we lack.
Array read_npy(const std::string& path);

/// Whether the file begins as a .npy does.
bool is_npy(const std::string& path);

/// Throws InvalidArgument for a type that NumPy lacks.
void check_npy_type(DType dtype);

/// Of a row-major host tensor.
void write_npy(NewFile& file, const TensorView& tensor);

}  // namespace fusemm::io
