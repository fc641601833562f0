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
  Builder(const Device& device, int threads);

  // The future throws an Error if the kernel does not compile.
  std::future<Program> build(const Problem& problem, const Config& config, Binding binding);

  int compiles() const { return compiles_; }

  // Where the device is the CPU, builds share this lock, so that whoever holds it has the cores.
  std::shared_mutex& cores() { return cores_; }

 private:
  void work(const std::stop_token& stop);
  Binary binary_for(const std::string& source, bool keep);

  const Device& device_;
  std::atomic<int> compiles_ = 0;
  std::shared_mutex cores_;
  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<std::packaged_task<Program()>> queue_;
  std::map<std::string, std::shared_future<Bytes>> binaries_;
  std::vector<std::jthread> threads_;  // last, so that they stop before the rest goes
};

}  // namespace maskforge
