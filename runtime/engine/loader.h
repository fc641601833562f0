#pragma once

#include <map>
#include <mutex>

#include "runtime/engine/kernel_set.h"

namespace maskforge {

// Loads programs into a device. Each is unloaded when its last layer goes.
class Loader {
 public:
  explicit Loader(std::shared_ptr<const Device> device) : device_(std::move(device)) {}

  // Equal programs are loaded once.
  std::shared_ptr<const LoadedProgram> shared(const Program& program);
  // For one whose tables are to be replaced.
  std::shared_ptr<Executable> unshared(const Program& program) const;

 private:
  std::shared_ptr<const Device> device_;
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<const LoadedProgram>> loaded_;
};

}  // namespace maskforge
