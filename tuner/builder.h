#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <future>
#include <shared_mutex>
#include <thread>

#include "generator/family.h"
#include "runtime/device.h"

namespace maskforge {

// Plans and compiles on a pool of threads. Equal sources are compiled once.
class Builder {
 public:
  // 0 threads means one for each core.
  Builder(Target target, const Compiler& compiler, int threads);

  const Target& target() const { return target_; }
  const Compiler& compiler() const { return compiler_; }

  // The future throws an Error if the kernel does not compile.
  std::future<Program> build(const Problem& problem, const Config& config, Binding binding);

  std::size_t threads() const { return threads_.size(); }
  int compiles() const { return compiles_; }

  // Where the device is the CPU, builds share this lock, so that whoever holds it has the cores.
  std::shared_mutex& cores() { return cores_; }

 private:
  void work(const std::stop_token& stop);
  Binary binary_for(const KernelLaunch& kernel, bool keep);

  const Target target_;
  const Compiler& compiler_;
  std::atomic<int> compiles_ = 0;
  std::shared_mutex cores_;
  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<std::packaged_task<Program()>> queue_;
  std::map<std::string, std::shared_future<Bytes>> binaries_;
  std::vector<std::jthread> threads_;  // last, so that they stop before the rest goes
};

}  // namespace maskforge
