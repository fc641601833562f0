#include <fmt/chrono.h>
#include <pthread.h>

#include <csignal>
#include <thread>

#include "cli/output.h"
#include "cli/tune/tune_setup.h"
#include "tuner/service.h"

namespace maskforge::cli {
namespace {

struct ServeFlags {
  DatabaseFlag database;
  DeviceFlags devices;
  SearchFlags search;
  Text poll;
  bool once = false;
  bool json = false;
};

// Turns SIGTERM and SIGINT into a request to stop. Threads and workers that start later inherit
// the block on them, so a signal to the whole group is not taken for a candidate's crash.
class StopSignals {
 public:
  StopSignals() {
    sigset_t signals;
    ::sigemptyset(&signals);
    for (const int each : {SIGTERM, SIGINT}) ::sigaddset(&signals, each);
    ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    std::thread([signals, source = source_]() mutable {
      int received = 0;
      ::sigwait(&signals, &received);
      source.request_stop();
    }).detach();
  }

  std::stop_token token() const { return source_.get_token(); }

 private:
  std::stop_source source_;
};

std::string time_of_day() {
  return fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", fmt::gmtime(std::time(nullptr)));
}

std::string line_of(const JobReport& job) {
  std::string line = fmt::format("{} {} {} {} by {}, {} requests, {:.1f} s", time_of_day(),
                                 name_of(job.status), printable(job.key.operation),
                                 job.key.text(job.names), job.device, job.requests, job.seconds);
  if (!job.error.empty()) line += ": " + printable(job.error);
  if (!job.winners.empty()) {
    line += fmt::format(": {} us by {}, {} trials", format_time(job.winners[0].time_us),
                        printable(job.winners[0].family), job.trials);
  }
  return line;
}

Json json_of(const JobReport& job) {
  const Winner* const best = job.winners.empty() ? nullptr : job.winners.data();
  return {{"at", time_of_day()},
          {"status", name_of(job.status)},
          {"names", job.names},
          {"mask_hash", job.key.mask_hash},
          {"op", job.key.operation},
          {"parameters", parse_or_text(job.key.parameters)},
          {"batch", job.key.batch},
          {"device", job.key.device},
          {"measured_on", job.device},
          {"requests", job.requests},
          {"seconds", job.seconds},
          {"trials", job.trials},
          {"family", best != nullptr ? Json(best->family) : Json()},
          {"time_us", best != nullptr ? to_json(best->time_us) : Json()},
          {"error", job.error.empty() ? Json() : Json(job.error)}};
}

// A log that cannot be written is no reason to stop tuning.
void log_to(std::FILE* stream, const std::string& line) {
  std::fputs((line + "\n").c_str(), stream);
  std::fflush(stream);
}

void log_note(const std::string& note) { log_to(stderr, time_of_day() + " " + note); }

void run_service(const ServeFlags& flags, const Environment& environment) {
  const StopSignals signals;
  std::signal(SIGPIPE, SIG_IGN);
  const ServiceOptions options{.tuning = flags.search.parse(),
                               .poll = std::chrono::duration<double>(
                                   parse_real("--poll", flags.poll.value_or("1"), 0.01, 86'400)),
                               .once = flags.once,
                               .report =
                                   [&](const JobReport& job) {
                                     log_to(stdout,
                                            flags.json ? one_line(json_of(job)) : line_of(job));
                                   },
                               .note = log_note};
  const std::filesystem::path database = flags.database.parse();
  Store::open_to_read(database);  // refuses a foreign file, even where there is no device
  const std::vector<WorkerDevice> devices =
      (flags.devices.given() ? flags.devices : DeviceFlags{.devices = "all"}).open(environment);
  for (const WorkerDevice& each : devices) each.device->compiler().identity();
  Store::open_to_write(database)->check_writable();

  for (const WorkerDevice& each : devices) {
    log_note(fmt::format("serving {} on {}: {}", printable(database.string()), each.device->spec(),
                         printable(each.device->target().device)));
  }
  const i64 failures = serve(database, devices, options, signals.token());
  if (signals.token().stop_requested()) return log_note("stopped");
  if (failures > 0) fail("not every miss could be tuned");
}

}  // namespace

void add_serve_command(const Command& root, const Environment& environment) {
  const Command command =
      root.command("serve", "Keep tuning what programs miss, by default on every GPU");
  auto& flags = command.on_run<ServeFlags>(run_service, environment);
  flags.database.add_to(command);
  flags.devices.add_to(command);
  flags.search.add_to(command, "Cut each job's search short after about this time");
  command.option("--poll", "SECONDS", flags.poll, "How often to look for misses; 1 by default");
  command.flag("--once", flags.once, "Exit when no miss is left to take");
  command.flag("--json", flags.json, "Log each job as a line of JSON");
}

}  // namespace maskforge::cli
