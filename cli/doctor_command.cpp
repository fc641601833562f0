#include <fmt/format.h>
#include <unistd.h>

#include <set>

#include "base/files.h"
#include "cache/store.h"
#include "cli/flags.h"
#include "cli/output.h"
#include "generator/family.h"
#include "maskforge/library.h"
#include "maskforge/patterns.h"

#if MASKFORGE_HAS_CUDA
#include "runtime/cuda/cublas.h"
#include "runtime/cuda/device.h"
#endif

namespace maskforge::cli {
namespace {

struct DoctorFlags {
  DatabaseFlag database;
  bool json = false;
};

Problem sample_problem(i64 batch) {
  return {std::make_shared<Linear>(patterns::uniform({256, 256}, {32, 32}, 0.5),
                                   LinearParameters{.dtype = DType::f16}),
          batch};
}

std::string check_device(const std::string& spec) {
  const Target target = open_device(spec)->target();
  std::set<std::string> families;
  for (const i64 batch : {1, 256}) {
    for (const Candidate& each : all_candidates(sample_problem(batch), target))
      families.insert(each.config.family);
  }
  return fmt::format("{}, {}, {} {}; kernel families: {}", target.device, target.arch,
                     target.processors, target.is_cpu() ? "cores" : "SMs",
                     fmt::join(families, ", "));
}

std::string check_compiler(const Target& target) {
  const Problem problem = sample_problem(256);
  const Config config = fallback_config(all_candidates(problem, target), Layout::bsr);
  const Plan plan = make_plan(problem, target, config, Binding::live);
  compiler_for(target).compile(plan.kernels().front()->source, target.arch);
  return compiler_for(target).identity() + "; it compiled a kernel";
}

// A write also makes a journal beside the file, and the folders that are missing. Says why it
// cannot.
std::string write_obstacle(std::filesystem::path path) {
  std::error_code ignored;
  if (is_symlink(path, ignored)) path = path.parent_path() / read_symlink(path, ignored);
  const auto denied = [](const std::filesystem::path& each, int mode) {
    if (::access(each.c_str(), mode) == 0) return std::string();
    const std::string cause = system_error_text();
    return fmt::format("{}: {}", printable(each.string()), cause);
  };
  std::filesystem::path folder = path.parent_path();
  while (!exists(symlink_status(folder, ignored)) && folder.has_relative_path())
    folder = folder.parent_path();
  const std::string obstacle = denied(folder / "", W_OK | X_OK);
  return obstacle.empty() && exists(path, ignored) ? denied(path, W_OK) : obstacle;
}

std::string check_database(const std::filesystem::path& path) {
  const std::unique_ptr<Store> store = Store::open_to_read(path);
  const std::string obstacle = write_obstacle(path);
  if (!store && !obstacle.empty())
    fail("{} cannot be made, because of {}", printable(path.string()), obstacle);
  if (!store) return fmt::format("{} (not made yet)", path.string());
  const std::vector<Entry> entries = store->entries();
  const auto missed =
      std::ranges::count_if(entries, [](const Entry& each) { return each.winners.empty(); });
  return fmt::format("{} ({} tuned, {} missed, {})", path.string(), std::ssize(entries) - missed,
                     missed, obstacle.empty() ? "writable" : "read-only");
}

struct Checks {
  Json json = Json::object();
  std::vector<std::vector<std::string>> rows{{"part", "state", "detail"}};

  bool run(const std::string& part, const std::function<std::string()>& probe) {
    bool ok = true;
    std::string detail;
    try {
      detail = probe();
    } catch (const Error& error) {
      ok = false;
      detail = error.what();
    }
    json[part] = {{"ok", ok}, {"detail", detail}};
    rows.push_back({part, ok ? "ok" : "missing", detail});
    return ok;
  }
};

struct BackEnd {
  std::string device;
  bool can_run = false;
  bool can_compile = false;
};

BackEnd check_gpus(Checks& checks) {
  BackEnd gpu{"cuda"};
#if MASKFORGE_HAS_CUDA
  const bool has_driver = checks.run("driver", [] {
    return fmt::format("CUDA {}.{}", cuda::driver().version / 1000,
                       cuda::driver().version % 1000 / 10);
  });
  for (int i = 0; has_driver && i < cuda::device_count(); ++i) {
    const std::string spec = fmt::format("cuda:{}", i);
    if (checks.run(spec, [&] { return check_device(spec); }) && !gpu.can_run) gpu = {spec, true};
  }
  gpu.can_compile = checks.run("nvrtc", [] { return check_compiler(generic_target("sm_80")); });
  checks.run("cublaslt", cuda::cublas_version);
#else
  checks.run("cuda", [] { return check_device("cuda"); });
#endif
  return gpu;
}

// The LLVM module also links stored kernels, so without it none runs.
BackEnd check_cpu(Checks& checks) {
  const bool ok = checks.run("cpu", [] { return check_device("cpu"); }) &&
                  checks.run("llvm", [] { return check_compiler(open_device("cpu")->target()); });
  return {"cpu", ok, ok};
}

void doctor(const DoctorFlags& flags) {
  const std::filesystem::path database = flags.database.parse();
  Checks checks;
  const BackEnd gpu = check_gpus(checks);
  const BackEnd cpu = check_cpu(checks);
  checks.run("sqlite", [] { return sql::library_version(); });
  checks.run("database", [&] { return check_database(database); });

  const BackEnd& best = gpu.can_run ? gpu : cpu;
  if (flags.json) {
    return print_json({{"version", version()},
                       {"device", best.device},
                       {"can_run", best.can_run},
                       {"can_compile", best.can_compile},
                       {"can_tune", best.can_run && best.can_compile},
                       {"checks", checks.json}});
  }
  print_table(checks.rows);
  fmt::print("\nmaskforge {} can {} on {}.\n", version(),
             !best.can_run      ? "inspect and emit, but not tune or run,"
             : best.can_compile ? "tune and run"
                                : "run tuned kernels, but not compile or tune,",
             best.device);
}

}  // namespace

void add_doctor_command(const Command& root) {
  const Command command = root.command("doctor", "Say what this machine can do");
  auto& flags = command.on_run<DoctorFlags>(doctor);
  flags.database.add_to(command);
  add_json_flag(command, flags.json);
}

}  // namespace maskforge::cli
