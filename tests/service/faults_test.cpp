// The commands and the runtime among many processes, under kills, and on bad disks and files.

#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <list>
#include <numeric>
#include <thread>

#include "base/random.h"
#include "simulator/device.h"
#include "support/site.h"

namespace maskforge::test {
namespace {

namespace fs = std::filesystem;

std::string name_of_layer(int number) { return fmt::format("layer{}", number); }

struct Troubled : Site {
  // Writes a database of made-up winners, and adds their names.
  std::string source(int first, int count, std::set<std::string>& names) const {
    std::vector<Record> records;
    for (int i = first; i < first + count; ++i)
      names.insert(records.emplace_back(made_up_record(i, 200'000)).names[0]);
    const std::string path = scratch / fmt::format("source{}.db", first);
    put_records(path, records);
    return path;
  }

  // The commands that write, each with something to write.
  std::vector<Words> writers() const {
    std::set<std::string> names;
    return {tune({9}, "1"), serve() + Words{"--once"}, db({"merge", source(0, 1, names)}),
            db({"prune", "--trials"})};
  }
};

// Each command must fail, and name the cause.
bool all_name(const std::vector<Words>& commands, std::string_view cause,
              const Words& program = simulated({})) {
  return std::ranges::all_of(commands, [&](const Words& words) {
    const Outcome outcome = run_command(program + words);
    if (outcome.status > 0 && contains(outcome.out + outcome.err, cause)) return true;
    fmt::print(stderr, "{} {} gave {}: {}", words[0], words[1], outcome.status, outcome.err);
    return false;
  });
}

}  // namespace

TEST_CASE_METHOD(Troubled, "16 processes request, tune and merge on one database", "[service]") {
  std::set<std::string> expected;
  std::vector<Words> commands;
  for (int i = 1; i <= 5; ++i) {
    // Neighbours want some of the same.
    commands.push_back(tune({i, i + 1, 10 + i}, "1,16"));
    for (const int number : {i, i + 1, 10 + i}) expected.insert(name_of_layer(number));
    commands.push_back(db({"merge", source(10 * i, 12, expected)}));
    const Words policy{"--on-miss", i == 1 ? "tune" : "heuristic"};
    commands.push_back(run(i % 2 == 0 ? i : 20 + i, std::to_string(i)) + policy);
  }
  expected.insert(name_of_layer(21));
  commands.push_back(serve() + Words{"--once"});
  REQUIRE(commands.size() == 16);

  std::list<Process> processes;
  for (const Words& words : commands) processes.emplace_back(simulated(words));
  for (Process& process : processes) {
    const Outcome outcome = process.wait();
    CAPTURE(outcome.err);
    CHECK(outcome.status == 0);
  }
  for (int i = 1; i <= 5; ++i) CHECK(is_right(i % 2 == 0 ? i : 20 + i, std::to_string(i)));
  CHECK(std::ranges::includes(tuned_names(), expected));
  output_of(tune({1, 2, 3, 4, 5, 6, 11, 12, 13, 14, 15}, "1,16") + Words{"--check"});
  output_of(db({"verify", "--run"}));
}

// MASKFORGE_TEST_KILLS sets how many.
TEST_CASE_METHOD(Troubled, "a command that is killed loses nothing that it reported", "[service]") {
  const char* const asked = std::getenv("MASKFORGE_TEST_KILLS");
  const int kills = asked == nullptr ? 12 : std::stoi(asked);
  Random random(7);
  std::array<std::chrono::duration<double>, 3> lengths{};  // of each command, when left alone
  std::set<std::string> reported;
  int killed = 0;
  int killed_after_a_report = 0;
  for (int round = 0; killed < kills; ++round) {
    REQUIRE(round < 20 * kills);
    const int kind = round < 3 ? round : killed % 3;
    std::vector<int> layers(4);
    std::iota(layers.begin(), layers.end(), 1 + 4 * round);
    std::map<std::string, std::set<std::string>> promises;  // what each report stands for
    Words words = kind == 0   ? tune(layers, "1")
                  : kind == 1 ? serve() + Words{"--once"}
                              : db({"merge"});
    for (const int number : layers) {
      const std::string name = name_of_layer(number);
      if (kind == 0) promises[fmt::format("] {}, batch 1:", name)] = {name};
      if (kind == 1) {
        promises[fmt::format(" tuned linear '{}'", name)] = {name};
        const Mask mask = Mask::load(layer(number), {.block = {{4, 4}}});
        Store::open_to_write(database)->put_miss(
            {std::make_shared<Linear>(mask, LinearParameters{Arithmetic{DType::f32}}), 1},
            SimulatedDevice().target(), name);
      }
      if (kind == 2) {
        std::set<std::string> names;
        words.push_back(source(2 * number, 2, names));
        promises[words.back() + ": 2 problems"] = names;
      }
    }

    const auto began = std::chrono::steady_clock::now();
    Process process(simulated(words));
    if (round >= 3) std::this_thread::sleep_for(lengths[kind] * random.below(1000) / 1000);
    const Outcome outcome = round < 3 ? process.wait() : process.end_with(SIGKILL);
    if (round < 3) lengths[kind] = std::chrono::steady_clock::now() - began;

    CAPTURE(round, words, outcome.out, outcome.err);
    std::size_t reports = 0;
    for (const auto& promise : promises) {
      if (!contains(outcome.out + outcome.err, promise.first)) continue;
      reported.insert(promise.second.begin(), promise.second.end());
      ++reports;
    }
    REQUIRE((outcome.status == -SIGKILL || (outcome.status == 0 && reports == promises.size())));
    killed += outcome.status == 0 ? 0 : 1;
    killed_after_a_report += outcome.status != 0 && reports > 0 ? 1 : 0;
    output_of(db({"verify"}));
    REQUIRE(std::ranges::includes(tuned_names(), reported));
  }
  // No claim has outlived its holder.
  output_of(serve() + Words{"--once"});
  CHECK(Store::open_to_read(database)->missed_keys().empty());
  if (asked != nullptr) {
    fmt::print("{} kills, {} of them after a report; {} results were reported\n", killed,
               killed_after_a_report, reported.size());
  }
}

TEST_CASE_METHOD(Troubled, "on a full disk, results are right and nothing is lost", "[service]") {
  output_of(tune({1}, "1"));
  output_of(run(3));
  std::vector<Words> commands = writers();
  commands.push_back(db({"export", "-o", scratch / "shipped.db"}));
  const std::array requests{run(1), run(2)};
  CHECK(succeeded(start_child([&] {
    const rlimit room{8192, 8192};
    ::setrlimit(RLIMIT_FSIZE, &room);
    return all_name(commands, "File too large") && run_simulated(requests[0]).status == 0 &&
           is_right(1) && run_simulated(requests[1]).status == 0 && is_right(2);
  })));
  output_of(db({"verify"}));
  CHECK(tuned_names() == std::set<std::string>{"layer1"});
  for (const auto& file : fs::directory_iterator(scratch / ""))
    CHECK((file.path().extension() != ".part" && file.path().filename() != "shipped.db"));
}

TEST_CASE_METHOD(Troubled, "a read-only folder serves a user who is not root", "[service]") {
  const bool file_too = GENERATE(false, true);
  database = scratch / "shipped/site.db";
  output_of(tune({1}, "1"));
  const std::vector<Words> commands = writers();
  const std::array requests{run(1), run(2) + Words{"--miss-file", scratch / "misses.jsonl"}};
  const Words check = tune({1}, "1") + Words{"--check"};
  // The build folder may be closed to that user.
  const Words program{scratch / "maskforge"};
  fs::copy_file(program_path("maskforge_simulated"), program[0]);
  fs::permissions(scratch / "", fs::perms::all);
  fs::permissions(database, static_cast<fs::perms>(file_too ? 0444 : 0666));
  fs::permissions(scratch / "shipped", static_cast<fs::perms>(0555));
  const std::string before = read_text(database);
  CHECK(succeeded(start_child([&] {
    constexpr uid_t kNobody = 65534;
    if (::geteuid() == 0 && ::setuid(kNobody) != 0) return false;
    const auto works = [&](const Words& words) { return run_command(program + words).status == 0; };
    return all_name(commands, file_too ? "it is read-only" : "its folder is read-only", program) &&
           works(requests[0]) && is_right(1) && works(requests[1]) && is_right(2) && works(check) &&
           works(db({"verify", "--run"})) && works(db({"export", "-o", scratch / "copy.db"}));
  })));
  fs::permissions(scratch / "shipped", fs::perms::owner_all);
  CHECK((read_text(database) == before));
  CHECK_CONTAINS(read_text(scratch / "misses.jsonl"), "layer2");
}

TEST_CASE_METHOD(Troubled, "a flipped byte in a binary is named, and never runs", "[service]") {
  output_of(tune({1, 6}, "1"));
  const auto store = Store::open_to_read(database);
  const Record record = store->record(store->entries({.name = "layer6"}).at(0).key);
  // In the baked tables, which no other binary has.
  const std::string_view code = text_of(record.binaries.at(0).code);
  const std::string_view tables = code.substr(code.find("__device__ const"), 150);
  std::string file = read_text(database);
  REQUIRE(contains(file, tables));
  for (auto at = file.find(tables); at != std::string::npos; at = file.find(tables))
    file[at + 40] ^= 1;
  scratch.write("site.db", file);

  const std::string merged = scratch / "merged.db";
  CHECK(all_name({db({"verify"}),
                  tune({6}, "1") + Words{"--check"},
                  db({"export", "-o", scratch / "shipped.db"}),
                  {"db", "merge", database, "--db", merged}},
                 "fails its checksum"));
  CHECK(all_name({run(6) + Words{"--on-miss", "fail", "--compact"}}, "damaged"));
  output_of({"db", "verify", "--db", merged});
  SECTION("a request") {
    CHECK_CONTAINS(output_of(run(6)), "recompiled");
    CHECK(is_right(6));
  }
  SECTION("tune --stale") { output_of(tune({"--stale"})); }
  output_of(db({"verify", "--run"}));
}

TEST_CASE_METHOD(Troubled, "a file that is not ours is named, and never written", "[service]") {
  const std::string cause =
      GENERATE(as<std::string>(), "not a database", "another program", "its format is version 2");
  if (cause == "not a database") {
    scratch.write("site.db", std::string(3000, 'x'));
  } else if (cause == "another program") {
    tamper(database, "CREATE TABLE notes (text)");
  } else {
    output_of(tune({1}, "1"));
    tamper(database, "PRAGMA user_version = 2");
  }
  const std::string before = read_text(database);
  CHECK(all_name(writers(), cause));
  const std::string ours = scratch / "source0.db";
  CHECK(all_name({db({"list"}),
                  db({"show", "1"}),
                  db({"stats"}),
                  db({"verify"}),
                  db({"export"}),
                  tune({"--stale"}),
                  tune({1}, "1") + Words{"--check"},
                  {"db", "merge", database, "--db", ours},
                  {"db", "export", "-o", database, "--db", ours}},
                 cause));
  const Outcome outcome = run_simulated(run(1) + Words{"--miss-file", database});
  CHECK_CONTAINS(outcome.err, cause);
  CHECK(is_right(1));
  CHECK((read_text(database) == before));
}

}  // namespace maskforge::test
