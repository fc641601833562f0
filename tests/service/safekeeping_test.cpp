// Commands that could lose a database or a part of it.

#include <nlohmann/json.hpp>
#include <sstream>

#include "support/site.h"

namespace maskforge::test {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

void check_refused(const Words& words, std::string_view cause) {
  const Outcome outcome = run_simulated(words);
  CAPTURE(words);
  CHECK(outcome.status == 2);
  CHECK_CONTAINS(outcome.err, cause);
}

// A home folder that several machines share.
struct SharedHome : Site {
  Variable cache{"XDG_CACHE_HOME", scratch / "home/.cache"};
  Variable unnamed{"MASKFORGE_DB", ""};

  std::string file(const std::string& name) const {
    return scratch / ("home/.cache/maskforge/" + name);
  }

  // With the default database.
  static json on(const std::string& host, Words words) {
    const Variable machine("MASKFORGE_TEST_HOST", host);
    const auto flag = std::ranges::find(words, "--db");
    words.erase(flag, flag + 2);
    return json::parse(output_of(words + Words{"--json"}));
  }
};

}  // namespace

TEST_CASE_METHOD(Site, "no output takes the place of a database", "[service]") {
  output_of(tune({1}, "1"));
  const std::string before = read_text(database);
  const auto kept = [&](const std::string& name) { return scratch.write(name, before); };
  Words running = run(1, "kept.");
  kept("kept.y.npy");
  const Words emit{"emit", layer(1), "--block", "4", "--arch", "sm_80", "--batch", "1", "--cubin"};
  for (const Words& words :
       {emit + Words{kept("a.db")},
        running,
        {"mask", "make", "uniform", "--shape", "8", "--block", "4", "-o", kept("b.npy")},
        {"mask", "show", layer(1), "-o", kept("c.svg")},
        {"report", "--db", database, "-o", kept("d.db")},
        db({"export", "--format", "json", "-o", kept("e.db")})}) {
    check_refused(words, "would overwrite a database");
  }
  for (const char* name : {"a.db", "kept.y.npy", "b.npy", "c.svg", "d.db", "e.db"})
    CHECK((read_text(scratch / name) == before));
  check_refused(emit + Words{layer(1)}, "would overwrite the input");
}

TEST_CASE_METHOD(Site, "an export replaces an export, and no winners that exist only there",
                 "[service]") {
  const std::string other = scratch / "other.db";
  const std::string shipped = scratch / "shipped.db";
  put_records(database, {{made_up_record(1)}});
  put_records(other, {{made_up_record(2)}});
  check_refused(db({"export", "-o", other}), "holds winners for 'made2'");

  output_of({"db", "export", "--db", other, "-o", shipped});
  output_of(db({"export", "-o", shipped}));
  const std::string exported = read_text(shipped);
  output_of(db({"export", "-o", shipped}));
  CHECK((read_text(shipped) == exported));

  output_of({"db", "merge", other, "--db", shipped});
  check_refused(db({"export", "-o", shipped}), "holds winners for 'made2'");
  output_of(db({"merge", other}));
  output_of(db({"export", "-o", shipped}));
}

TEST_CASE_METHOD(Site, "pruning a name keeps what another layer shares", "[service]") {
  Record record = made_up_record(1);
  record.names = {"fc1", "fc2", "head"};
  put_records(database, {{record}});
  CHECK_CONTAINS(output_of(db({"prune", "--name", "fc1", "--dry-run"})), "fc2,head");
  const json result = json::parse(output_of(db({"prune", "--name", "fc?", "--json"})));
  CHECK(result["removed"]["winners"] == 0);
  CHECK(result["kept_for"] == json{"head"});
  CHECK(tuned_names() == std::set<std::string>{"head"});
  output_of(db({"prune", "--name", "head"}));
  CHECK(Store::open_to_read(database)->counts().winners == 0);
}

TEST_CASE_METHOD(Site, "a list has short lines, however many names a problem has", "[service]") {
  Record many = made_up_record(1);
  Record lengthy = made_up_record(2);
  many.names.clear();
  for (int i = 0; i < 100; ++i) many.names.push_back(fmt::format("model.layers.{}.mlp.up_proj", i));
  lengthy.names = {std::string(3000, 'x') + ".tail"};
  put_records(database, {{many, lengthy}});
  const std::string table = output_of(db({"list"}));
  CHECK_CONTAINS(table, "model.layers.0.mlp.up_proj +99");
  CHECK_CONTAINS(table, "x.tail");
  std::istringstream lines(table);
  for (std::string line; std::getline(lines, line);) CHECK(line.size() < 180);
  CHECK(json::parse(output_of(db({"list", "--json"})))[0]["names"].size() == 100);
}

TEST_CASE_METHOD(Site, "doctor says if the database cannot be made", "[service]") {
  const auto check = [](const std::string& path) {
    return json::parse(output_of({"doctor", "--json", "--db", path}))["checks"]["database"];
  };
  CHECK(check(scratch / "new/folder/k.db")["ok"] == true);
  const json blocked = check(scratch.write("file", "") + "/cache/k.db");
  CHECK(blocked["ok"] == false);
  CHECK_CONTAINS(blocked["detail"].get<std::string>(), "Not a directory");
}

TEST_CASE_METHOD(SharedHome, "on NFS each machine writes its own file, and reads them all",
                 "[service]") {
  database = file("kernels.db");
  output_of(tune({1}, "1"));
  CHECK(on("a", tune({2}, "1"))["database"] == file("kernels.a.db"));
  const std::string others = read_text(database) + read_text(file("kernels.a.db"));
  for (const int number : {1, 2, 3}) {
    CHECK(on("b", run(number))["origin"] == (number == 3 ? "heuristic" : "tuned"));
    CHECK(is_right(number));
  }
  CHECK((read_text(database) + read_text(file("kernels.a.db")) == others));
  CHECK(on("b", db({"list", "--misses"})).size() == 1);
}

TEST_CASE_METHOD(SharedHome, "the guesses of a machine that is long gone are removed",
                 "[service]") {
  on("tuner", tune({1}, "1"));
  for (const char* host : {"gone", "idle"}) on(host, run(2));
  for (const char* name : {"kernels.tuner.db", "kernels.gone.db"})
    fs::last_write_time(file(name), fs::file_time_type::clock::now() - std::chrono::days(40));
  on("new", run(2));
  CHECK(fs::exists(file("kernels.tuner.db")));
  CHECK(fs::exists(file("kernels.idle.db")));
  CHECK_FALSE(fs::exists(file("kernels.gone.db")));
}

}  // namespace maskforge::test
