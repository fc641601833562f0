// Files that commit 109f0cb wrote. They must never change.
//
// The database came from `tune` on a CPU (fc1), `tune --no-measure --arch sm_80` (fc2) and two
// `run`s that missed (up), on masks of `mask make uniform`. The file of misses came from those
// runs, and from `tune --check --miss-file` for each kind of operation.

#include <nlohmann/json.hpp>

#include "io/formats/gzip.h"
#include "runtime/engine/miss_file.h"
#include "support/site.h"
#include "tuner/tuner.h"

namespace maskforge::test {
namespace {

struct Released : Site {
  Released() {
    const std::string packed = read_text(program_path("release_0.1.db.gz"));
    Bytes file(1 << 20);
    file.resize(GzipReader(bytes_of(packed)).read(file));
    scratch.write("site.db", text_of(file));
  }

  static void check_whole(const std::string& path) {
    const auto store = Store::open_to_read(path);
    CHECK(store->damage().empty());
    std::vector<std::string> found;
    for (const Key& key : store->keys()) {
      const Record record = store->record(key);
      CHECK(record.damage.empty());
      const Target target{key.arch, key.device, static_cast<int>(key.processors)};
      CHECK(Key::of(problem_of(record), target) == key);
      std::string text = fmt::format("{} {}: {} trials, {} requests", record.names.at(0), key.arch,
                                     record.trials.size(), record.miss.value_or(Miss()).requests);
      for (const Winner& winner : record.winners) {
        text += fmt::format("; {} {} {}", winner.time_us ? "timed" : "untimed", winner.family,
                            winner.layout);
      }
      found.push_back(text);
    }
    CHECK(found == Words{"fc1 x86-64-v4: 7 trials, 0 requests; timed dot bsr; timed dot dense",
                         "fc2 sm_80: 0 trials, 0 requests; untimed cublas dense; untimed fma bsr",
                         "up x86-64-v4: 0 trials, 2 requests"});
  }
};

}  // namespace

TEST_CASE_METHOD(Released, "a released version's database opens whole", "[service]") {
  const std::string before = read_text(database);
  check_whole(database);
  CHECK(Store::open_to_read(database)->counts().binary_bytes == 57568);
  for (const Words& words : {Words{"verify"}, {"list"}, {"show", "fc1"}, {"stats"}, {"export"}})
    output_of(db(words));
  CHECK((read_text(database) == before));

  output_of({"db", "merge", database, "--db", scratch / "merged.db"});
  check_whole(scratch / "merged.db");
  output_of(tune({"--stale", "--no-measure", "--arch", "sm_80"}));
  output_of(tune({1}, "1"));
  CHECK(tuned_names() == std::set<std::string>{"fc1", "fc2", "layer1"});
  output_of(db({"verify"}));
}

TEST_CASE("a released version's misses are read whole, under their own keys", "[service]") {
  const std::string text = read_text(program_path("release_0.1.jsonl"));
  const LoggedMisses logged = parse_misses(Lines(bytes_of(text)));
  REQUIRE(logged.misses.size() == 14);
  Lines lines(bytes_of(text));
  for (const auto& [name, problem, key] : logged.misses) {
    const auto line = nlohmann::json::parse(lines.next().value_or(""));
    CHECK(name == line["name"].get<std::string>());
    CHECK(key == Key{line["mask_hash"], line["op"], line["parameters"].dump(), line["arch"],
                     line["device"], line["processors"], line["batch"]});
    CHECK(problem.operation->masks().size() == line["masks"].size());
  }
}

}  // namespace maskforge::test
