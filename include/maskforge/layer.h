// What the layers of every operation have in common.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

struct CUstream_st;

namespace maskforge {

using Stream = CUstream_st*;  // cudaStream_t and CUstream are this type

class LayerCore;
class Library;

enum class Origin {
  tuned,       // the database's winner, as it was stored
  recompiled,  // the winner's config, compiled anew because its binary was stale or damaged
  borrowed,    // a miss: the config that won with other parameters or on a similar device
  heuristic,   // a miss: the generator's best guess
  unmeasured,  // a miss: a stored best guess for the architecture, which needed no compiler
};

struct KernelInfo {
  std::int64_t batch = 0;
  Origin origin = Origin::heuristic;
  std::string family;
  std::string layout;             // of the weights
  std::optional<double> time_us;  // as the tuner measured it
  std::string miss;               // why the lookup missed, if it did
};

// A layer's packed values on the device. Copies share the memory.
class Weights {
 public:
  const void* data() const { return memory_.get(); }

 private:
  friend struct Internal;
  std::shared_ptr<void> memory_;
  std::string format_;
};

// Scratch device memory for one launch at a time. Its contents need no preparation.
class Workspace {
 public:
  Workspace() = default;
  // Refers to the caller's memory, which must be aligned to 256 bytes.
  Workspace(void* memory, std::size_t bytes)
      : memory_(std::shared_ptr<void>(), memory), bytes_(bytes) {}

  void* data() const { return memory_.get(); }
  std::size_t bytes() const { return bytes_; }

 private:
  friend struct Internal;
  std::shared_ptr<void> memory_;
  std::size_t bytes_ = 0;
};

}  // namespace maskforge
