#include "cache/store.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <thread>

#include "core/files.hpp"
#include "core/new_file.hpp"
#include "fusemm/error.hpp"

namespace fusemm::cache {
namespace {

namespace fs = std::filesystem;

class StoreOnDisk : public testing::Test {
 protected:
  StoreOnDisk() { EXPECT_NE(mkdtemp(top.data()), nullptr); }
  ~StoreOnDisk() override { fs::remove_all(top); }

  [[nodiscard]] DiskStore open(std::int64_t max_bytes = 1 << 30) const { return {top + "/a/b", max_bytes}; }
  [[nodiscard]] std::string path_of(std::string_view key) const { return top + "/a/b/" + digest(key); }
  static void set_age(const std::string& path, int hours) {
    fs::last_write_time(path, fs::file_time_type::clock::now() - std::chrono::hours(hours));
  }

  std::string top = testing::TempDir() + "fusemm-XXXXXX";
};

TEST_F(StoreOnDisk, KeepsAnyBytes) {
  const std::string bytes("\n\0\xff\n", 4);
  EXPECT_FALSE(open().find("key"));
  open().store("key", bytes);
  open().store("", "");
  EXPECT_EQ(open().find("key"), bytes);
  EXPECT_EQ(open().find(""), "");
}

TEST_F(StoreOnDisk, AnyDamageIsAMiss) {
  const DiskStore store = open();
  store.store("key", "some bytes");
  const std::string whole = read_file(path_of("key"));
  const auto is_found_as = [&](const std::string& key, const std::string& contents) {
    NewFile file(path_of(key), S_IRUSR | S_IWUSR);
    file.write(contents);
    file.commit();
    return store.find(key).has_value();
  };
  for (std::size_t at = 0; at < whole.size(); ++at) {
    std::string flipped = whole;
    flipped[at] ^= 1;
    EXPECT_FALSE(is_found_as("key", flipped) || is_found_as("key", whole.substr(0, at))) << at;
  }
  EXPECT_FALSE(is_found_as("key", whole + "x"));
  EXPECT_FALSE(is_found_as("other key", whole));
  EXPECT_TRUE(is_found_as("key", whole));
}

TEST_F(StoreOnDisk, WhatOthersCouldWriteIsAMissAndIsReplaced) {
  const DiskStore store = open();
  store.store("key", "bytes");
  chmod(path_of("key").c_str(), 0666);
  mkfifo(path_of("pipe").c_str(), 0600);
  write_file(top + "/precious", "mine");
  fs::create_symlink(top + "/precious", path_of("link"));
  for (const char* key : {"key", "pipe", "link"}) {
    EXPECT_FALSE(store.find(key));
    store.store(key, "new");
    EXPECT_EQ(store.find(key), "new");
  }
  EXPECT_EQ(read_file(top + "/precious"), "mine");
}

TEST_F(StoreOnDisk, DropsWhatWasUsedLongestAgoAndAbandonedDrafts) {
  const DiskStore store = open(3500);
  int age = 9;
  for (const char* key : {"a", "b", "c"}) {
    store.store(key, std::string(1000, 'x'));
    set_age(path_of(key), age--);
  }
  const std::string draft = store.folder() + "/" + std::string(NewFile::kDraftPrefix);
  for (const char* name : {"old", "new"}) write_file(draft + name, "half");
  set_age(draft + "old", 2);
  EXPECT_TRUE(store.find("a"));
  store.store("d", std::string(1000, 'x'));
  EXPECT_TRUE(store.find("a") && !store.find("b") && store.find("c") && store.find("d"));
  EXPECT_TRUE(!fs::exists(draft + "old") && fs::exists(draft + "new"));
}

TEST_F(StoreOnDisk, ABatchIsStoredWholeOrNotAtAll) {
  fs::create_directories(path_of("blocked"));
  EXPECT_THROW(open().store_all({{"key", "bytes"}, {"blocked", "bytes"}}), Error);
  EXPECT_EQ(std::distance(fs::directory_iterator(open().folder()), {}), 1);
}

TEST_F(StoreOnDisk, AKilledWriterLeavesAWholeEntry) {
  const std::string bytes(1 << 20, 'x');
  open().store("key", bytes);
  for (int round = 0; round < 5; ++round) {
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    while (child == 0) open().store("key", bytes);
    usleep(3000 + 700 * round);
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    EXPECT_TRUE(open().find("key") == bytes);
  }
}

TEST_F(StoreOnDisk, RacingThreadsAndDeletionGiveTheRightBytesOrNone) {
  const DiskStore store = open(20'000);
  std::atomic<int> hits = 0;
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&, thread] {
      for (int turn = 0; turn < 200; ++turn) {
        const std::string key(1, static_cast<char>('a' + (turn + thread) % 7));
        store.store(key, std::string(5000, key[0]));
        const std::optional<std::string> found = store.find(key);
        EXPECT_TRUE(!found || found == std::string(5000, key[0]));
        hits += found ? 1 : 0;
        std::error_code ignored;
        if (turn % 50 == 7) fs::remove_all(top + "/a", ignored);
      }
    });
  }
  threads.clear();
  EXPECT_GT(hits, 0);
}

}  // namespace
}  // namespace fusemm::cache
