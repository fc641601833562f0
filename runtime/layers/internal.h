#pragma once

#include "runtime/engine/engine.h"

namespace maskforge {

constexpr i64 kMemoryAlignment = 256;  // of workspaces and packed weights

// The one friend of the public classes, which keeps their insides out of the public headers.
struct Internal {
  static Library library(std::shared_ptr<Engine> engine) { return Library(std::move(engine)); }
  static const std::shared_ptr<Engine>& engine(const Library& library) { return library.engine_; }

  template <class Layer>
  static const LayerCore& core(const Layer& layer) {
    return *layer.core_;
  }

  static Weights weights(Memory memory, std::string format) {
    Weights made;
    made.memory_ = std::move(memory);
    made.format_ = std::move(format);
    return made;
  }

  static const std::string& format(const Weights& weights) { return weights.format_; }

  static Workspace workspace(const Device& device, i64 bytes) {
    Workspace made;
    if (bytes > 0) made.memory_ = device.allocate(bytes);
    made.bytes_ = bytes;
    return made;
  }
};

}  // namespace maskforge
