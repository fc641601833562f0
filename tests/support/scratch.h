// Temporary files, environment variables and child commands.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "base/basics.h"

namespace maskforge::test {

// A folder that goes away with this object.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  std::string operator/(const std::string& name) const { return folder_ / name; }
  // Returns the file's path.
  std::string write(const std::string& name, std::string_view content) const;
  std::string write_npy(const std::string& name, const std::vector<i64>& shape,
                        const std::vector<float>& values) const;

 private:
  std::filesystem::path folder_;
};

std::string read_text(const std::filesystem::path& path);
std::vector<double> read_npy(const std::filesystem::path& path);

// Sets a variable for its lifetime.
class Variable {
 public:
  Variable(std::string name, const std::string& value);
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable();

 private:
  std::string name_;
  std::optional<std::string> before_;
};

struct Outcome {
  int status = 0;
  std::string out;
  std::string err;
};

// A command in the background. It is killed with this object.
class Process {
 public:
  explicit Process(const std::vector<std::string>& words);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  int id() const { return id_; }
  // So far.
  std::string out() const;
  // A status below 0 is a signal.
  Outcome wait();
  Outcome end_with(int signal);

 private:
  Scratch scratch_;
  int id_ = 0;
};

// Waits until `condition` holds. False if it has not after a minute.
bool eventually(const std::function<bool()>& condition);

Outcome run_command(const std::vector<std::string>& words);

// The real command, and the same command on a simulated GPU.
Outcome run_maskforge(std::vector<std::string> arguments);
Outcome run_simulated(std::vector<std::string> arguments);
std::string program_path(const std::string& name);

// Runs `body` in a forked process, which succeeds if it returns true.
int start_child(const std::function<bool()>& body);
bool succeeded(int child);

// Runs statements on a database behind the store's back.
void tamper(const std::string& database, const char* statements);

}  // namespace maskforge::test
