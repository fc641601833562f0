// Records that no tuner made, for the tests of what only moves or keeps them.
#pragma once

#include "generator/plan.h"
#include "maskforge/patterns.h"
#include "problem/ops/linear.h"
#include "tuner/criteria.h"

namespace maskforge::test {

// Each number gives another problem. Its one winner is current, and has a binary of its own.
inline Record made_up_record(u64 number, std::size_t code_bytes = 100) {
  const Mask mask = patterns::uniform({256, 256}, {16, 16}, 0.5, number);
  const Problem problem{std::make_shared<Linear>(mask, LinearParameters{}), 16};
  const Binary binary{fmt::format("binary{}", number), Bytes(code_bytes, 7)};
  return {.key = Key::of(problem, {"sm_80", "Some GPU", 108}),
          .masks = {mask},
          .names = {fmt::format("made{}", number)},
          .winners = {{.layout = "bsr",
                       .family = "mma",
                       .config = "{}",
                       .time_us = 2.5,
                       .generator = generator_version(),
                       .compiler = "simulated 1",
                       .effort = "normal",
                       .plan = {1, 2, 3},
                       .binaries = {binary.key}}},
          .binaries = {binary}};
}

// Their winners replace any others.
inline void put_records(const std::string& database, std::span<const Record> records) {
  Store::open_to_write(database)->merge(records, generator_version(),
                                        [](auto /*held*/, std::span<const Winner> offered) {
                                          return std::vector(offered.begin(), offered.end());
                                        });
}

// Makes all winners look as if an older maskforge had stored them, which did `change` otherwise.
inline void make_older(
    const std::string& database,
    const std::function<void(Record&)>& change = [](Record& /*same*/) {}) {
  const auto store = Store::open_to_read(database);
  std::vector<Record> records;
  for (const Key& key : store->keys()) {
    Record& record = records.emplace_back(store->record(key));
    for (Winner& winner : record.winners) winner.generator = "older";
    change(record);
  }
  put_records(database, records);
}

// The older one packed its weights otherwise.
inline void make_stale(const std::string& database) {
  make_older(database, [](Record& record) {
    for (Winner& winner : record.winners)
      winner.plan = encode_plan(decode_plan(winner.plan), "older");
  });
}

}  // namespace maskforge::test
