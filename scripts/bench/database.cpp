// Times lookups and `db list` in a database of 100,000 winners; see docs/database.md.

#include <algorithm>

#include "base/random.h"
#include "generator/family.h"
#include "maskforge/patterns.h"
#include "problem/ops/linear.h"
#include "runtime/engine/databases.h"
#include "runtime/engine/stored_winner.h"
#include "runtime/os/process.h"

namespace maskforge {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr i64 kMasks = 2500;
constexpr i64 kDevices = 10;
constexpr std::array<i64, 4> kBatches{1, 16, 256, 4096};
constexpr std::size_t kBinaryBytes = 16 << 10;

Problem problem_of(i64 mask, i64 batch) {
  return {std::make_shared<Linear>(patterns::uniform({1024, 1024}, {32, 32}, 0.25, mask),
                                   LinearParameters{}),
          batch};
}

Target target_of(i64 device) {
  Target target = generic_target("sm_90a");
  target.device = fmt::format("GPU {}", device);
  return target;
}

// Every problem has one winner, with a real plan and a binary of its own.
void fill(const fs::path& path) {
  const Problem sample = problem_of(0, 256);
  const Config config = fallback_config(all_candidates(sample, target_of(0)), Layout::bsr);
  Winner winner{.layout = "bsr",
                .family = config.family,
                .config = config.to_json(),
                .time_us = 10,
                .generator = generator_version(),
                .effort = "normal",
                .plan = encode_plan(make_plan(sample, target_of(0), config, Binding::baked))};
  const auto store = Store::open_to_write(path);
  std::vector<Record> records;
  for (i64 mask = 0, count = 0; mask < kMasks; ++mask) {
    const auto operation = problem_of(mask, 1).operation;
    for (i64 i = 0; i < kDevices * std::ssize(kBatches); ++i) {
      winner.binaries = {fmt::format("{:032x}", Random(++count).next())};
      records.push_back({Key::of({operation, kBatches.at(i / kDevices)}, target_of(i % kDevices)),
                         operation->masks(),
                         {fmt::format("model{}.layer{}", mask / 100, mask % 100)},
                         {winner},
                         {{winner.binaries[0], Bytes(kBinaryBytes, 1)}}});
    }
    if ((mask + 1) % 100 != 0) continue;
    store->merge(std::exchange(records, {}), "", [](auto /*held*/, std::span<const Winner> fresh) {
      return std::vector(fresh.begin(), fresh.end());
    });
  }
  fmt::print("{} winners in {} MB\n", store->counts().winners, fs::file_size(path) / 1'000'000);
}

template <class Action>
double milliseconds(Action action) {
  const Clock::time_point began = Clock::now();
  action();
  return std::chrono::duration<double, std::milli>(Clock::now() - began).count();
}

// All that a request does before it loads: the key, the winner, its plan, its binary, and
// checksums.
void time_lookups(const fs::path& path) {
  Databases databases(path, {});
  Random random(1);
  std::vector<double> times;
  while (times.size() < 10'000) {
    const Problem problem = problem_of(random.below(kMasks), kBatches.at(random.below(4)));
    const Target target = target_of(random.below(kDevices));
    times.push_back(milliseconds([&] {
      const Winner winner = databases.winners(Key::of(problem, target)).at(0);
      if (!stored_programs(winner, [&](const auto& key) { return databases.binary(key); }))
        fail("a winner is not whole");
    }));
  }
  std::ranges::sort(times);
  fmt::print("lookup: median {:.3f} ms, 99th percentile {:.3f} ms\n", times[5000], times[9900]);
}

void time_list(const std::string& command, const fs::path& path, std::vector<std::string> words) {
  std::string shown = "db list";
  for (const std::string& word : words) shown += " " + word;
  words.insert(words.begin(), {command, "db", "list", "--db", path});
  std::array<double, 5> times{};
  for (double& time : times) {
    time = milliseconds([&] {
      ChildProcess child(words);
      child.channel().receive();  // returns when it has closed its files
      if (const std::string end = child.stop(); !end.ends_with("status 0")) fail("it {}", end);
    });
  }
  std::ranges::sort(times);
  fmt::print("{}: median {:.0f} ms\n", shown, times[2]);
}

}  // namespace
}  // namespace maskforge

int main(int argc, char** argv) {
  using namespace maskforge;
  if (argc != 3 || fs::exists(argv[2])) {
    fmt::print(stderr, "usage: {} MASKFORGE NEW_FILE\n", argv[0]);
    return 2;
  }
  fill(argv[2]);
  time_lookups(argv[2]);
  const std::string hash = problem_of(7, 1).operation->masks()[0].hash().substr(0, 8);
  for (const std::vector<std::string>& filter :
       {std::vector<std::string>{"--name", "model7.layer7"},
        {"--mask", hash},
        {"--name", "model7.*"},
        {"--device", "GPU 7"},
        {"--device", "GPU 7", "--json"},
        {"--op", "linear"},
        {"--op", "linear", "--json"}}) {
    time_list(argv[1], argv[2], filter);
  }
  fs::remove(argv[2]);
}
