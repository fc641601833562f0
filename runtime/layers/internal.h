#pragma once

#include "runtime/engine/engine.h"

namespace maskforge {

// The one friend of the public classes, which keeps their insides out of the public headers.
struct Internal {
  static Library library(std::shared_ptr<Engine> engine) { return Library(std::move(engine)); }
  static const Device& device(const Library& library) { return library.engine_->device(); }

  static LinearLayer linear_layer(std::shared_ptr<Engine> engine, const Mask& mask,
                                  const LinearOptions& options);
  static LiveLinear live_linear(std::shared_ptr<Engine> engine, const Mask& mask,
                                const LiveLinearOptions& options);
  static LinearLayer gated_layer(std::shared_ptr<Engine> engine, const Mask& gate, const Mask& up,
                                 const LinearOptions& options);
  static Experts experts(std::shared_ptr<Engine> engine, const std::vector<Mask>& masks,
                         const ExpertsOptions& options);
  static AttentionLayer attention_layer(std::shared_ptr<Engine> engine,
                                        const std::vector<Mask>& masks,
                                        const AttentionOptions& options);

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
