#include "api/cache.hpp"

#include <mutex>

#include "core/fork_safe_mutex.hpp"

namespace fusemm::api {
namespace {

ForkSafeMutex cache_mutex;

}  // namespace

std::shared_ptr<const void> UntypedCache::find(std::string_view key) {
  const std::lock_guard lock(cache_mutex);
  if (!entries_.empty() && entries_.front().first == key) return entries_.front().second;
  const auto found = index_.find(key);
  if (found == index_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found->second);
  return found->second->second;
}

std::shared_ptr<const void> UntypedCache::insert(std::string_view key, std::shared_ptr<const void> value) {
  Entries outside;  // Whatever is left in here is destroyed after the lock is released.
  outside.emplace_back(key, std::move(value));

  const std::lock_guard lock(cache_mutex);
  const auto [place, is_new] = index_.try_emplace(outside.front().first, outside.begin());
  std::shared_ptr<const void> kept = place->second->second;
  if (is_new) entries_.splice(entries_.begin(), outside);
  if (entries_.size() > capacity_) {
    index_.erase(entries_.back().first);
    outside.splice(outside.begin(), entries_, std::prev(entries_.end()));
  }
  return kept;
}

void UntypedCache::replace(std::string_view key, std::shared_ptr<const void> value) {
  const std::lock_guard lock(cache_mutex);
  if (const auto found = index_.find(key); found != index_.end()) found->second->second.swap(value);
}

}  // namespace fusemm::api
