#include <csignal>
#include <nlohmann/json.hpp>

#include "simulator/device.h"
#include "support/site.h"

namespace maskforge::test {
namespace {

using nlohmann::json;
using Names = std::set<std::string>;

json json_of(const Words& words) { return json::parse(output_of(words + Words{"--json"})); }

// One field of each item.
json column(const json& items, const char* key) {
  json values = json::array();
  for (const json& item : items) values.push_back(item.at(key));
  return values;
}

json json_lines(const std::string& text) {
  json items = json::array();
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) items.push_back(json::parse(line));
  return items;
}

void check_fails(const Words& words, int status, std::string_view cause) {
  const Outcome outcome = run_simulated(words);
  CAPTURE(words);
  CHECK(outcome.status == status);
  CHECK_CONTAINS(outcome.out + outcome.err, cause);
}

const Words kCheck{"--check"};

}  // namespace

TEST_CASE_METHOD(Site, "shards share out all problems, and merge into a whole", "[service]") {
  const std::string whole = database;
  const int first = GENERATE(0, 1);
  Words merge{"db", "merge", "--db", whole};
  for (int shard = first; shard < first + 3; ++shard) {
    database = scratch / fmt::format("part{}.db", shard);
    const std::vector<int> layers = shard == 1 ? std::vector{1, 2, 3} : std::vector{3, 2, 1};
    const json report =
        json_of(tune(layers, "1,16") + Words{"--shard", fmt::format("{}/3", shard)});
    CHECK(column(report["results"], "status") == json{"tuned", "tuned"});
    merge.push_back(database);
  }
  database = whole;
  check_fails(tune({1, 2, 3}, "1,16") + kCheck, 1, "6 of 6 cases are not tuned");
  CHECK_FALSE(std::filesystem::exists(whole));
  CHECK(column(json_of(merge)["sources"], "improved") == json{2, 2, 2});
  CHECK(column(json_of(merge + Words{whole})["sources"], "improved") == json{0, 0, 0, 0});
  output_of(tune({1, 2, 3}, "1,16") + kCheck);
  check_fails(tune({1}, "1,128") + kCheck, 1, "nearest record has batch 16, not 128");
  CHECK(json_of(tune({1}, "1") + Words{"--shard", "1/2"})["results"].empty());
}

TEST_CASE_METHOD(Site, "--check asks for an effort only if it is given", "[service]") {
  output_of(tune({1}, "1"));
  const Variable no_compiler("MASKFORGE_TEST_COMPILER", "none");
  const Words check{"tune", layer(1), "--block", "4", "--batch", "1", "--check", "--db", database};
  CHECK(json_of(check)["results"][0]["status"] == "cached");
  check_fails(check + Words{"--effort", "normal"}, 1, "less effort");
  tamper(database, "UPDATE binaries SET code = x'00'");
  check_fails(check, 1, "fails its checksum");
}

TEST_CASE_METHOD(Site, "like GPUs share the jobs, and each other kind gets them all", "[service]") {
  const Variable gpus("MASKFORGE_TEST_GPUS", "A 10,A 100,A 10");
  const json results = json_of(tune({1, 2}, "1") + Words{"--devices", "all"})["results"];
  CHECK(column(results, "device") == json{"A 10", "A 10", "A 100", "A 100"});
  const json workers = column(results, "measured_on");
  CHECK(std::multiset<std::string>(workers.begin(), workers.end()) ==
        std::multiset<std::string>{"cuda:0", "cuda:1", "cuda:1", "cuda:2"});

  const auto listed = [&](const Words& filter) {
    return json_of(db(Words{"list"} + filter)).size();
  };
  CHECK(listed({"--device", "a 10"}) == 2);
  CHECK(listed({"--device", "cuda:1"}) == 2);
  CHECK(listed({"--device", "sm_90"}) == 4);
  CHECK(listed({"--device", "cpu"}) == 0);
  CHECK(listed({"--name", "layer1"}) == 2);
  CHECK(listed({"--name", "lay*", "--op", "linear"}) == 4);
  CHECK(listed({"--name", "%' OR 1 --"}) == 0);
  CHECK(listed({"--op", "linear_dw"}) == 0);
  const std::string hash = results[0]["mask_hash"];
  CHECK(listed({"--mask", hash.substr(0, 6), "--device", "100"}) == 1);
  const json stats = json_of(db({"stats"}));
  CHECK(stats["masks"] == 2);
  CHECK(stats["winners"] == listed({"--all-layouts"}));
  CHECK(column(stats["devices"], "tuned") == json{2, 2});
}

