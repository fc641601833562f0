// What a library keeps of layers that are gone, and what a forked child gets of it.

#include <unistd.h>

#include <atomic>
#include <future>
#include <thread>

#include "runtime/engine/databases.h"
#include "support/catch.h"
#include "support/fixture.h"

namespace maskforge::test {
namespace {

bool is_open(const std::string& file) {
  std::error_code ignored;
  return std::ranges::any_of(std::filesystem::directory_iterator("/proc/self/fd"),
                             [&](const auto& each) { return equivalent(each, file, ignored); });
}

}  // namespace

TEST_CASE_METHOD(Fixture, "a kernel is loaded once, and unloaded with its last layer",
                 "[runtime]") {
  const Library shared = library();
  const auto make = [&] { return shared.linear(operation->mask(), options_of(*operation, {16})); };
  std::optional first = make();
  const int loaded = *device->loaded;
  REQUIRE(loaded > 0);
  std::optional second = make();
  CHECK(*device->loaded == loaded);
  first.reset();
  CHECK(error(*second, 16) == kNoError);
  second.reset();
  CHECK(*device->loaded == 0);
  CHECK(error(make(), 16) == kNoError);
}

TEST_CASE_METHOD(Fixture, "a miss that cannot be recorded does not keep its masks", "[runtime]") {
  Databases databases(scratch.write("other", "this is no database"), {});
  databases.record_miss({operation, 1}, device->target(), "layer");
  CHECK(operation.use_count() == 1);
}

TEST_CASE_METHOD(Fixture, "no database is open between requests", "[runtime]") {
  tune({16});
  const LinearLayer layer = request({1, 16}).refresh();
  CHECK(layer.kernels()[1].origin == Origin::tuned);
  CHECK_FALSE(is_open(database));
}

TEST_CASE_METHOD(Fixture, "a child that is forked during requests can make its own", "[runtime]") {
  const Library shared = library();
  const auto make = [&](int seed) {
    return shared.linear(patterns::uniform({64, 64}, {16, 16}, 0.5, seed), {.batches = {1}});
  };
  make(0);
  const std::jthread busy([&](const std::stop_token& stop) {
    for (int seed = 0; !stop.stop_requested(); ++seed) make(seed % 4);
  });
  for (int round = 0; round < seeds(20); ++round) {
    CHECK(succeeded(start_child([&] {
      ::alarm(60);
      return !is_open(database) && make(100 + round).kernels().size() == 1;
    })));
  }
}

TEST_CASE_METHOD(Fixture, "a forked child leaves its parent's temporary database", "[runtime]") {
  std::optional<Databases> databases;
  databases.emplace(scratch.write("other", "this is no database"),
                    std::vector<std::filesystem::path>());
  const std::filesystem::path folder = databases->path_for_tuning().parent_path();
  CHECK(succeeded(start_child([&] {
    databases.reset();
    return true;
  })));
  CHECK(exists(folder));
  databases.reset();
  CHECK_FALSE(exists(folder));
}

}  // namespace maskforge::test
