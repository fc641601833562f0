#include "cli/tune/tune_setup.h"

#include <atomic>

#include "cli/output.h"
#include "tuner/worker/worker.h"

namespace maskforge::cli {

TuneOptions SearchFlags::parse() const {
  TuneOptions options{
      .effort = parse_name<Effort>(effort.value_or("normal")),
      .compile_threads = static_cast<int>(parse_integer("--jobs", jobs.value_or("0"), 0, 1024))};
  if (budget) options.budget_s = parse_real("--budget", *budget, 0, 1e7);
  return options;
}

WorkerDevice open_worker_device(const Command& command, std::string_view spec) {
  const std::shared_ptr<Device> device = command.environment().open_device(spec);
  return {device, {command.environment().executable, kWorkerCommand, device->spec()}};
}

std::vector<WorkerDevice> DeviceFlags::open(bool all_by_default) const {
  if (device && devices) refuse("give either --device or --devices");
  if (device || (!devices && !all_by_default))
    return {open_worker_device(*this, device.value_or(""))};
  std::vector<std::string> specs;
  if (devices.value_or("all") == "all") {
    specs = environment().local_devices();
  } else {
    for (const std::string_view spec : split_list(*devices)) specs.emplace_back(spec);
  }
  std::vector<WorkerDevice> opened;
  for (const std::string& spec : specs) {
    if (spec.empty()) refuse("--devices takes all, or a list such as cuda:0,cuda:2");
    WorkerDevice next = open_worker_device(*this, spec);
    if (std::ranges::count(opened, next.worker_command, &WorkerDevice::worker_command) > 0)
      refuse("--devices names {} twice", next.device->spec());
    opened.push_back(std::move(next));
  }
  return opened;
}

std::string label_of(const TuneJob& job) {
  const Operation& operation = *job.problem.operation;
  const std::string name =
      job.name.empty() ? "mask " + Key::hash_of(operation.masks()).substr(0, 8) : job.name;
  const bool is_plain = !operation.is_live() && operation.name() == Linear::kName;
  return is_plain ? name : fmt::format("{} ({})", name, operation.name());
}

std::function<void(const TuneJob&, const TuneResult&)> progress_printer(std::size_t jobs,
                                                                        bool json) {
  const auto done = std::make_shared<std::atomic<std::size_t>>(0);
  return [jobs, json, done](const TuneJob& job, const TuneResult& result) {
    const std::size_t number = ++*done;
    if (result.cached || result.winners.empty()) return;
    const Winner& best = result.winners.front();
    if (json) {
      return fmt::print(stderr, "{}\n",
                        one_line({{"done", number},
                                  {"total", jobs},
                                  {"name", job.name},
                                  {"op", job.problem.operation->name()},
                                  {"batch", job.problem.batch},
                                  {"family", best.family},
                                  {"time_us", to_json(best.time_us)}}));
    }
    const std::string energy =
        best.energy ? fmt::format(" and {:.2f} mJ", 1e3 * best.energy->joules) : "";
    const std::string outcome =
        best.time_us ? fmt::format("{:.1f} us{} by {}, best of {} trials on {}", *best.time_us,
                                   energy, best.family, result.trials, result.measured_on)
                     : best.family + ", unmeasured";
    fmt::print(stderr, "[{}/{}] {}, batch {}: {}\n", number, jobs, printable(label_of(job)),
               job.problem.batch, outcome);
  };
}

}  // namespace maskforge::cli
