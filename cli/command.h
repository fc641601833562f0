// How a subcommand declares itself. Only command.cpp sees the argument parser, whose header is
// slow to compile.
#pragma once

#include <any>
#include <functional>
#include <list>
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

using Text = std::optional<std::string>;
using Words = std::vector<std::string>;

// A command's flags are a struct that derives from this, and declares each flag by its member:
//
//   struct ListFlags : Command {
//     DatabaseFlag database{*this};
//     const bool& stale = flag("--stale", "Only what another version made");
//   };
//
// Values stay text here, and are parsed later with messages of our own.
class Command {
 public:
  // `values` keeps what the parser fills in.
  Command(CLI::App& app, std::list<std::any>& values, const Environment& environment)
      : app_(&app), values_(&values), environment_(&environment) {}

  const Environment& environment() const { return *environment_; }

  Command group(const std::string& name, const std::string& help) const;

  // Adds a subcommand, which is hidden if it has no help.
  template <class Flags>
  void add(const std::string& name, const std::string& help, void (*run)(const Flags&)) const {
    const Command command = subcommand(name, help);
    command.set_action([run, flags = Flags{{command}}] { run(flags); });
  }

  // Each returns where the value will be once the command runs. A name without dashes is
  // positional, and `type` stands for the value in the help.
  const std::string& required(const std::string& name, const std::string& type,
                              const std::string& help) const;
  const Text& option(const std::string& name, const std::string& type,
                     const std::string& help) const;
  // The help goes on to name the default.
  const std::string& option_or(const std::string& name, const std::string& type,
                               const std::string& fallback, const std::string& help = "") const;
  const Words& list(const std::string& name, const std::string& type, const std::string& help,
                    bool is_required = false) const;
  const bool& flag(const std::string& name, const std::string& help) const;
  const bool& json_flag() const { return flag("--json", "Print the result as JSON"); }

 private:
  Command subcommand(const std::string& name, const std::string& help) const;
  void set_action(std::function<void()> action) const;

  template <class Value>
  Value& keep(Value initial) const {
    return std::any_cast<Value&>(values_->emplace_back(std::move(initial)));
  }

  CLI::App* app_;
  std::list<std::any>* values_;
  const Environment* environment_;
};

void add_mask_commands(const Command& root);
void add_mask_make_command(const Command& group);
void add_emit_command(const Command& root);
void add_tune_command(const Command& root);
void add_serve_command(const Command& root);
void add_internal_commands(const Command& root);
void add_run_command(const Command& root);
void add_explain_command(const Command& root);
void add_advise_command(const Command& root);
void add_db_commands(const Command& root);
void add_report_command(const Command& root);
void add_doctor_command(const Command& root);

// The whole program. Returns the exit status: 2 for bad input or usage, 1 for other failures.
int run_program(int argc, const char* const* argv, const Environment& environment);

}  // namespace maskforge::cli
