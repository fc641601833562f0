#include <fmt/chrono.h>
#include <pthread.h>

#include <csignal>
#include <thread>

#include "cli/output.h"
#include "cli/tune/tune_setup.h"
#include "tuner/service.h"

namespace maskforge::cli {
namespace {

struct ServeFlags : Command {
  DatabaseFlag database{*this};
  DeviceFlags devices{*this};
  SearchFlags search{*this, "Cut each job's search short after about this time"};
  const std::string& poll = option_or("--poll", "SECONDS", "1", "How often to look for misses");
  const bool& once = flag("--once", "Exit when no miss is left to take");
  const bool& json = flag("--json", "Log each job as a line of JSON");
};

// Turns SIGTERM and SIGINT into a request to stop. Threads and workers that start later inherit
// the block on them, so a signal to the whole group is not taken for a candidate's crash.
std::stop_token stop_on_signals() {
  sigset_t signals;
  ::sigemptyset(&signals);
  for (const int each : {SIGTERM, SIGINT}) ::sigaddset(&signals, each);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::stop_source source;
  std::thread([signals, source]() mutable {
    int received = 0;
    ::sigwait(&signals, &received);
    source.request_stop();
  }).detach();
  return source.get_token();
}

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
  const Winner best = job.winners.empty() ? Winner() : job.winners.front();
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
          {"family", text_or_null(best.family)},
          {"time_us", to_json(best.time_us)},
          {"error", text_or_null(job.error)}};
}

// A log that cannot be written is no reason to stop tuning.
void log_to(std::FILE* stream, const std::string& line) {
  std::fputs((line + "\n").c_str(), stream);
  std::fflush(stream);
}

void log_note(const std::string& note) { log_to(stderr, time_of_day() + " " + note); }

void run_service(const ServeFlags& flags) {
  const std::stop_token stop = stop_on_signals();
  std::signal(SIGPIPE, SIG_IGN);
  const std::chrono::duration<double> poll(parse_real("--poll", flags.poll, 0.01, 86'400));
  const auto log_job = [&](const JobReport& job) {
    log_to(stdout, flags.json ? one_line(json_of(job)) : line_of(job));
  };
  const ServiceOptions options{flags.search.parse(), poll, flags.once, log_job, log_note};
  const std::filesystem::path database = flags.database.parse();
  Store::open_to_read(database);  // refuses a foreign file, even where there is no device
  const std::vector<WorkerDevice> devices = flags.devices.open(/*all_by_default=*/true);
  for (const WorkerDevice& each : devices) each.device->compiler().identity();
  Store::open_to_write(database)->check_writable();

  for (const WorkerDevice& each : devices) {
    log_note(fmt::format("serving {} on {}: {}", shown(database), each.device->spec(),
                         printable(each.device->target().device)));
  }
  const i64 failures = serve(database, devices, options, stop);
  if (stop.stop_requested()) return log_note("stopped");
  if (failures > 0) fail("not every miss could be tuned");
}

}  // namespace

void add_serve_command(const Command& root) {
  root.add("serve", "Keep tuning what programs miss, by default on every GPU", run_service);
}

}  // namespace maskforge::cli
