// What another version stored is stale only if this one would compile or call it otherwise.

#include <deque>
#include <nlohmann/json.hpp>

#include "base/hash.h"
#include "generator/source_digest.h"
#include "problem/ops/training.h"
#include "runtime/engine/engine.h"
#include "support/fixture.h"
#include "support/site.h"

namespace maskforge::test {
namespace {

using nlohmann::json;
using Edit = std::function<std::string(std::string_view name, const std::string& text)>;

// Gives the binaries the keys that they would have with edited templates.
void edit_templates(Record& record, const Edit& edit) {
  std::deque<std::string> texts;
  std::vector<EmbeddedFile> files;
  for (const EmbeddedFile& file : embedded_templates())
    files.push_back({file.name, texts.emplace_back(edit(file.name, file.text)).c_str()});
  const SourceDigest digest(files);
  for (Binary& binary : record.binaries) {
    const std::string key = hash_parts(
        {digest.of(source_in(binary.code)), record.winners[0].compiler, record.key.arch});
    for (Winner& winner : record.winners) std::ranges::replace(winner.binaries, binary.key, key);
    binary.key = key;
  }
}

// Those that are not baked into a source.
void edit_tables(Record& record, const Operation& operation) {
  for (Winner& winner : record.winners) {
    for (Bytes* const stored : {&winner.plan, &winner.fallback_plan}) {
      if (stored->empty()) continue;
      Plan plan = decode_plan(*stored);
      for (std::vector<u32>& table : plan.tables) table.insert(table.begin(), 0);
      *stored = encode_plan(plan, operation.weight_format(plan.config.layout));
    }
  }
}

std::set<std::string> stamps_in(const std::string& database) {
  std::set<std::string> stamps;
  for (const Entry& entry : Store::open_to_read(database)->entries()) {
    for (const Winner& winner : entry.winners) stamps.insert(winner.generator);
  }
  return stamps;
}

const std::set<std::string> kOlder{"older"};
std::set<std::string> current() { return {generator_version()}; }

json json_of(const Words& words) { return json::parse(output_of(words + Words{"--json"})); }

}  // namespace

TEST_CASE("a source's digest covers the code that it includes, and no comment", "[service]") {
  const auto digest = [](const char* inner, const char* unused = "") {
    const std::array<EmbeddedFile, 3> files{
        {{"outer", "#include \"inner\"\n// #include \"unused\"\n"},
         {"inner", inner},
         {"unused", unused}}};
    return SourceDigest(files).of("#include \"outer\"\n");
  };
  const char* const plain = "int a = 1;\nint b = a / 2;\n";
  CHECK(digest(plain, "int c;") == digest(plain));
  CHECK(digest("// It's \"a\".\n\nint a = 1;  // one\n/* b\n// */\nint b = a / 2;\n") ==
        digest(plain));
  const auto differing = GENERATE(
      table<const char*, const char*>({{"int a = 1;", "int a = 2;"},
                                       {"f(\"// a\");", "f(\"// b\");"},
                                       {"f(\"\\\"// a\");", "f(\"\\\"// b\");"},
                                       {"f('\"', \"//\", a);", "f('\"', \"//\", b);"},
                                       {"/* // */ int a;", "/* // */ int b;"},
                                       {"int a = 1'000;\nint b;", "int a = 1'000;\nint c;"},
                                       {"#define A\nint b;", "#define A int b;"}}));
  CHECK(digest(std::get<0>(differing)) != digest(std::get<1>(differing)));
}

TEST_CASE("a weight format depends on the packing, and not on the mask", "[service]") {
  const auto format = [](const LinearParameters& options, Layout layout, u64 seed = 0) {
    return Linear(patterns::uniform({256, 256}, {8, 8}, 0.5, seed), options).weight_format(layout);
  };
  CHECK(format({}, Layout::bsr) == format({}, Layout::bsr, 1));
  const std::set formats{
      format({}, Layout::bsr),
      format({}, Layout::bsr16),
      format({}, Layout::dense),
      format({WeightFormat{.quantization = Quantization::fp8}}, Layout::bsr),
      format({WeightFormat{.quantization = Quantization::int8, .group = 8}}, Layout::bsr),
      format({WeightFormat{.quantization = Quantization::int4, .group = 8}}, Layout::bsr)};
  CHECK(formats.size() == 6);
}

TEST_CASE_METHOD(Fixture, "an edit that does not reach a winner leaves it fresh", "[service]") {
  tune({16});
  Edit edit = [](auto /*name*/, const std::string& text) { return text; };
  SECTION("a comment in the generator, or a CPU kernel, changes only the stamp") {}
  SECTION("a comment in every template") {
    edit = [](auto /*name*/, const std::string& text) { return "// More.\n\n" + text; };
  }
  SECTION("another operation's templates") {
    edit = [](std::string_view name, const std::string& text) {
      return contains(name, "attention") ? text + "int more;\n" : text;
    };
  }
  make_older(database, [&](Record& record) { edit_templates(record, edit); });
  device->simulated_compiler.present = false;

  const std::string before = read_text(database);
  Engine reader(device,
                {.database = scratch / "other.db",
                 .read_only_databases = {database},
                 .on_miss = MissPolicy::fail},
                {});
  CHECK(reader.resolve({operation, {16}}).at(0).kernel.info.origin == Origin::tuned);
  CHECK((read_text(database) == before));

  const LinearLayer layer = request({16}, MissPolicy::fail);
  CHECK(layer.kernels()[0].origin == Origin::tuned);
  CHECK(error(layer, 16) == kNoError);
  CHECK(stamps_in(database) == current());
  CHECK(Store::open_to_read(database)->record(key(16)).damage.empty());
}

TEST_CASE_METHOD(Fixture, "an edit that reaches a winner makes it stale", "[service]") {
  tune({16});
  SECTION("the code of a template") {
    make_older(database, [](Record& record) {
      edit_templates(record, [](std::string_view name, const std::string& text) {
        return contains(name, "ptx/") ? text + "int more;\n" : text;
      });
    });
  }
  SECTION("the format of baked tables") {
    make_older(database, [](Record& record) {
      Winner& winner = *std::ranges::find(record.winners, "bsr", &Winner::layout);
      Binary& binary = *std::ranges::find(record.binaries, winner.binaries[0], &Binary::key);
      std::string source(source_in(binary.code));
      source.insert(source.find("[] = {") + 6, "0,");
      binary.key = winner.binaries[0] = binary_key(source, record.key.arch, winner.compiler);
    });
  }
  SECTION("the format of live tables") {
    make_older(database, [&](Record& record) { edit_tables(record, *operation); });
  }
  SECTION("the format of the weights") { make_stale(database); }
  CHECK_THROWS_AS(request({16}, MissPolicy::fail), MissError);
  CHECK(request({16}).kernels()[0].origin == Origin::recompiled);
  CHECK(stamps_in(database) == kOlder);
  CHECK_FALSE(tune({16}).results[0].cached);
}

TEST_CASE_METHOD(Fixture, "live kernels are revalidated too", "[service]") {
  const Pass pass = GENERATE(from_range(kPasses));
  const auto live = live_operation(pass, operation->mask(), {WeightFormat{.live = true}});
  const std::array jobs{TuneJob{"layer", {live, 16}}};
  tune_jobs(jobs);
  make_older(database);
  CHECK(tune_jobs(jobs).results[0].cached);
  CHECK(stamps_in(database) == current());
  make_older(database, [&](Record& record) { edit_tables(record, *live); });
  CHECK_FALSE(tune_jobs(jobs).results[0].cached);
}

TEST_CASE_METHOD(Fixture, "fresh winners keep their families' trials", "[service]") {
  tune({16});
  const Record tuned = Store::open_to_read(database)->record(key(16));
  std::vector<Trial> kept = tuned.trials;
  std::erase_if(kept, [&](const Trial& trial) {
    const std::string family = Config::from_json(trial.config).family;
    return std::ranges::count(tuned.winners, family, &Winner::family) == 0;
  });
  REQUIRE_FALSE(kept.empty());
  make_older(database);
  Store::open_to_write(database)->forget_trials(key(16));
  Store::open_to_write(database)->put_trials({operation, 16}, device->target(), "older",
                                             tuned.trials);
  REQUIRE(Store::open_to_read(database)->trials(key(16), generator_version()).empty());
  CHECK(tune({16}).results[0].cached);
  CHECK(Store::open_to_read(database)->trials(key(16), generator_version()) == kept);
}

TEST_CASE_METHOD(Fixture, "another version's wrong config is not guessed until it has passed",
                 "[service]") {
  const Problem problem{operation, 16};
  const std::string config = all_candidates(problem, device->target()).front().config.to_json();
  const auto is_rejected_after = [&](const std::string& generator, TrialStatus status) {
    Store::open_to_write(database)->put_trials(problem, device->target(), generator,
                                               {{Trial{config, status}}});
    return Databases(database, {}, {}).rejected_configs(key(16)).contains(config);
  };
  CHECK(is_rejected_after("older", TrialStatus::wrong));
  CHECK(is_rejected_after("old", TrialStatus::ok));
  CHECK_FALSE(is_rejected_after(generator_version(), TrialStatus::ok));
}

TEST_CASE_METHOD(Fixture, "a new stamp is not given to winners that were replaced", "[service]") {
  tune({16});
  make_older(database);
  const Record fresh = revalidated_record(*Store::open_to_read(database), key(16));
  REQUIRE(are_current(fresh.winners));
  make_stale(database);
  Store::open_to_write(database)->restamp(key(16), fresh.winners);
  CHECK(stamps_in(database) == kOlder);
}

TEST_CASE_METHOD(Site, "the commands take an older version's fresh winners as their own",
                 "[service]") {
  output_of(tune({3, 6}, "1"));
  output_of(tune({3}, "1") + Words{"--no-measure", "--arch", "sm_80"});
  make_older(database);
  const std::string before = read_text(database);
  const std::string other = scratch / "other.db";
  {
    const Variable no_compiler("MASKFORGE_TEST_COMPILER", "none");
    CHECK(json_of(db({"list", "--stale"})).empty());
    CHECK(json_of(db({"prune", "--stale", "--dry-run"}))["removed"]["winners"] == 0);
    CHECK(json_of(db({"show", "layer6"}))[0]["winners"][0]["source"].is_string());
    CHECK(json_of(db({"verify", "--run"}))["ran"] > 0);
    output_of(tune({3, 6}, "1") + Words{"--check"});
    CHECK(json_of(db({"export", "-o", other}))["problems"] == 3);
  }
  CHECK((read_text(database) == before));
  CHECK(stamps_in(other) == current());

  CHECK(json_of({"db", "merge", other, "--db", database})["sources"][0]["improved"] == 0);
  CHECK(stamps_in(database) == current());

  make_older(database);
  CHECK(json_of(tune({"--stale"}))["results"].empty());
  CHECK(json_of(tune({"--stale", "--no-measure", "--arch", "sm_80"}))["results"].empty());
  CHECK(stamps_in(database) == current());
}

}  // namespace maskforge::test
