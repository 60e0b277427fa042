// Host values as C++ expressions.
#pragma once

#include <string>
#include <string_view>

#include "gpu/plan/launch.hpp"

namespace fusemm::gpu {

/// As the device names it in memory.
std::string_view element_type(DType dtype);
std::string_view register_name(DType dtype);

std::string spell(const tile::Shape& shape);
std::string spell(const tile::VectorLoader& loader);
std::string spell(const tile::BoxLoader& loader);
std::string spell(const tile::GatherLoader& loader);
std::string spell(const tile::TableLoader& loader);
std::string spell(const tile::CodedRef& coded);
std::string spell(const tile::LookupRef& lookup);
/// The device's Tensor<element, ref>.
std::string tensor_type(std::string_view element, const tile::TensorRef& ref);

}  // namespace fusemm::gpu
