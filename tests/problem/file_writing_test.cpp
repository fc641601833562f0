#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <set>

#include "base/files.h"
#include "support/catch.h"
#include "support/scratch.h"

namespace maskforge::test {
namespace {

namespace fs = std::filesystem;
using Listing = std::set<std::string>;

void write_text(const std::string& path, std::string_view text) {
  write_file(path, bytes_of(text));
}

Listing names_in(const Scratch& scratch) {
  Listing names;
  for (const auto& file : fs::directory_iterator(scratch / ""))
    names.insert(file.path().filename());
  return names;
}

bool has_nameless_files(const Scratch& scratch) {
  return Descriptor(::open((scratch / "").c_str(), O_TMPFILE | O_WRONLY, 0600)).number() >= 0;
}

}  // namespace

TEST_CASE("a file that is replaced keeps its mode, and a new one gets the usual", "[problem]") {
  const Scratch scratch;
  const auto mode = static_cast<fs::perms>(GENERATE(0600, 0640, 0444, 0777));
  const std::string old = scratch.write("old", "1");
  write_text(scratch / "new", "2");
  CHECK(fs::status(scratch / "new").permissions() == fs::status(old).permissions());
  fs::permissions(old, mode);
  write_text(old, "3");
  CHECK(read_text(old) == "3");
  CHECK(fs::status(old).permissions() == mode);
}

TEST_CASE("a symbolic link stays, and its target is written", "[problem]") {
  const Scratch scratch;
  fs::create_directory(scratch / "runs");
  fs::create_symlink("runs/last", scratch / "latest");
  fs::create_symlink("7", scratch / "runs/last");
  for (const std::string text : {"new", "replaced"}) {
    write_text(scratch / "latest", text);
    CHECK(read_text(scratch / "runs/7") == text);
    CHECK((fs::is_symlink(scratch / "latest") && fs::is_symlink(scratch / "runs/last")));
  }
  fs::create_symlink("loop", scratch / "loop");
  CHECK_REFUSED(write_text(scratch / "loop", ""), "form a loop");
}

TEST_CASE("a killed writer leaves the old file, and no copy", "[problem]") {
  const Scratch scratch;
  const std::string file = scratch.write("m.txt", "old");
  CHECK_FALSE(succeeded(start_child([&] {
    const rlimit limit{100, 100};
    ::setrlimit(RLIMIT_FSIZE, &limit);
    std::signal(SIGXFSZ, [](int /*number*/) { std::raise(SIGKILL); });
    write_text(file, std::string(1000, 'x'));
    return true;
  })));
  CHECK(read_text(file) == "old");
  if (!has_nameless_files(scratch)) write_text(file, "new");
  CHECK(names_in(scratch) == Listing{"m.txt"});
}

TEST_CASE("a writer removes an abandoned draft, and leaves a live one", "[problem]") {
  const Scratch scratch;
  const std::string draft = scratch.write(".m.txt.maskforge-0.part", "half");
  {
    const Descriptor held(::open(draft.c_str(), O_WRONLY));
    REQUIRE(::flock(held.number(), LOCK_EX) == 0);
    write_text(scratch / "m.txt", "first");
    CHECK(read_text(draft) == "half");
    CHECK(read_text(scratch / "m.txt") == "first");
  }
  write_text(scratch / "m.txt", "second");
  CHECK(names_in(scratch) == Listing{"m.txt"});
}

TEST_CASE("writers of one file all succeed, and one of them wins whole", "[problem]") {
  const Scratch scratch;
  const std::string file = scratch / "m.txt";
  std::vector<int> children;
  for (const char letter : {'a', 'b', 'c'}) {
    children.push_back(start_child([&] {
      for (int round = 0; round < 10; ++round) write_text(file, std::string(5000, letter));
      return true;
    }));
  }
  for (const int child : children) CHECK(succeeded(child));
  const std::string text = read_text(file);
  CHECK(text == std::string(5000, text.at(0)));
  CHECK(names_in(scratch) == Listing{"m.txt"});
}

}  // namespace maskforge::test
