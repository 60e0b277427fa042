#pragma once

#include <set>
#include <string>

namespace fusemm::quantization {

/// As io::find_loss(), for saving quantized tensors of these names over the file.
std::string find_quantized_loss(const std::string& path, const std::set<std::string>& names);

}  // namespace fusemm::quantization
