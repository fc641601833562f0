#include "cli/command.h"

#include <CLI/CLI.hpp>
#include <csignal>

#include "base/fields.h"
#include "maskforge/library.h"
#include "runtime/os/process.h"

namespace maskforge::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kBadInput = 2;

int complain(std::string_view message, int status) {
  fmt::print(stderr, "maskforge: error: {}\n", message);
  return status;
}

// The parser reports a missing argument before an unknown one, but a typo causes both.
std::string describe(const CLI::App& app, const CLI::ParseError& error) {
  std::string command = "maskforge";
  for (const CLI::App* level = &app; !level->get_subcommands().empty();) {
    level = level->get_subcommands().front();
    command += " " + level->get_name();
  }
  const std::vector<std::string> unknown = app.remaining(true);
  const std::string cause =
      unknown.empty() ? printable(error.what()) : "unknown argument " + excerpt(unknown.front());
  return fmt::format("{}; see '{} --help'", cause, command);
}

// The Python package sets this for the commands that it waits for. Their children must not see it.
void follow_parent() {
  constexpr const char* kVariable = "MASKFORGE_PARENT";
  const char* const id = std::getenv(kVariable);
  if (id == nullptr) return;
  end_with_parent(static_cast<pid_t>(parse_integer(kVariable, id, 1, INT32_MAX)));
  ::unsetenv(kVariable);
}

}  // namespace

Command Command::group(const std::string& name, const std::string& help) const {
  return {*app_->add_subcommand(name, help)->require_subcommand(1), *values_, *environment_};
}

Command Command::subcommand(const std::string& name, const std::string& help) const {
  CLI::App& app = *app_->add_subcommand(name, help)->require_subcommand(0, 0);
  if (help.empty()) app.group("");
  return {app, *values_, *environment_};
}

const std::string& Command::required(const std::string& name, const std::string& type,
                                     const std::string& help) const {
  std::string& value = keep(std::string());
  app_->add_option(name, value, help)->type_name(type)->required();
  return value;
}

const Text& Command::option(const std::string& name, const std::string& type,
                            const std::string& help) const {
  Text& value = keep(Text());
  const auto set = [&value](const std::string& given) { value = given; };
  app_->add_option_function<std::string>(name, set, help)->type_name(type);
  return value;
}

const std::string& Command::option_or(const std::string& name, const std::string& type,
                                      const std::string& fallback, const std::string& help) const {
  std::string& value = keep(fallback);
  app_->add_option(name, value, (help.empty() ? "" : help + "; ") + fallback + " by default")
      ->type_name(type);
  return value;
}

const Words& Command::list(const std::string& name, const std::string& type,
                           const std::string& help, bool is_required) const {
  Words& values = keep(Words());
  app_->add_option(name, values, help)->type_name(type)->required(is_required);
  return values;
}

const bool& Command::flag(const std::string& name, const std::string& help) const {
  bool& value = keep(false);
  app_->add_flag(name, value, help);
  return value;
}

void Command::set_action(std::function<void()> action) const { app_->callback(std::move(action)); }

int run_program(int argc, const char* const* argv, const Environment& environment) {
  std::signal(SIGXFSZ, SIG_IGN);  // a limit on file sizes is then an error like a full disk
  CLI::App app("Generates, tunes and stores kernels for block-sparse layers.", "maskforge");
  try {
    follow_parent();
    app.set_version_flag("--version", fmt::format("maskforge {}", version()));
    app.require_subcommand(1);
    std::list<std::any> values;
    const Command root(app, values, environment);
    add_mask_commands(root);
    add_emit_command(root);
    add_tune_command(root);
    add_serve_command(root);
    add_run_command(root);
    add_explain_command(root);
    add_advise_command(root);
    add_db_commands(root);
    add_report_command(root);
    add_doctor_command(root);
    add_internal_commands(root);
    app.parse(argc, argv);
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) fail("cannot write the output");
    return 0;
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    return complain(describe(app, error), kBadInput);
  } catch (const InputError& error) {
    return complain(error.what(), kBadInput);
  } catch (const std::bad_alloc&) {
    return complain("out of memory", kFailure);
  } catch (const std::exception& error) {
    return complain(error.what(), kFailure);
  }
}

}  // namespace maskforge::cli
