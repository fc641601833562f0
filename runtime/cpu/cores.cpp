#include "runtime/cpu/cores.h"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <sstream>

#include "problem/target.h"

namespace maskforge::cpu {
namespace {

namespace fs = std::filesystem;

std::optional<cpu_set_t> affinity_of(pid_t thread) {
  cpu_set_t cores;
  if (::sched_getaffinity(thread, sizeof cores, &cores) != 0) return std::nullopt;
  return cores;
}

bool openmp_may_bind() {
  return std::ranges::any_of(
      std::array{"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"},
      [](const char* name) { return std::getenv(name) != nullptr; });
}

// Python's wheels each bring their own, under names such as libgomp-a34b3233.so.1.
std::vector<std::string> loaded_openmp_runtimes() {
  std::vector<std::string> paths;
  const auto visit = [](dl_phdr_info* library, std::size_t /*size*/, void* found) {
    const std::string name = fs::path(library->dlpi_name).filename();
    if (name.starts_with("libgomp") || name.starts_with("libomp") || name.starts_with("libiomp"))
      static_cast<decltype(paths)*>(found)->emplace_back(library->dlpi_name);
    return 0;
  };
  ::dl_iterate_phdr(visit, &paths);
  return paths;
}

std::vector<cpu_set_t> places_of(const std::string& runtime) {
  const std::unique_ptr<void, int (*)(void*)> library(
      ::dlopen(runtime.c_str(), RTLD_LAZY | RTLD_NOLOAD), ::dlclose);
  if (!library) return {};
  const auto find = [&](const char* name) { return ::dlsym(library.get(), name); };
  const auto count = reinterpret_cast<int (*)()>(find("omp_get_num_places"));
  const auto size_of = reinterpret_cast<int (*)(int)>(find("omp_get_place_num_procs"));
  const auto list = reinterpret_cast<void (*)(int, int*)>(find("omp_get_place_proc_ids"));
  if (count == nullptr || size_of == nullptr || list == nullptr) return {};
  std::vector<cpu_set_t> places(count());
  for (int i = 0; i < std::ssize(places); ++i) {
    std::vector<int> cores(size_of(i));
    list(i, cores.data());
    for (const int core : cores) CPU_SET(core, &places[i]);
  }
  return places;
}

bool has_item(const std::string& list, std::string_view item) {
  return fmt::format(",{},", list).find(fmt::format(",{},", item)) != std::string::npos;
}

// The process's cgroup in the hierarchy of version 2, or in the one of version 1 that limits CPUs.
std::optional<fs::path> own_cgroup(const fs::path& root, bool is_version_2) {
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(file, id, ':') &&
                                          std::getline(file, controllers, ':') &&
                                          std::getline(file, path);) {
    if (is_version_2 ? id == "0" : has_item(controllers, "cpu")) return path;
  }
  return std::nullopt;
}

// The folders of the process's cgroup and of those ancestors that are mounted.
std::vector<fs::path> cgroup_folders(const fs::path& root) {
  std::vector<fs::path> folders;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    // As in "37 36 0:33 /docker/1f /sys/fs/cgroup/cpu rw master:9 - cgroup cgroup rw,cpu".
    std::istringstream stream(line);
    const std::vector<std::string> fields(std::istream_iterator<std::string>(stream), {});
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    if (type != "cgroup2" && !(type == "cgroup" && has_item(fields.back(), "cpu"))) continue;
    folders.push_back(root / fs::path(fields[4]).relative_path());
    const std::optional<fs::path> own = own_cgroup(root, type == "cgroup2");
    for (const fs::path& name : own ? own->lexically_relative(fields[3]) : fs::path()) {
      if (name == "..") break;
      folders.push_back(folders.back() / name);
    }
  }
  return folders;
}

}  // namespace

std::optional<cpu_set_t> allowed_cores() {
  const std::optional<cpu_set_t> main = affinity_of(::getpid());
  if (!main || !openmp_may_bind()) return main;
  cpu_set_t allowed = *main;
  for (const std::string& runtime : loaded_openmp_runtimes()) {
    const std::vector<cpu_set_t> places = places_of(runtime);
    const auto is_mains = [&](const cpu_set_t& place) { return CPU_EQUAL(&place, &*main); };
    if (std::ranges::none_of(places, is_mains)) continue;
    for (const cpu_set_t& place : places) CPU_OR(&allowed, &allowed, &place);
  }
  return allowed;
}

std::optional<int> cores_in_quota(const fs::path& root) {
  std::optional<int> fewest;
  for (const fs::path& folder : cgroup_folders(root)) {
    i64 quota = 0;
    i64 period = 0;
    if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
      std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
      std::ifstream(folder / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0) {
      fewest =
          static_cast<int>(std::min<i64>(fewest.value_or(kMaxThreads), ceil_div(quota, period)));
    }
  }
  return fewest;
}

int usable_cores() {
  const std::optional<cpu_set_t> allowed = allowed_cores();
  const i64 cores = allowed ? CPU_COUNT(&*allowed) : ::sysconf(_SC_NPROCESSORS_ONLN);
  return static_cast<int>(std::clamp<i64>(cores, 1, cores_in_quota().value_or(kMaxThreads)));
}

// The variable may list a count for each level of nesting. As in OpenMP, a bad one is ignored.
int default_threads() {
  const char* const text = std::getenv("OMP_NUM_THREADS");
  const i64 asked = text == nullptr ? 0 : std::strtol(text, nullptr, 10);
  return static_cast<int>(std::min<i64>(usable_cores(), asked > 0 ? asked : kMaxThreads));
}

void unpin_thread() {
  if (const std::optional<cpu_set_t> allowed = allowed_cores())
    ::sched_setaffinity(0, sizeof *allowed, &*allowed);
}

Unpinned::Unpinned() : before_(affinity_of(0)) { unpin_thread(); }

Unpinned::~Unpinned() {
  if (before_) ::sched_setaffinity(0, sizeof *before_, &*before_);
}

}  // namespace maskforge::cpu
