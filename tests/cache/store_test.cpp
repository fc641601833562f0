#include "cache/store.h"
#include "maskforge/patterns.h"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "problem/ops/linear.h"
#include "support/catch.h"
#include "support/scratch.h"

namespace maskforge::test {
namespace {

const Target kTarget{"sm_90a", "Some GPU", 132, 0};

Problem problem_of(u64 seed) {
  return {std::make_shared<Linear>(patterns::uniform({256, 256}, {16, 16}, 0.5, seed),
                                   LinearParameters{}),
          16};
}

Key key_of(u64 seed) { return Key::of(problem_of(seed), kTarget); }

void put(Store& store, u64 seed, std::size_t code_bytes = 100) {
  const std::string key = fmt::format("binary{}", seed);
  const Winner winner{.layout = "bsr",
                      .family = "mma",
                      .config = "{}",
                      .time_us = 2.5,
                      .generator = "g",
                      .effort = "normal",
                      .plan = {1, 2, 3},
                      .binaries = {key}};
  store.put_winners(problem_of(seed), kTarget, {{winner}}, {{Binary{key, Bytes(code_bytes, 7)}}});
}

bool is_whole(Store& store, u64 seed) {
  const std::vector<Winner> winners = store.winners(key_of(seed));
  return winners.size() == 1 && winners[0].plan == Bytes{1, 2, 3} &&
         store.binary(winners[0].binaries.at(0));
}

}  // namespace

TEST_CASE("a winner comes back under its key and no other", "[cache]") {
  const Scratch scratch;
  put(*Store::open_to_write(scratch / "new/folder/a.db"), 1);
  const auto store = Store::open_to_read(scratch / "new/folder/a.db");
  CHECK(is_whole(*store, 1));
  CHECK(store->winners(key_of(1)).at(0).time_us == 2.5);
  CHECK(store->masks(key_of(1)).at(0).hash() == key_of(1).mask_hash);
  const std::vector<std::function<void(Key&)>> changes{
      [](Key& key) { key = key_of(2); },        [](Key& key) { key.parameters = "{}"; },
      [](Key& key) { key.arch = "sm_80"; },     [](Key& key) { key.device = "Other GPU"; },
      [](Key& key) { key.processors = 16; },    [](Key& key) { key.batch = 32; },
      [](Key& key) { key.operation = "other"; }};
  for (const auto& change : changes) {
    Key key = key_of(1);
    change(key);
    CHECK(store->winners(key).empty());
    CHECK(key.differences(key_of(1)).size() == 1);
  }
}

TEST_CASE("the database is one file, and reading makes none", "[cache]") {
  const Scratch scratch;
  CHECK(Store::open_to_read(scratch / "a.db") == nullptr);
  CHECK(std::filesystem::is_empty(scratch / ""));
  const auto store = Store::open_to_write(scratch / "a.db");
  put(*store, 1);
  CHECK(std::distance(std::filesystem::directory_iterator(scratch / ""), {}) == 1);
}

TEST_CASE("misses are counted until their problem is tuned, and names stay text", "[cache]") {
  const Scratch scratch;
  const auto store = Store::open_to_write(scratch / "a.db");
  const std::string name = "fc'); DROP TABLE names; --";
  store->put_miss(problem_of(1), kTarget, name);
  store->put_miss(problem_of(1), kTarget, "");
  CHECK(store->entries().at(0).misses == 2);
  put(*store, 1);
  CHECK(store->entries().at(0).misses == 0);
  CHECK(store->entries().at(0).names == std::vector{name});
}

TEST_CASE("altered content is never handed out, and storing it again repairs it", "[cache]") {
  const Scratch scratch;
  const auto store = Store::open_to_write(scratch / "a.db");
  put(*store, 1);
  put(*store, 2);
  const char* const damage = GENERATE(
      "UPDATE binaries SET code = substr(code, 2)", "UPDATE binaries SET code = zeroblob(100)",
      "UPDATE winners SET plan = x'010204'", "UPDATE winners SET binaries = 'binary2'",
      "UPDATE winners SET problem = problem + 10; UPDATE winners SET problem = 13 - problem");
  tamper(scratch / "a.db", damage);
  CAPTURE(damage);
  CHECK_FALSE(is_whole(*store, 1));
  put(*store, 1);
  CHECK(is_whole(*store, 1));
}

TEST_CASE("a file that is not ours is refused and left as it was", "[cache]") {
  const Scratch scratch;
  tamper(scratch / "other.db", "CREATE TABLE notes (text)");
  Store::open_to_write(scratch / "newer.db");
  tamper(scratch / "newer.db", "PRAGMA user_version = 99");
  const std::map<std::string, std::string> causes{
      {scratch.write("notes.txt", std::string(500, 'x')), "not a database"},
      {scratch.write("tiny", "x"), "not a database"},
      {scratch / "other.db", "belongs to another program"},
      {scratch / "newer.db", "version 99"}};
  for (const auto& entry : causes) {
    const std::string before = read_text(entry.first);
    CHECK_REFUSED(Store::open_to_write(entry.first), entry.second);
    CHECK_REFUSED(Store::open_to_read(entry.first), entry.second);
    CHECK(read_text(entry.first) == before);
  }
  CHECK_REFUSED(Store::open_to_write(scratch / ""), "a folder");
}

TEST_CASE("the path is the flag's, else the variable's, else in the cache folder", "[cache]") {
  const Variable home("HOME", "/home/someone");
  const Variable unset("MASKFORGE_DB", "");
  const Variable relative("XDG_CACHE_HOME", "ignored");
  CHECK(database_path("") == "/home/someone/.cache/maskforge/kernels.db");
  const Variable cache("XDG_CACHE_HOME", "/cache");
  CHECK(database_path("") == "/cache/maskforge/kernels.db");
  const Variable named("MASKFORGE_DB", "/named.db");
  CHECK(database_path("") == "/named.db");
  CHECK(database_path("/given.db") == "/given.db");
}

TEST_CASE("eight processes can start at once on an empty database", "[cache]") {
  const Scratch scratch;
  std::vector<pid_t> children;
  for (u64 child = 0; child < 8; ++child) {
    children.push_back(start_child([&] {
      const auto store = Store::open_to_write(scratch / "a.db");
      for (u64 i = 0; i < 4; ++i) put(*store, 4 * child + i);
      return true;
    }));
  }
  for (const pid_t child : children) CHECK(succeeded(child));
  const auto store = Store::open_to_read(scratch / "a.db");
  for (u64 seed = 0; seed < 32; ++seed) CHECK(is_whole(*store, seed));
}

TEST_CASE("a writer that is killed loses nothing that it committed", "[cache]") {
  const Scratch scratch;
  for (u64 round = 0; round < 8; ++round) {
    std::array<int, 2> ends{};
    REQUIRE(::pipe(ends.data()) == 0);
    const pid_t child = start_child([&] {
      const auto store = Store::open_to_write(scratch / "a.db");
      for (u64 seed = 1000 * round;; ++seed) {
        put(*store, seed, 300'000);
        if (::write(ends[1], &seed, sizeof seed) < 0) return false;
      }
    });
    ::close(ends[1]);
    std::vector<u64> reported(1);
    REQUIRE(::read(ends[0], reported.data(), sizeof(u64)) == sizeof(u64));
    std::this_thread::sleep_for(std::chrono::microseconds(700 * round));
    ::kill(child, SIGKILL);
    CHECK_FALSE(succeeded(child));
    for (u64 seed = 0; ::read(ends[0], &seed, sizeof seed) > 0;) reported.push_back(seed);
    ::close(ends[0]);
    const auto store = Store::open_to_read(scratch / "a.db");
    for (const u64 seed : reported) CHECK(is_whole(*store, seed));
  }
}

TEST_CASE("a write that finds no room fails, and leaves the rest whole", "[cache]") {
  const Scratch scratch;
  put(*Store::open_to_write(scratch / "a.db"), 1);
  CHECK(succeeded(start_child([&] {
    const rlimit room{200'000, 200'000};
    std::signal(SIGXFSZ, SIG_IGN);
    ::setrlimit(RLIMIT_FSIZE, &room);
    return contains(
        error_of<Error>([&] { put(*Store::open_to_write(scratch / "a.db"), 2, 500'000); }), "a.db");
  })));
  const auto store = Store::open_to_write(scratch / "a.db");
  CHECK(is_whole(*store, 1));
  CHECK(store->winners(key_of(2)).empty());
}

}  // namespace maskforge::test
