// How a subcommand declares itself. Only command.cpp sees the argument parser, whose header is
// slow to compile.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "runtime/device.h"

namespace CLI {
class App;
}

namespace maskforge::cli {

// What a command takes from its surroundings, so that tests can supply their own.
struct Environment {
  std::function<std::shared_ptr<Device>(std::string_view spec)> open_device;
  std::string executable;  // this program
  std::function<std::vector<std::string>()> local_devices = maskforge::local_devices;
  std::function<const Compiler&(const Target&)> compiler_for = maskforge::compiler_for;
};

// Values stay text here. The functions of flags.h parse them, with messages of our own.
class Command {
 public:
  explicit Command(CLI::App& app) : app_(&app) {}

  Command group(const std::string& name, const std::string& help) const;
  Command command(const std::string& name, const std::string& help) const;
  Command hidden_command(const std::string& name) const;

  // A name without dashes is positional. `type` stands for the value in the help.
  void required(const std::string& name, const std::string& type, std::string& value,
                const std::string& help) const;
  void required(const std::string& name, const std::string& type, std::vector<std::string>& values,
                const std::string& help) const;
  void option(const std::string& name, const std::string& type, std::optional<std::string>& value,
              const std::string& help) const;
  void option(const std::string& name, const std::string& type, std::vector<std::string>& values,
              const std::string& help) const;
  void flag(const std::string& name, bool& value, const std::string& help) const;

  // Makes a command's flags, which live as long as the parser, and has `run` called with them.
  template <class Flags, class Run>
  Flags& on_run(Run run) const {
    auto flags = std::make_shared<Flags>();
    set_action([flags, run] { run(*flags); });
    return *flags;
  }

  // The same for a `run` that also takes the environment, which outlives the parser.
  template <class Flags, class Run>
  Flags& on_run(Run run, const Environment& environment) const {
    return on_run<Flags>([run, &environment](const Flags& flags) { run(flags, environment); });
  }

 private:
  void set_action(std::function<void()> action) const;

  CLI::App* app_;
};

void add_mask_commands(const Command& root);
void add_mask_make_command(const Command& group);
void add_emit_command(const Command& root);
void add_tune_command(const Command& root, const Environment& environment);
void add_serve_command(const Command& root, const Environment& environment);
void add_internal_commands(const Command& root, const Environment& environment);
void add_run_command(const Command& root, const Environment& environment);
void add_explain_command(const Command& root, const Environment& environment);
void add_advise_command(const Command& root, const Environment& environment);
void add_db_commands(const Command& root, const Environment& environment);
void add_report_command(const Command& root, const Environment& environment);
void add_doctor_command(const Command& root);

// The whole program. Returns the exit status: 2 for bad input or usage, 1 for other failures.
int run_program(int argc, const char* const* argv, const Environment& environment);

}  // namespace maskforge::cli
