#include "support/catch.h"
#include "support/fixture.h"
#include "support/records.h"
#include "tuner/audit.h"

namespace maskforge::test {

TEST_CASE_METHOD(Fixture, "guesses and misses stay within their limit, and winners stay",
                 "[cache]") {
  const Variable limit("MASKFORGE_CACHE_MIB", "1");
  put_records(database, {{made_up_record(1, 2'000'000)}});
  const auto size_before = std::filesystem::file_size(database);
  const auto store = Store::open_to_write(database);
  const auto problem = [](int seed) -> Problem {
    const Mask mask = patterns::uniform({2048, 2048}, {8, 8}, 0.5, seed);
    return {std::make_shared<Linear>(mask, LinearParameters{}), 1};
  };
  const Key tried = Key::of(problem(0), device->target());
  store->put_trials(problem(0), device->target(), "1", {{Trial{"{}", TrialStatus::wrong}}});
  constexpr int kLast = 40;
  for (int seed = 0; seed <= kLast; ++seed) {
    store->put_miss(problem(seed), device->target(), "layer");
    store->put_binaries({{Binary{std::to_string(seed), Bytes(100'000, 1)}}});
  }
  CHECK(std::filesystem::file_size(database) < size_before + 1'400'000);
  CHECK(store->binary(std::to_string(kLast)));
  CHECK_FALSE(store->binary("0"));
  CHECK(store->record(Key::of(problem(kLast), device->target())).miss);
  CHECK_FALSE(store->record(tried).miss);
  CHECK(store->record(tried).trials.size() == 1);
  const Audit found = audit(*store, nullptr);
  CHECK(found.faults.empty());
  CHECK(found.winners == 1);
}

TEST_CASE_METHOD(Fixture, "a limit that is no number is refused", "[cache]") {
  const Variable limit("MASKFORGE_CACHE_MIB", GENERATE("1G", "0", "-1", "99999999999999999999"));
  CHECK_REFUSED(library(), "MASKFORGE_CACHE_MIB takes a whole number");
}

}  // namespace maskforge::test
