#include <numeric>

#include "cache/claim.h"
#include "cache/schema.h"
#include "support/catch.h"
#include "support/fixture.h"
#include "support/records.h"
#include "tuner/audit.h"
#include "tuner/transfer.h"

namespace maskforge::test {
namespace {

// Few values for each field, so that there are many ties.
std::vector<Winner> random_winners(Random& random) {
  Winner winner = made_up_record(0).winners[0];
  winner.generator =
      pick<std::string>(random, {generator_version(), generator_version(), "a", "b"});
  const bool measured = random.below(4) > 0;
  std::vector<Winner> winners;
  for (const char* layout : {"bsr", "bsr16", "dense"}) {
    if (!winners.empty() && random.below(3) == 0) continue;
    winner.layout = layout;
    winner.time_us = measured ? std::optional(pick(random, {1.0, 2.0})) : std::nullopt;
    winner.config = pick<std::string>(random, {"{}", "[]"});
    winner.tuned_at = pick<std::string>(random, {"2026", "2027"});
    winner.plan = {pick<std::uint8_t>(random, {1, 2})};
    winner.effort = pick<std::string>(random, {"quick", "normal", "exhaustive"});
    winner.budget_s = pick<std::optional<double>>(random, {std::nullopt, 1.0, 5.0});
    winners.push_back(winner);
  }
  return winners;
}

// Each of `count` numbers at least once, in any order.
std::vector<i64> random_order(Random& random, i64 count) {
  std::vector<i64> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (i64 repeats = random.below(3); repeats > 0; --repeats) order.push_back(random.below(count));
  for (i64 i = 1; i < std::ssize(order); ++i) std::swap(order[i], order[random.below(i + 1)]);
  return order;
}

void merge(const std::string& from, const std::string& to) {
  const auto source = Store::open_to_read(from);
  REQUIRE(transfer(*source, source->keys(), *Store::open_to_write(to)).damage.empty());
}

std::string schema_of(const std::string& database) {
  sql::Connection connection(database, sql::Connection::Mode::existing, Store::kLockTimeout);
  sql::Rows row = connection.query(
      "SELECT group_concat(sql) FROM (SELECT sql FROM sqlite_master ORDER BY name)");
  row.next();
  return row.text(0);
}

}  // namespace

TEST_CASE("any order, grouping and repeat of merges gives the same winners", "[service]") {
  for (u64 seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    std::vector<std::vector<Winner>> sets(4);
    std::vector<Winner> expected;
    for (auto& set : sets) expected = best_winners(expected, set = random_winners(random));
    std::array<std::vector<Winner>, 2> halves;
    for (const i64 i : random_order(random, 4)) {
      auto& half = halves.at(random.below(2));
      half = random.below(2) == 0 ? best_winners(half, sets[i]) : best_winners(sets[i], half);
    }
    REQUIRE(std::ranges::is_permutation(best_winners(halves[0], halves[1]), expected));
  }
}

TEST_CASE("measured beats unmeasured, current beats stale, and then faster wins", "[service]") {
  const Winner good = made_up_record(0).winners[0];
  Winner other = good;
  SECTION("unmeasured") { other.time_us.reset(); }
  SECTION("stale") {
    other.generator = "older";
    other.layout = "dense";
    other.time_us = 1;
  }
  SECTION("slower") { other.time_us = 3; }
  CHECK(best_winners({{other}}, {{good}}) == std::vector{good});
}

TEST_CASE("merged databases agree in any order, and devices never mix", "[service]") {
  const Scratch scratch;
  Random random(1);
  const auto path = [&](i64 number) { return scratch / fmt::format("{}.db", number); };
  std::map<Key, std::vector<Winner>> expected;
  for (int source = 0; source < 4; ++source) {
    std::map<Key, Record> records;
    for (int i = 0; i < 12; ++i) {
      Record record = made_up_record(random.below(3));
      record.key.device = pick<std::string>(random, {"A", "B"});
      record.key.processors = pick(random, {54, 108});
      record.winners = random_winners(random);
      for (Winner& winner : record.winners) winner.binaries = {record.binaries[0].key};
      record.names = {std::to_string(source)};
      record.trials = {{"{}", TrialStatus::ok, pick(random, {1.0, 2.0, 3.0}), "", "g"}};
      if (random.below(4) == 0) record.trials = {{"{}", TrialStatus::wrong, {}, "", "g"}};
      record.miss = {1 + random.below(9), "2026", "2027"};
      records[record.key] = record;
    }
    for (const auto& each : records) {
      put_records(path(source), {{each.second}});
      expected[each.first] = best_winners(expected[each.first], each.second.winners);
    }
  }
  for (int merged = 10; merged < 14; ++merged) {
    for (const i64 source : random_order(random, 4)) merge(path(source), path(merged));
    const auto store = Store::open_to_read(path(merged));
    CHECK(store->keys().size() == expected.size());
    for (const auto& each : expected) {
      const Record record = store->record(each.first);
      const Record first = Store::open_to_read(path(10))->record(each.first);
      CHECK(std::ranges::is_permutation(record.winners, each.second));
      CHECK(record.names == first.names);
      CHECK(record.trials.at(0).time_us == first.trials.at(0).time_us);
      CHECK(record.miss.value_or(Miss()).requests == first.miss.value_or(Miss()).requests);
    }
  }
}

TEST_CASE_METHOD(Fixture, "a merge repairs damage, and ends the misses that it serves",
                 "[service]") {
  request({4});
  const std::string missed = std::exchange(database, scratch / "tuned.db");
  tune({4});
  merge(database, missed);
  CHECK(Store::open_to_read(missed)->missed_keys().empty());
  tamper(missed, GENERATE("UPDATE winners SET time_us = 0.1", "DELETE FROM binaries",
                          "UPDATE masks SET pattern = x'01'", "DELETE FROM problem_masks"));
  CHECK_FALSE(audit(*Store::open_to_read(missed), nullptr).faults.empty());
  merge(database, missed);
  CHECK(audit(*Store::open_to_read(missed), nullptr).faults.empty());
  CHECK(Store::open_to_read(missed)->winners(key(4)) ==
        Store::open_to_read(database)->winners(key(4)));
}

TEST_CASE("a claim keeps other threads out, and leaves the database usable", "[service]") {
  const Scratch scratch;
  const Record record = made_up_record(1);
  put_records(scratch / "a.db", {{record}});
  auto claim = Claim::take(scratch / "a.db", record.key);
  REQUIRE(claim != nullptr);
  put_records(scratch / "a.db", {{made_up_record(2)}});
  CHECK(Claim::take(scratch / "./a.db", record.key) == nullptr);
  CHECK(Claim::take(scratch / "a.db", made_up_record(2).key) != nullptr);
  claim.reset();
  CHECK(Claim::take(scratch / "a.db", record.key) != nullptr);
}

// The fixture must never change.
TEST_CASE_METHOD(Fixture, "a database of the first version opens, whole", "[service]") {
  tamper(database, read_text(program_path("version_1.sql")).c_str());
  const auto store = Store::open_to_read(database);
  const Audit found = audit(*store, nullptr);
  CAPTURE(found.faults);
  CHECK(found.faults.empty());
  CHECK(found.problems == 3);
  CHECK(found.winners == 4);
  const std::vector<Entry> entries = store->entries({.name = "fc1"});
  REQUIRE(entries.size() == 3);
  CHECK(entries[0].winners.at(0).time_us > 10);
  CHECK(store->record(entries[0].key).trials.size() == 2);
  CHECK(entries[1].key.device.empty());
  CHECK_FALSE(entries[1].winners.at(0).time_us);
  CHECK(entries[2].misses == 2);

  if (kSchemaVersion == 1) {
    Store::open_to_write(scratch / "new.db");
    CHECK(schema_of(scratch / "new.db") == schema_of(database));
  }
  // Its keys are those of today's requests, and its masks are enough to tune again.
  operation =
      std::dynamic_pointer_cast<const Linear>(problem_of(store->record(entries[0].key)).operation);
  CHECK(key(1) == entries[0].key);
  CHECK(error(request({1}), 1) == kNoError);
  tune({1, 16});
  CHECK(store->missed_keys().empty());
}

}  // namespace maskforge::test
