// What a killed writer leaves, and what becomes of it.

#include <sqlite3.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "support/catch.h"
#include "support/records.h"
#include "support/scratch.h"
#include "tuner/audit.h"

namespace maskforge::test {
namespace {

namespace fs = std::filesystem;

int steps_left = 0;

// Wraps a system call of SQLite's, if this build of it has that one.
template <int kTag, class Result, class... Arguments>
void count_as_step(const char* name) {
  static Result (*real)(Arguments...) = nullptr;
  sqlite3_vfs* const system = sqlite3_vfs_find(nullptr);
  real = reinterpret_cast<decltype(real)>(system->xGetSystemCall(system, name));
  if (real == nullptr) return;
  Result (*const counted)(Arguments...) = [](Arguments... arguments) {
    if (steps_left-- == 0) ::raise(SIGKILL);
    return real(arguments...);
  };
  system->xSetSystemCall(system, name, reinterpret_cast<sqlite3_syscall_ptr>(counted));
}

constexpr int kLastStep = -1;

// Kills a process before its write of that number, or as it removes its journal. False if it had
// finished by then.
bool killed_at(int step, const std::function<void()>& write) {
  const int child = start_child([&] {
    steps_left = std::max(step, 0);
    count_as_step<0, int, const char*>("unlink");
    if (step != kLastStep) {
      count_as_step<1, ssize_t, int, const void*, std::size_t>("write");
      count_as_step<2, ssize_t, int, const void*, std::size_t, off_t>("pwrite");
      count_as_step<3, ssize_t, int, const void*, std::size_t, off64_t>("pwrite64");
    }
    write();
    return true;
  });
  int status = 0;
  ::waitpid(child, &status, 0);
  REQUIRE((status == 0 || WIFSIGNALED(status)));
  return status != 0;
}

struct Crash {
  Scratch scratch;
  std::string live = scratch / "live.db";
  std::string next = scratch / "next.db";
  std::string journal = live + "-journal";

  static void add(const std::string& database, int number, std::size_t bytes = 6000) {
    put_records(database, {{made_up_record(number, bytes)}});
  }

  i64 whole_winners() const {
    const Audit found = audit(*Store::open_to_read(live), nullptr);
    CAPTURE(found.faults);
    CHECK(found.faults.empty());
    return found.winners;
  }
};

}  // namespace

TEST_CASE_METHOD(Crash, "a writer that is killed at any step is undone", "[cache]") {
  // The large one overflows SQLite's cache, and so changes the file before it commits.
  const std::size_t bytes = GENERATE(6000, 3'000'000);
  const bool stamps = GENERATE(true, false);
  add(next, 1);
  const auto write = [&] {
    if (stamps) return add(live, 2, bytes);
    tamper(live, fmt::format("INSERT INTO binaries VALUES ('', '', zeroblob({}))", bytes).c_str());
  };
  const std::string before = read_text(next);
  int step = 0;
  for (; scratch.write("live.db", before), killed_at(step, write); step += bytes > 6000 ? 97 : 1) {
    CAPTURE(step);
    CHECK(whole_winners() == 1);
    CHECK((read_text(live) == before));
    CHECK_FALSE(fs::exists(journal));
  }
  CHECK(step > 10);
}

TEST_CASE_METHOD(Crash, "a VACUUM that is killed is undone", "[cache]") {
  for (int i = 1; i <= 3; ++i) add(live, i);
  tamper(live, "DELETE FROM winners WHERE problem = 1; DELETE FROM binaries WHERE rowid = 1");
  const std::string before = read_text(live);
  for (int step = 0; killed_at(step, [&] { tamper(live, "VACUUM"); }); step += 5) {
    CAPTURE(step);
    CHECK(whole_winners() == 2);
    CHECK((read_text(live) == before));
  }
}

TEST_CASE_METHOD(Crash, "a journal is not played into the file that replaced its own", "[cache]") {
  const bool renamed = GENERATE(true, false);
  SECTION("an unrelated one with as many commits") {
    add(live, 1);
    add(next, 3, 20'000);
    add(next, 4);
  }
  SECTION("a copy that has had one commit since") {
    add(live, 1);
    fs::copy_file(live, next);
    add(next, 3, 20'000);
  }
  SECTION("one that was still being made") {
    add(next, 3);
    add(next, 4);
  }
  REQUIRE(killed_at(kLastStep, [&] { add(live, 2); }));
  REQUIRE(fs::exists(journal));
  const std::string expected = read_text(next);
  if (renamed) {
    fs::rename(next, live);
  } else {
    fs::copy_file(next, live, fs::copy_options::overwrite_existing);
  }
  CHECK(whole_winners() == 2);
  CHECK((read_text(live) == expected));
  CHECK_FALSE(fs::exists(journal));
}

TEST_CASE_METHOD(Crash, "a journal that is copied with its database still serves it", "[cache]") {
  add(next, 1);
  const std::string before = read_text(next);
  REQUIRE(killed_at(kLastStep, [&] { add(next, 2); }));
  fs::copy_file(next, live);
  fs::copy_file(next + "-journal", journal);
  CHECK(whole_winners() == 1);
  CHECK((read_text(live) == before));
}

TEST_CASE_METHOD(Crash, "a reader leaves a living writer's journal alone", "[cache]") {
  add(live, 1);
  sql::Connection writer(live, sql::Connection::Mode::existing, Store::kLockTimeout);
  sql::Transaction transaction(writer, sql::Transaction::Kind::write);
  writer.run("DELETE FROM winners");
  CHECK(whole_winners() == 1);
  CHECK(fs::exists(journal));
  transaction.commit();
  CHECK(whole_winners() == 0);
}

TEST_CASE_METHOD(Crash, "a reader that cannot undo a write names the journal", "[cache]") {
  add(live, 1);
  REQUIRE(killed_at(kLastStep, [&] { add(live, 2); }));
  CHECK_REFUSED(Store::open_peer(live, Store::kLockTimeout), "a killed writer left the journal");
  fs::permissions(live, static_cast<fs::perms>(GENERATE(0444, 0666)));
  fs::permissions(journal, static_cast<fs::perms>(GENERATE(0444, 0666)));
  fs::permissions(scratch / "", static_cast<fs::perms>(0555));
  CHECK(succeeded(start_child([&] {
    constexpr uid_t kNobody = 65534;
    if (::geteuid() == 0 && ::setuid(kNobody) != 0) return false;
    const std::string error = error_of<Error>([&] { Store::open_to_read(live); });
    return contains(error, journal) && contains(error, "maskforge db verify");
  })));
  fs::permissions(scratch / "", fs::perms::owner_all);
  for (const std::string& file : {live, journal}) fs::permissions(file, fs::perms::owner_all);
  CHECK(whole_winners() == 1);
}

}  // namespace maskforge::test
