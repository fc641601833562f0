#include <sched.h>
#include <unistd.h>

#include "cli/flags.h"
#include "cli/model.h"
#include "cli/tune_report.h"
#include "problem/matrix_file.h"
#include "problem/training.h"
#include "runtime/engine.h"
#include "runtime/tune_request.h"
#include "tuner/bench.h"
#include "tuner/worker.h"

namespace maskforge::cli {
namespace {

struct TuneFlags {
  std::vector<std::string> paths;
  Text batches;
  Text max_density;
  MaskFlags mask;
  OperationFlags operation;
  LayoutFlags layout;
  DatabaseFlag database;
  Text device;
  Text effort;
  Text budget;
  Text jobs;
  bool verify = false;
  bool json = false;
};

TuneOptions options_for(const Environment& environment, const Device& device) {
  return {.worker_command = {environment.executable, kWorkerCommand, device.spec()}};
}

// Requests each layer from the database as a program would, and runs it against the reference.
void check_stored(const std::shared_ptr<Device>& device, const std::filesystem::path& database,
                  const Model& model) {
  Engine engine(device, {.database = database, .on_miss = MissPolicy::fail}, {});
  Bench::Staging staging;
  for (const Layer& layer : model.layers) {
    const LayerSettings& settings = layer.settings;
    const LayoutRules rules{settings.compact, settings.layouts};
    for (const auto& operation :
         operations_to_tune(layer.mask, parameters_on(device->target(), settings))) {
      for (const Kernel& kernel :
           engine.request({operation, settings.batches, rules, layer.name})) {
        Bench bench(*device, {operation, kernel.info.batch});
        if (const auto error =
                bench.find_error(kernel.main->plan, *kernel.main->executable, staging)) {
          fail("the stored kernel of {} at batch {} is wrong: {}", excerpt(layer.name),
               kernel.info.batch, *error);
        }
      }
    }
  }
  fmt::print(stderr, "Every layer was loaded from the database, and matches the reference.\n");
}

void tune_files(const TuneFlags& flags, const Environment& environment) {
  // Every input is checked before the database is opened.
  const auto began = std::chrono::steady_clock::now();
  const LayerSettings settings =
      settings_from(flags.mask, flags.operation, flags.layout, flags.batches);
  const auto in_manifest = [](const std::string& path) { return is_manifest(Source(path).file); };
  if (!flags.batches && !std::ranges::all_of(flags.paths, in_manifest)) {
    refuse("--batch is required; see 'maskforge tune --help'");
  }
  const double max_density = parse_real("--max-density", flags.max_density.value_or("0.9"), 0, 1);
  const auto effort = parse_name<Effort>(flags.effort.value_or("normal"));
  const auto threads = static_cast<int>(parse_integer("--jobs", flags.jobs.value_or("0"), 0, 1024));
  std::optional<double> budget_s;
  if (flags.budget) budget_s = parse_real("--budget", *flags.budget, 0, 1e7);
  const std::filesystem::path database = flags.database.parse();

  const Model model = load_model(flags.paths, settings, max_density);
  Store::open_to_read(database);  // refuses a foreign file, even where there is no device
  const std::shared_ptr<Device> device = environment.open_device(flags.device.value_or(""));
  std::vector<TuneJob> jobs;
  for (const Layer& layer : model.layers) {
    if (layer.settings.batches.empty()) {
      refuse("the layer {} has no 'batches'; add them, or give --batch", excerpt(layer.name));
    }
    for (const auto& operation :
         operations_to_tune(layer.mask, parameters_on(device->target(), layer.settings))) {
      for (const i64 batch : layer.settings.batches)
        jobs.push_back({layer.name, {operation, batch}});
    }
  }

  TuneOptions options = options_for(environment, *device);
  options.effort = effort;
  options.budget_s = budget_s;
  options.compile_threads = threads;
  std::size_t done = 0;
  options.progress = [&](const TuneJob& job, const TuneResult& result) {
    print_progress(++done, jobs.size(), job, result);
  };
  const TuneSummary summary = tune(*device, *Store::open_to_write(database), jobs, options);
  if (flags.verify) check_stored(device, database, model);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - began;
  print_report({device->target(), database, model, jobs, summary, elapsed.count()}, flags.json);
}

struct WorkerFlags {
  std::string device;
};

struct NoFlags {};

void answer_tune_request(const Environment& environment) {
  // The thread that started this process may be pinned, but a CPU's key counts its process's cores.
  if (cpu_set_t allowed; ::sched_getaffinity(::getppid(), sizeof allowed, &allowed) == 0) {
    ::sched_setaffinity(0, sizeof allowed, &allowed);
  }
  Channel channel = Channel::to_parent();
  const std::optional<Bytes> message = channel.receive();
  if (!message) return;
  std::string failure;
  try {
    const TuneRequest request = TuneRequest::decode(*message);
    const std::shared_ptr<Device> device = environment.open_device(request.device);
    std::vector<TuneJob> jobs;
    for (const i64 batch : buckets(request.batches))
      jobs.push_back({request.name, {request.operation, batch}});
    tune(*device, *Store::open_to_write(request.database), jobs, options_for(environment, *device));
  } catch (const std::exception& error) {
    failure = error.what();
  }
  channel.send(bytes_of(failure));
}

void add_internal_commands(const Command& root, const Environment& environment) {
  const Command worker = root.hidden_command(kWorkerCommand);
  auto& flags = worker.on_run<WorkerFlags>([&environment](const WorkerFlags& given) {
    Channel channel = Channel::to_parent();
    serve_orders(channel, *environment.open_device(given.device));
  });
  worker.required("device", "DEVICE", flags.device, "");
  root.hidden_command(kTuneRequestCommand).on_run<NoFlags>([&environment](NoFlags /*none*/) {
    answer_tune_request(environment);
  });
}

}  // namespace

void add_tune_commands(const Command& root, const Environment& environment) {
  const Command command = root.command("tune", "Find the fastest kernels and store them");
  auto& flags = command.on_run<TuneFlags>(
      [&environment](const TuneFlags& given) { tune_files(given, environment); });
  command.required("paths", "PATH", flags.paths,
                   "Mask or weight files, checkpoints, folders of them, or JSON manifests");
  command.option("--batch", "M,M,...", flags.batches,
                 "The batches to tune for; required unless a manifest has them");
  command.option("--max-density", "D", flags.max_density,
                 "Skip a checkpoint's matrices that are denser; 0.9 by default");
  flags.mask.add_to(command);
  flags.operation.add_to(command);
  flags.operation.add_training_to(command);
  flags.layout.add_to(command);
  flags.database.add_to(command);
  add_device_flag(command, flags.device);
  command.option("--effort", "LEVEL", flags.effort, all_names<Effort>() + "; normal by default");
  command.option("--budget", "SECONDS", flags.budget,
                 "Cut the searches short to end in about this time");
  command.option("-j,--jobs", "N", flags.jobs, "Compiles at a time; one for each core by default");
  command.flag("--verify", flags.verify, "Then load each layer, run it, and check its result");
  add_json_flag(command, flags.json);
  add_internal_commands(root, environment);
}

}  // namespace maskforge::cli
