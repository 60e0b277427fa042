// The in-memory caches that a call goes through.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "api/small_vector.hpp"
#include "core/quantized_form.hpp"
#include "fusemm/tensor.hpp"

namespace fusemm::api {

/// Numbers that identify an entry. One of usual size needs no allocation.
class Key {
 public:
  void add(std::int64_t number) { numbers_.push_back(number); }
  void add(Device device) {
    add(static_cast<std::int64_t>(device.kind));
    add(device.index);
  }
  void add(std::string_view letters) {
    add(static_cast<std::int64_t>(letters.size()));
    for (const char letter : letters) add(letter);
  }
  void add(const Dims& dims) {
    add(dims.size());
    for (const std::int64_t number : dims) add(number);
  }
  void add(const QuantizedForm& form) {
    add(static_cast<std::int64_t>(form.type));
    add(form.shape);
    add(static_cast<std::int64_t>(form.block.kind));
    add(form.block.rows);
    add(form.block.columns);
    add(static_cast<std::int64_t>(form.scale_type));
    add((form.has_zero_points ? 1 : 0) | (form.has_wide_zero_points ? 2 : 0) |
        (form.has_column_order ? 4 : 0) | (form.transposed ? 8 : 0));
  }

  [[nodiscard]] std::string_view bytes() const {
    return {reinterpret_cast<const char*>(numbers_.span().data()), numbers_.span().size_bytes()};
  }

 private:
  SmallVector<std::int64_t, 128> numbers_;
};

/// Cache, for values of any type.
class UntypedCache {
 public:
  explicit UntypedCache(std::size_t capacity) : capacity_(capacity) {}

  /// Null on a miss.
  std::shared_ptr<const void> find(std::string_view key);
  /// Returns the value that ends up under the key, which is an earlier one if there is any.
  std::shared_ptr<const void> insert(std::string_view key, std::shared_ptr<const void> value);
  /// Does nothing if the key has been evicted.
  void replace(std::string_view key, std::shared_ptr<const void> value);

 private:
  using Entries = std::list<std::pair<std::string, std::shared_ptr<const void>>>;

  std::size_t capacity_;
  Entries entries_;  ///< The most recently used first.
  std::unordered_map<std::string_view, Entries::iterator> index_;
};

/// Keeps the most recently used values, for any number of threads. Values are made and destroyed with no
/// lock held, so a slow one stalls no other thread, and may itself take any lock.
template <class T>
class Cache {
 public:
  explicit Cache(std::size_t capacity) : entries_(capacity) {}

  /// Threads that miss at the same time each call `make`, and all get the first one's value.
  template <class Make>
  std::shared_ptr<const T> get(const Key& key, Make make) const {
    std::shared_ptr<const void> value = entries_.find(key.bytes());
    if (!value) value = entries_.insert(key.bytes(), make());
    return std::static_pointer_cast<const T>(std::move(value));
  }

  void replace(const Key& key, std::shared_ptr<const T> value) const {
    entries_.replace(key.bytes(), std::move(value));
  }

 private:
  mutable UntypedCache entries_;
};

}  // namespace fusemm::api
