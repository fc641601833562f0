#include "support/scratch.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "base/files.h"
#include "cache/sqlite.h"
#include "io/formats/npy.h"

namespace maskforge::test {
namespace fs = std::filesystem;

Scratch::Scratch() {
  std::string pattern = fs::temp_directory_path() / "maskforge-test-XXXXXX";
  if (::mkdtemp(pattern.data()) == nullptr) fail("mkdtemp: {}", system_error_text());
  folder_ = pattern;
}

Scratch::~Scratch() {
  std::error_code ignored;
  fs::permissions(folder_, fs::perms::owner_all, ignored);
  fs::remove_all(folder_, ignored);
}

std::string Scratch::write(const std::string& name, std::string_view content) const {
  fs::create_directories((folder_ / name).parent_path());
  std::ofstream file(folder_ / name, std::ios::binary);
  if (!(file << content << std::flush)) fail("cannot write {}", name);
  return folder_ / name;
}

std::string Scratch::write_npy(const std::string& name, const std::vector<i64>& shape,
                               const std::vector<float>& values) const {
  return write(name, text_of(format_npy("<f4", shape, bytes_of(values))));
}

std::string read_text(const fs::path& path) {
  return std::string(text_of(MappedFile(path).bytes()));
}

std::vector<double> read_npy(const fs::path& path) {
  return parse_npy(MappedFile(path).bytes()).values();
}

Variable::Variable(std::string name, const std::string& value) : name_(std::move(name)) {
  if (const char* const old = std::getenv(name_.c_str())) before_ = old;
  ::setenv(name_.c_str(), value.c_str(), 1);
}

Variable::~Variable() {
  if (before_) {
    ::setenv(name_.c_str(), before_->c_str(), 1);
  } else {
    ::unsetenv(name_.c_str());
  }
}

Process::Process(const std::vector<std::string>& words) {
  const std::string out = scratch_ / "out";
  const std::string err = scratch_ / "err";
  std::vector<char*> arguments;
  for (const std::string& word : words) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  ::posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, out.c_str(), O_WRONLY | O_CREAT,
                                     0600);
  ::posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, err.c_str(), O_WRONLY | O_CREAT,
                                     0600);
  const int error =
      ::posix_spawnp(&id_, arguments[0], &actions, nullptr, arguments.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail("cannot run {}", words[0]);
}

Process::~Process() {
  if (id_ != 0 && ::kill(id_, SIGKILL) == 0) ::waitpid(id_, nullptr, 0);
}

std::string Process::out() const { return read_text(scratch_ / "out"); }

Outcome Process::wait() {
  int status = 0;
  if (id_ == 0 || ::waitpid(std::exchange(id_, 0), &status, 0) < 0) fail("a command is lost");
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), out(),
          read_text(scratch_ / "err")};
}

Outcome Process::end_with(int signal) {
  if (id_ != 0) ::kill(id_, signal);
  return wait();
}

bool eventually(const std::function<bool()>& condition) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > end) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return true;
}

Outcome run_command(const std::vector<std::string>& words) { return Process(words).wait(); }

std::string program_path(const std::string& name) {
  return fs::read_symlink("/proc/self/exe").parent_path() / name;
}

Outcome run_maskforge(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), program_path("maskforge"));
  return run_command(arguments);
}

Outcome run_simulated(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), program_path("maskforge_simulated"));
  return run_command(arguments);
}

int start_child(const std::function<bool()>& body) {
  const pid_t child = ::fork();
  if (child < 0) fail("fork: {}", system_error_text());
  if (child > 0) return child;
  try {
    ::_exit(body() ? 0 : 1);
  } catch (const std::exception& error) {
    fmt::print(stderr, "in a child: {}\n", error.what());
    ::_exit(1);
  }
}

bool succeeded(int child) {
  int status = 0;
  return ::waitpid(child, &status, 0) == child && status == 0;
}

void tamper(const std::string& database, const char* statements) {
  sql::Connection(database, sql::Connection::Mode::create, std::chrono::seconds(10))
      .run_script(statements);
}

}  // namespace maskforge::test
