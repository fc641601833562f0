#include <fmt/format.h>
#include <unistd.h>

#include <set>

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

struct DoctorFlags : Command {
  DatabaseFlag database{*this};
  const bool& json = json_flag();
};

Problem sample_problem(i64 batch) {
  return {std::make_shared<Linear>(patterns::uniform({256, 256}, {32, 32}, 0.5),
                                   LinearParameters{Arithmetic{.dtype = DType::f16}}),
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
  compiler_for(target).compile(*plan.kernels().front(), target.arch);
  return compiler_for(target).identity() + "; it compiled a kernel";
}

// A write also makes a journal beside the file, and the folders that are missing. Empty if all
// of that is allowed.
std::string why_unwritable(std::filesystem::path path) {
  std::error_code ignored;
  if (is_symlink(path, ignored)) path = path.parent_path() / read_symlink(path, ignored);
  const auto denied = [](const std::filesystem::path& each, int mode) {
    if (::access(each.c_str(), mode) == 0) return std::string();
    const std::string cause = system_error_text();
    return fmt::format("{}: {}", shown(each), cause);
  };
  std::filesystem::path folder = path.parent_path();
  while (!exists(symlink_status(folder, ignored)) && folder.has_relative_path())
    folder = folder.parent_path();
  const std::string denial = denied(folder / "", W_OK | X_OK);
  return denial.empty() && exists(path, ignored) ? denied(path, W_OK) : denial;
}

std::string check_database(const std::filesystem::path& path) {
  const std::unique_ptr<Store> store = Store::open_to_read(path);
  const std::string denial = why_unwritable(path);
  if (!store && !denial.empty()) fail("{} cannot be made, because of {}", shown(path), denial);
  if (!store) return fmt::format("{} (not made yet)", path.string());
  const std::vector<Entry> entries = store->entries();
  const auto missed =
      std::ranges::count_if(entries, [](const Entry& each) { return each.winners.empty(); });
  return fmt::format("{} ({} tuned, {} missed, {})", path.string(), std::ssize(entries) - missed,
                     missed, denial.empty() ? "writable" : "read-only");
}

// Adds what the probe says of the part, or its error. Returns whether it works.
bool check(Json& checks, const std::string& part, const std::function<std::string()>& probe) {
  try {
    const std::string detail = probe();
    checks[part] = {{"ok", true}, {"detail", detail}};
  } catch (const Error& error) {
    checks[part] = {{"ok", false}, {"detail", error.what()}};
  }
  return checks[part]["ok"];
}

struct BackEnd {
  std::string device;
  bool can_run = false;
  bool can_compile = false;
};

BackEnd check_gpus(Json& checks) {
  BackEnd gpu{"cuda"};
#if MASKFORGE_HAS_CUDA
  const bool has_driver = check(checks, "driver", [] {
    return fmt::format("CUDA {}.{}", cuda::driver().version / 1000,
                       cuda::driver().version % 1000 / 10);
  });
  for (int i = 0; has_driver && i < cuda::device_count(); ++i) {
    const std::string spec = fmt::format("cuda:{}", i);
    if (check(checks, spec, [&] { return check_device(spec); }) && !gpu.can_run) gpu = {spec, true};
  }
  gpu.can_compile = check(checks, "nvrtc", [] { return check_compiler(generic_target("sm_80")); });
  check(checks, "cublaslt", cuda::cublas_version);
#else
  check(checks, "cuda", [] { return check_device("cuda"); });
#endif
  return gpu;
}

// The LLVM module also links stored kernels, so without it none runs.
BackEnd check_cpu(Json& checks) {
  const bool ok =
      check(checks, "cpu", [] { return check_device("cpu"); }) &&
      check(checks, "llvm", [] { return check_compiler(open_device("cpu")->target()); });
  return {"cpu", ok, ok};
}

void doctor(const DoctorFlags& flags) {
  const std::filesystem::path database = flags.database.parse();
  Json checks;
  const BackEnd gpu = check_gpus(checks);
  const BackEnd cpu = check_cpu(checks);
  check(checks, "sqlite", [] { return sql::library_version(); });
  check(checks, "database", [&] { return check_database(database); });

  const BackEnd& best = gpu.can_run ? gpu : cpu;
  if (flags.json) {
    return print_json({{"version", version()},
                       {"device", best.device},
                       {"can_run", best.can_run},
                       {"can_compile", best.can_compile},
                       {"can_tune", best.can_run && best.can_compile},
                       {"checks", checks}});
  }
  Table rows{{"part", "state", "detail"}};
  for (const auto& part : checks.items())
    rows.push_back({part.key(), part.value()["ok"] ? "ok" : "missing", part.value()["detail"]});
  print_table(rows);
  fmt::print("\nmaskforge {} can {} on {}.\n", version(),
             !best.can_run      ? "inspect and emit, but not tune or run,"
             : best.can_compile ? "tune and run"
                                : "run tuned kernels, but not compile or tune,",
             best.device);
}

}  // namespace

void add_doctor_command(const Command& root) {
  root.add("doctor", "Say what this machine can do", doctor);
}

}  // namespace maskforge::cli
