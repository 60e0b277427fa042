// Reads indices and the ends of groups, and stops the kernel at a bad one.
#pragma once

#include "gpu/device/port.cuh"
#include "gpu/tile/lookup.hpp"

namespace fusemm::device {

/// Writes a tile::FaultRecord and traps. The host makes the message, because printf or assert anywhere in a
/// kernel makes ptxas serialize every wgmma. It is not inlined, because ptxas might then deny the consumers
/// their registers.
inline __noinline__ void stop_kernel(u64 record, i64 value, u64 tag) {
  asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};\nfence.sc.sys;\ntrap;" ::"l"(record), "l"(value),
               "l"(tag));
}

template <class Spec, tile::LookupRef kLookup>
struct IndexReader {
  using Params = typename Spec::Params;
  using Index = typename Spec::Index;
  using Entry = Either<kLookup.index_bytes == 4, i32, i64>;

  static constexpr tile::LookupRef ref() { return kLookup; }

  static FUSEMM_INLINE const Entry* entries(const Params& params) {
    return global_at<Entry>(params, kLookup.index.slot);
  }

  static FUSEMM_INLINE const Entry* entry(const Params& params, int batch, Index row, Index column) {
    return entries(params) + ref().index.offset(params.digits, batch, row, column);
  }

  /// The entry, wrapped and checked. It is negative only for LookupKind::winner, where the element is not to
  /// be stored.
  static FUSEMM_INLINE Index place(const Params& params, Entry value) {
    if constexpr (kLookup.kind == tile::LookupKind::winner) return value;
    const u64 extent = params.words[ref().extent_slot()];
    const i64 wrapped = ref().wrapped(value, extent);
    if (static_cast<u64>(wrapped) >= extent) fail(params, value);
    return wrapped;
  }

  static FUSEMM_INLINE i64 offset(const Params& params, Index place) {
    return ref().places.offset(params.digits, place);
  }

  /// What the index adds to the offset of one element, which exists. 0 if there is no index.
  static FUSEMM_INLINE i64 offset(const Params& params, int batch, Index row, Index column) {
    if constexpr (kLookup.exists()) return offset(params, place(params, *entry(params, batch, row, column)));
    return 0;
  }

  static FUSEMM_INLINE void fail(const Params& params, i64 value) {
    stop_kernel(params.words[ref().fault_slot()], value, params.words[ref().tag_slot()]);
  }
};

}  // namespace fusemm::device
