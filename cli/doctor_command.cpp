#include <fmt/format.h>
#include <unistd.h>

#include <set>

#include "cache/store.h"
#include "cli/flags.h"
#include "cli/output.h"
#include "generator/family.h"
#include "maskforge/library.h"
#include "runtime/cuda/cublas.h"
#include "runtime/cuda/device.h"
#include "runtime/cuda/nvrtc.h"

namespace maskforge::cli {
namespace {

struct DoctorFlags {
  DatabaseFlag database;
  bool json = false;
};

Problem sample_problem() {
  return {std::make_shared<Linear>(Mask::uniform({256, 256}, {32, 32}, 0.5),
                                   LinearParameters{.dtype = DType::f16}),
          256};
}

std::string check_driver() {
  return fmt::format("CUDA {}.{}", cuda::driver().version / 1000,
                     cuda::driver().version % 1000 / 10);
}

std::string check_device(int ordinal) {
  const Target target = cuda::open_device(ordinal)->target();
  std::set<std::string> families;
  for (const Candidate& each : all_candidates(sample_problem(), target))
    families.insert(each.config.family);
  return fmt::format("{}, {}, {} SMs; kernel families: {}", target.device, target.arch,
                     target.processors, fmt::join(families, ", "));
}

std::string check_compiler() {
  const Target target = generic_target("sm_80");
  const Problem problem = sample_problem();
  const Config config = fallback_config(all_candidates(problem, target), Layout::bsr);
  const Plan plan = make_plan(problem, target, config, Binding::live);
  cuda::nvrtc().compile(plan.kernels().front()->source, target.arch);
  return cuda::nvrtc().identity() + "; it compiled a kernel";
}

std::string check_database(const std::filesystem::path& path) {
  const std::unique_ptr<Store> store = Store::open_to_read(path);
  if (!store) return fmt::format("{} (not made yet)", path.string());
  const std::vector<Entry> entries = store->entries();
  const auto missed =
      std::ranges::count_if(entries, [](const Entry& each) { return each.winners.empty(); });
  return fmt::format("{} ({} tuned, {} missed, {})", path.string(), std::ssize(entries) - missed,
                     missed, ::access(path.c_str(), W_OK) == 0 ? "writable" : "read-only");
}

void doctor(const DoctorFlags& flags) {
  const std::filesystem::path database = flags.database.parse();
  Json checks = Json::object();
  std::vector<std::vector<std::string>> rows{{"part", "state", "detail"}};
  const auto check = [&](const std::string& part, const std::function<std::string()>& probe) {
    bool ok = true;
    std::string detail;
    try {
      detail = probe();
    } catch (const Error& error) {
      ok = false;
      detail = error.what();
    }
    checks[part] = {{"ok", ok}, {"detail", detail}};
    rows.push_back({part, ok ? "ok" : "missing", detail});
    return ok;
  };

  const int devices = check("driver", check_driver) ? cuda::device_count() : 0;
  bool can_run = false;
  for (int i = 0; i < devices; ++i)
    can_run |= check(fmt::format("cuda:{}", i), [i] { return check_device(i); });
  const bool can_compile = check("nvrtc", check_compiler);
  check("cublaslt", cuda::cublas_version);
  check("sqlite", [] { return sql::library_version(); });
  check("database", [&] { return check_database(database); });

  if (flags.json) {
    return print_json({{"version", version()},
                       {"can_run", can_run},
                       {"can_compile", can_compile},
                       {"can_tune", can_run && can_compile},
                       {"checks", checks}});
  }
  print_table(rows);
  fmt::print("\nmaskforge {} can {} here.\n", version(),
             can_run
                 ? (can_compile ? "tune and run" : "run tuned kernels, but not compile or tune,")
                 : (can_compile ? "inspect, emit and compile, but not tune or run,"
                                : "inspect and emit, but not compile, tune or run,"));
}

}  // namespace

void add_doctor_command(const Command& root) {
  const Command command = root.command("doctor", "Say what this machine can do");
  auto& flags = command.on_run<DoctorFlags>(doctor);
  flags.database.add_to(command);
  add_json_flag(command, flags.json);
}

}  // namespace maskforge::cli