TEST_CASE_METHOD(Site, "misses go to a file, from which alone they are tuned", "[service]") {
  const std::string misses = scratch / "misses.jsonl";
  const std::string writable = std::exchange(database, scratch.write("not a folder", "") + "/a.db");
  for (const int number : {1, 2, 2}) output_of(run(number) + Words{"--miss-file", misses});
  scratch.write("misses.jsonl", read_text(misses) + read_text(misses).substr(0, 60));
  const Variable named("MASKFORGE_MISS_FILE", misses);
  output_of(run(3));
  for (const int number : {1, 2, 3}) std::filesystem::remove(layer(number));

  database = writable;
  check_fails(tune({misses, "--check"}), 1, "3 of 3");
  const Outcome tuned = run_simulated(tune({misses, "--json"}));
  CHECK_CONTAINS(tuned.err, "line 4 is cut short");
  CHECK(column(json::parse(tuned.out)["results"], "name") == json{"layer2", "layer1", "layer3"});
  CHECK(json_of(run(2) + Words{"--on-miss", "fail"})["origin"] == "tuned");
  CHECK(is_right(2));

  const Variable other("MASKFORGE_TEST_GPUS", "Other GPU");
  CHECK_CONTAINS(run_simulated(tune({misses})).err, "Simulated GPU (sm_90a, 132 SMs): its misses");
  CHECK(json_of(tune({scratch.write("none.jsonl", "")}))["results"].empty());
}

TEST_CASE_METHOD(Site, "serve takes the most requested first, until it is stopped", "[service]") {
  for (const int number : {1, 2, 3, 2, 3, 2}) output_of(run(number));
  {
    const Variable other("MASKFORGE_TEST_GPUS", "Other GPU");
    output_of(run(5));
  }
  Process service(simulated(serve() + Words{"--json"}));
  const auto has_logged = [&](int lines) {
    return eventually([&] { return std::ranges::count(service.out(), '\n') >= lines; });
  };
  REQUIRE(has_logged(3));
  // Misses are best-effort, and the service is looking at the database all the time.
  REQUIRE(eventually([&] { return json_of(run(4))["origin"] == "tuned"; }));
  REQUIRE(has_logged(4));
  const Outcome outcome = service.end_with(SIGTERM);
  CHECK(outcome.status == 0);
  json jobs = json_lines(outcome.out);
  jobs.erase(std::remove_if(jobs.begin(), jobs.end(),
                            [](const json& job) { return job["status"] != "tuned"; }),
             jobs.end());
  CHECK(column(jobs, "names") == json{{"layer2"}, {"layer3"}, {"layer1"}, {"layer4"}});
  CHECK(jobs[0]["requests"] == 3);
  CHECK_CONTAINS(outcome.err, "the misses of Other GPU");
  CHECK(json_of(db({"list", "--misses", "--device", "other"})).size() == 1);
}

TEST_CASE_METHOD(Site, "a job is one service's, until that one dies or stops", "[service]") {
  output_of(run(1));
  std::optional<Process> holder;
  {
    const Variable fault("MASKFORGE_TEST_FAULT", "hang:kernels::");
    holder.emplace(simulated(serve()));
  }
  const std::string processes = fmt::format("/proc/{}/task", holder->id());
  REQUIRE(eventually([&] {
    // It starts compile threads and a worker only for a job that it has claimed.
    return std::distance(std::filesystem::directory_iterator(processes), {}) > 3;
  }));
  CHECK(output_of(serve() + Words{"--once"}).empty());
  const int signal = GENERATE(SIGKILL, SIGTERM);
  const Outcome ended = holder->end_with(signal);
  CHECK(ended.status == (signal == SIGKILL ? -SIGKILL : 0));
  CHECK(contains(ended.out, " stopped linear 'layer1'") == (signal == SIGTERM));
  const json trials = json_of(db({"show", "layer1"}))[0]["trials"];
  CHECK(std::ranges::all_of(trials, [](const json& trial) { return trial["status"] == "ok"; }));
  CHECK_CONTAINS(output_of(serve() + Words{"--once"}), " tuned linear 'layer1'");
}

