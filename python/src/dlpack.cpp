#include "dlpack.hpp"

#include <cstdint>

#include "api/dlpack.hpp"
#include "core/naming.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"

namespace fusemm::python {
namespace {

// What we read of DLPack's ABI, major version 1, which the installed header may be too old for.

struct DlVersion {
  std::uint32_t major;
  std::uint32_t minor;
};

struct DlVersionedTensor {
  DlVersion version;
  void* manager;
  void* deleter;
  std::uint64_t flags;
  DLTensor tensor;
};

struct DlExchangeApi {
  DlVersion version;
  const DlExchangeApi* older;
  void* allocate;
  void* managed_from_object;
  void* managed_to_object;
  int (*view_of_object)(void* object, DLTensor* view);  ///< May be null.
};

constexpr std::uint32_t kMajorVersion = 1;
constexpr std::uint64_t kReadOnly = 0b01;
constexpr std::uint64_t kCopied = 0b10;

std::string spell(nb::handle label) { return nb::str(label).c_str(); }

TensorView view_of(const DLTensor& tensor, nb::handle label) {
  return naming([&] { return spell(label) + " "; }, [&] { return api::view_of(tensor); });
}

template <class T>
const T* contents(nb::handle capsule, const char* name) {
  if (PyCapsule_IsValid(capsule.ptr(), name) == 0) return nullptr;
  return static_cast<const T*>(PyCapsule_GetPointer(capsule.ptr(), name));
}

const DlExchangeApi* exchange_api_of(nb::handle type) {
  static const nb::handle name = interned("__dlpack_c_exchange_api__");
  const auto* api = contents<DlExchangeApi>(nb::getattr(type, name, nb::none()), "dlpack_exchange_api");
  while (api != nullptr && api->version.major != kMajorVersion) api = api->older;
  return api != nullptr && api->view_of_object != nullptr ? api : nullptr;
}

TensorView exchange(const DlExchangeApi& api, nb::handle tensor, nb::handle label) {
  DLTensor view{};
  if (api.view_of_object(tensor.ptr(), &view) == 0) return view_of(view, label);
  const nb::python_error error;
  const std::string reason = spell(error.value());
  throw Unsupported(
      text("{} is not plain strided memory: {}", spell(label), reason.substr(0, reason.find('\n'))));
}

}  // namespace

bool can_exchange(nb::handle type) { return exchange_api_of(type) != nullptr; }

Exchange::Exchange(nb::handle type) {
  if (const DlExchangeApi* api = exchange_api_of(type)) view_of_object_ = api->view_of_object;
}

std::optional<TensorView> Exchange::try_view(nb::handle tensor) const {
  DLTensor view{};
  if (view_of_object_ == nullptr || view_of_object_(tensor.ptr(), &view) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  try {
    return api::view_of(view);
  } catch (const Error&) {
    return std::nullopt;
  }
}

// A capsule is only borrowed, never marked as used, so it stays the one that frees the tensor.
Imported import_tensor(nb::handle exported, nb::handle label) {
  if (const auto* versioned = contents<DlVersionedTensor>(exported, "dltensor_versioned")) {
    if (versioned->version.major == kMajorVersion) {
      return {view_of(versioned->tensor, label), (versioned->flags & kReadOnly) != 0,
              (versioned->flags & kCopied) != 0};
    }
  } else if (const auto* tensor = contents<DLTensor>(exported, "dltensor")) {
    return {view_of(*tensor, label)};
  } else if (const DlExchangeApi* api = exchange_api_of(exported.type())) {
    return {exchange(*api, exported, label)};
  }
  throw Unsupported(
      text("{} was not exported as DLPack of version {} or older", spell(label), kMajorVersion));
}

}  // namespace fusemm::python
