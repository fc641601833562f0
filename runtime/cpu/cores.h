// Which cores this process may use, and how many threads it should start.
#pragma once

#include <sched.h>

#include <filesystem>
#include <optional>

namespace maskforge::cpu {

// The main thread's affinity. If an OpenMP runtime has bound that thread to one of its places, as
// under OMP_PROC_BIND, all of its places.
std::optional<cpu_set_t> allowed_cores();

// The least CPU quota of the process's cgroup and its ancestors, rounded up. `root` holds /proc and
// /sys.
std::optional<int> cores_in_quota(const std::filesystem::path& root = "/");

// As many as both allow.
int usable_cores();

// The same, or OMP_NUM_THREADS if that is less.
int default_threads();

// Gives the calling thread all allowed cores, so that a child inherits them.
void unpin_thread();

// The same for its lifetime.
class Unpinned {
 public:
  Unpinned();
  Unpinned(const Unpinned&) = delete;
  Unpinned& operator=(const Unpinned&) = delete;
  ~Unpinned();

 private:
  std::optional<cpu_set_t> before_;
};

}  // namespace maskforge::cpu