TEST_CASE_METHOD(Site, "serve has a worker for each device, and outlives a failed job",
                 "[service]") {
  const Variable gpus("MASKFORGE_TEST_GPUS", "A,B,A");
  for (const int number : {1, 2, 3}) output_of(run(number));
  output_of(run(1) + Words{"--device", "cuda:1"});
  {
    const Variable fault("MASKFORGE_TEST_FAULT", "reject:kernels::");
    const Outcome failed = run_simulated(serve() + Words{"--once", "--json"});
    CHECK(failed.status == 1);
    CHECK(column(json_lines(failed.out), "status") == json{"failed", "failed", "failed", "failed"});
  }
  const json jobs = json_lines(output_of(serve() + Words{"--once", "--json"}));
  CHECK(column(jobs, "status") == json{"tuned", "tuned", "tuned", "tuned"});
  for (const json& job : jobs) CHECK((job["device"] == "B") == (job["measured_on"] == "cuda:1"));
  CHECK(json_of(db({"list", "--misses"})).empty());
}

TEST_CASE_METHOD(Site, "after an upgrade, stale winners are marked and renewed", "[service]") {
  output_of(tune({1, 2}, "1"));
  for (const int number : {1, 2}) std::filesystem::remove(layer(number));
  const Words renew{"tune", "--stale", "--db", database};
  CHECK(json_of(renew)["results"].empty());
  const bool templates = GENERATE(false, true);
  const Variable compiler("MASKFORGE_TEST_COMPILER", templates ? "1" : "2");
  if (templates) make_stale(database);
  const std::string cause = templates ? "generator" : "compiler";

  CHECK(column(json_of(db({"list", "--stale"})), "stale_by") == json{cause, cause});
  CHECK_CONTAINS(output_of(db({"list"})), "stale (" + cause);
  CHECK(json_of(db({"stats"}))["stale"] == 2);
  CHECK(json_of(db({"prune", "--stale", "--dry-run"}))["removed"]["problems"] == 2);
  check_fails(renew + kCheck, 1, "2 of 2");
  for (const char* shard : {"0/2", "1/2"}) {
    const json renewed = json_of(renew + Words{"--shard", shard});
    CHECK(column(renewed["results"], "status") == json{"tuned"});
    CHECK((templates || renewed["trials"] > 0));
  }
  const json winners = json_of(db({"list"}));
  CHECK(column(winners, "stale") == json{false, false});
  CHECK(column(winners, "effort") == json{"quick", "quick"});
  CHECK(tuned_names() == Names{"layer1", "layer2"});
}

TEST_CASE_METHOD(Site, "guesses for an absent GPU run on one, and are never tuned", "[service]") {
  const Words absent{"--arch", "sm_90a", "--no-measure"};
  const json guessed = json_of(tune({7}, "1") + absent);
  CHECK(guessed["trials"] == 0);
  CHECK(guessed["results"][0]["status"] == "unmeasured");
  CHECK(json_of(tune({7}, "1") + absent)["compiles"] == 0);
  CHECK(column(json_of(db({"list"})), "measured") == json{false});
  CHECK_CONTAINS(output_of(db({"list"})), "unmeasured");
  const std::string guesses = scratch / "guesses.db";
  output_of(db({"export", "-o", guesses}));
  const Words strict = run(7) + Words{"--on-miss", "fail"};
  {
    const Variable no_compiler("MASKFORGE_TEST_COMPILER", "none");
    CHECK(json_of(strict)["origin"] == "unmeasured");
    CHECK(is_right(7));
    CHECK(json_of(db({"verify", "--run"}))["ran"] == json_of(db({"stats"}))["winners"]);
  }
  check_fails(tune({7}, "1") + kCheck, 1, "device any, not Simulated GPU");
  CHECK_CONTAINS(output_of(serve() + Words{"--once"}), " tuned ");
  output_of(db({"merge", guesses}));
  CHECK(json_of(strict)["origin"] == "tuned");
  CHECK(json_of(db({"prune", "--unmeasured"}))["removed"]["problems"] == 1);
  CHECK(column(json_of(db({"list"})), "measured") == json{true});
}

