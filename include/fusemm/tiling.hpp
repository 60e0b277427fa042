// How an Ascend NPU's cube cores share out a product.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "fusemm/tensor.hpp"

#pragma GCC visibility push(default)
namespace fusemm {

/// The axis along which a core moves from one base block of the result to the next.
enum class TilingOrder : std::uint8_t { m_first, n_first };

/// The fields of the vendor's TCubeTiling. Shapes are (m, n, k).
struct Tiling {
  std::array<std::int64_t, 3> shape{};
  std::int64_t used_cores = 0;
  std::array<std::int64_t, 3> core_shape{};
  std::array<std::int64_t, 3> base_shape{};  ///< Of one multiply.
  std::array<std::int64_t, 4> steps{};       ///< Base blocks in one load to L1: along m, n, A's k and B's k.
  std::array<std::int64_t, 2> depths{};      ///< Base blocks of A and of B that L1 holds.
  std::array<std::int64_t, 3> l0_buffers{};  ///< In L0A, L0B and L0C: 1 or 2.
  TilingOrder order = TilingOrder::m_first;
  bool bias = false;

  friend bool operator==(const Tiling&, const Tiling&) = default;
};

struct TilingOptions {
  std::optional<std::int64_t> cores;  ///< The most to use. Unset: all.
  DType dtype = DType::f16;           ///< Of the operands: f16, bf16, f32 or i8.
  bool trans_a = false;               ///< A is stored as [k, m].
  bool trans_b = false;               ///< B is stored as [n, k].
  bool bias = false;
  /// The most to use of each buffer. Unset: all.
  std::optional<std::int64_t> l1_bytes;
  std::optional<std::int64_t> l0a_bytes;
  std::optional<std::int64_t> l0b_bytes;
  std::optional<std::int64_t> l0c_bytes;
  std::optional<std::array<std::int64_t, 3>> base_shape;
};

/// For "ascend910b1" to "ascend910b4". If a buffer overflows, throws an InvalidArgument that names it.
Tiling tiling(std::int64_t m, std::int64_t n, std::int64_t k, std::string_view platform,
              const TilingOptions& options = {});

/// An object of integers under the vendor's field names.
std::string to_json(const Tiling& tiling);
/// The reverse. Fields of other names are ignored.
Tiling parse_tiling(std::string_view json);
/// As in "cores=24 core=128x1280x64 base=128x256x64 ...".
std::string to_string(const Tiling& tiling);

}  // namespace fusemm
#pragma GCC visibility pop