TEST_CASE_METHOD(Site, "verify --run finds wrong results that no checksum shows", "[service]") {
  output_of(tune({1}, "1"));
  const auto fault = GENERATE(std::pair("wrong", "is wrong"), std::pair("crash", "crashed"));
  const Variable faulty("MASKFORGE_TEST_FAULT", fault.first + std::string(":kernels::"));
  CHECK(json_of(db({"verify"}))["ok"] == true);
  check_fails(db({"verify", "--run"}), 1, fault.second);
  make_stale(database);
  check_fails(db({"verify", "--run"}), 1, "no winner can run");
}

TEST_CASE_METHOD(Site, "show prints all trials and the source that was compiled", "[service]") {
  output_of(tune({1}, "1"));
  tamper(database, "INSERT INTO trials VALUES (1, 'older', '{}', 'hung', NULL, 'long ago')");
  const json shown = json_of(db({"show", "layer1"}))[0];
  CHECK(shown["trials"].size() == json_of(db({"stats"}))["trials"]);
  const auto store = Store::open_to_read(database);
  const std::string compiled(source_in(store->record(store->keys().at(0)).binaries.at(0).code));
  CHECK(shown["winners"][0]["source"] == compiled);
  CHECK_CONTAINS(output_of(db({"show", "layer1"})), compiled);
  const std::string source = output_of(db({"show", "layer1", "--source"}));
  CHECK((source.starts_with("// id 1") && contains(source, compiled)));
  CHECK_FALSE(contains(source, "layer1"));
}

TEST_CASE_METHOD(Site, "prune removes only what is unused or selected", "[service]") {
  output_of(run(0x1234) + Words{"--compact"});
  output_of(tune({1, 2}, "1"));
  tamper(database, "INSERT INTO trials VALUES (1, 'older', '{}', 'hung', NULL, '')");
  const auto removed = [&](const Words& words) {
    return json_of(db(Words{"prune"} + words))["removed"];
  };
  const std::string before = read_text(database);
  const json unused = removed({"--dry-run"});
  CHECK((read_text(database) == before));
  CHECK(removed({}) == unused);
  CHECK(unused["trials"] == 1);
  CHECK(unused["binaries"] > 0);
  CHECK(unused["problems"].get<int>() + unused["winners"].get<int>() == 0);
  CHECK(removed({"--misses"})["masks"] == 1);
  CHECK(removed({"--trials", "--name", "layer2"})["winners"] == 0);
  CHECK(removed({"--name", "layer1"})["problems"] == 1);
  CHECK(json_of(db({"stats"}))["trials"] == 0);
  CHECK(tuned_names() == Names{"layer2"});
  CHECK(read_text(database).size() < before.size());
  output_of(db({"verify", "--run"}));
}

TEST_CASE_METHOD(Site, "an export holds one model's winners, and needs no compiler", "[service]") {
  output_of(tune({1, 2, 3}, "1"));
  output_of(tune({1}, "1") + Words{"--bias"});
  output_of(run(4));
  const std::string shipped = scratch / "shipped.db";
  const Words exporting = db({"export", "--block", "4", "-o", shipped});
  check_fails(exporting + Words{layer(1), layer(4)}, 1, "lacks winners for the layer 'layer4'");
  check_fails(exporting + Words{layer(1), "--batch", "1,2"}, 1, "lacks winners");
  CHECK_FALSE(std::filesystem::exists(shipped));
  check_fails(db({"export", "--block", "4", "--format", "json", "-o", layer(1), layer(1)}), 2,
              "would overwrite the input");
  output_of(exporting + Words{layer(3)});
  CHECK(json_of(exporting + Words{layer(1), layer(2)})["problems"] == 2);

  database = shipped;
  const Variable no_compiler("MASKFORGE_TEST_COMPILER", "none");
  const json stats = json_of(db({"stats"}));
  CHECK(stats["masks"] == 2);
  CHECK(stats["trials"].get<int>() + stats["misses"].get<int>() == 0);
  CHECK(json_of(db({"prune", "--dry-run"}))["removed"]["binaries"] == 0);
  CHECK(json_of(run(2))["origin"] == "tuned");
  CHECK(is_right(2));
  check_fails(run(3), 1, "no database has this mask; and cannot load the simulated compiler");
  check_fails(exporting + Words{layer(1)}, 2, "holds trials or misses");
}

TEST_CASE_METHOD(Site, "exported names stay text, in JSON and in a spreadsheet", "[service]") {
  const std::map<std::string, std::string> cells{{"=cmd|' /c calc'!A0", R"("'=cmd|' /c calc'!A0")"},
                                                 {"+1", R"("'+1")"},
                                                 {"@SUM(A1)", R"x("'@SUM(A1)")x"},
                                                 {"\t-2", "\"'\t-2\""},
                                                 {"0.10", R"("'0.10")"},
                                                 {"dec1", R"("'dec1")"},
                                                 {"True", R"("'True")"},
                                                 {"'x", R"("''x")"},
                                                 {"decoder.1", R"("decoder.1")"},
                                                 {"a,\"b\"\n=c", "\"a,\"\"b\"\"\n=c\""}};
  Record record = made_up_record(1);
  record.names.clear();
  for (const auto& cell : cells) record.names.push_back(cell.first);
  put_records(database, {{record}});
  CHECK(json::parse(output_of(db({"export"})))[0]["names"] == record.names);
  output_of(db({"export", "-o", scratch / "winners.csv"}));
  const std::string csv = read_text(scratch / "winners.csv");
  CHECK(csv == output_of(db({"export", "--format", "csv"})));
  CAPTURE(csv);
  CHECK(csv.starts_with("name,id,mask_hash,"));
  for (const auto& cell : cells) CHECK(contains(csv, "\r\n" + cell.second + ",1,\""));
  CHECK(contains(csv, R"(,256,256,"16x16",128,"linear","{""dtype"":""bf16""}","sm_80",)"));
}

TEST_CASE_METHOD(Site, "the service's commands refuse bad input, and change nothing", "[service]") {
  const std::string misses = scratch / "misses.jsonl";
  output_of(run(1) + Words{"--miss-file", misses});
  const auto altered = [&](const std::string& from, const std::string& to) {
    std::string text = read_text(misses);
    return tune({scratch.write(to + ".jsonl", text.replace(text.find(from), from.size(), to))});
  };
  put_records(scratch / "good.db", {{made_up_record(1)}});
  const Words one = tune({1}, "1");
  const std::string before = read_text(database);
  const std::vector<std::pair<Words, std::string>> cases{
      {one + Words{"--shard", "3"}, "--shard takes I/N"},
      {one + Words{"--shard", "3/2"}, "from 0 to 2"},
      {one + Words{"--shard", "0/0"}, "from 1 to"},
      {one + Words{"--arch", "sm_80"}, "add --no-measure"},
      {one + Words{"--arch", "sm_61", "--no-measure"}, "unknown architecture"},
      {one + Words{"--no-measure", "--verify"}, "--verify runs kernels"},
      {one + Words{"--devices", "cuda:0,cuda:0"}, "twice"},
      {one + Words{"--devices", "all", "--device", "cuda"}, "either"},
      {tune(Words{}), "paths is required"},
      {tune({misses, "--dtype", "f16"}), "no path names one"},
      {tune({scratch.write("text.jsonl", "\n[1]\n")}), "text.jsonl: line 2"},
      {tune({scratch.write("cut.jsonl", read_text(misses).substr(0, 90))}), "cut short"},
      {altered("10100404", "10100804"), "line 1"},
      {altered("10100404", "1010040g"), "hexadecimal"},
      {altered("linear", "pool"), "no operation 'pool'"},
      {altered("\"batch\":1", "\"batch\":0"), "batch"},
      {{"serve", "--poll", "0", "--db", database}, "--poll takes"},
      {db({"merge", scratch / "good.db", scratch / "absent.db"}), "no such file"},
      {db({"merge", scratch / "good.db", misses}), "not a database"},
      {db({"prune", "--name", ""}), "empty"},
      {db({"list", "--mask", "fc1.npy"}), "start of a hash"},
      {db({"export", "-o", database}), "would overwrite"},
      {db({"export", "--format", "csv", "-o", scratch / "good.db"}), "would overwrite"},
      {db({"export", "--format", "db", "-o", misses}), "not a database"},
      {db({"export", "--format", "db"}), "needs --output"},
      {db({"export", "-o", scratch / "winners.xlsx"}), "gives no format"}};
  for (const auto& each : cases) {
    check_fails(each.first, 2, each.second);
    CHECK((read_text(database) == before));
  }
}

}  // namespace maskforge::test
