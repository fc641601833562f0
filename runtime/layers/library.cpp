#include "maskforge/library.h"

#include "maskforge/experts.h"
#include "runtime/engine/tune_request.h"
#include "runtime/layers/internal.h"

namespace maskforge {

Library::Library(const LibraryOptions& options) {
  const ForkGuard guard;
  engine_ = std::make_shared<Engine>(open_device(options.device), options, installed_executable());
  engine_->warm_up();
}

Library::Library(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}

std::string Library::device() const { return engine_->device().spec(); }

LinearLayer Library::linear(const Mask& mask, const LinearOptions& options) const {
  return Internal::linear_layer(engine_, mask, options);
}

LiveLinear Library::live_linear(const Mask& mask, const LiveLinearOptions& options) const {
  return Internal::live_linear(engine_, mask, options);
}

LinearLayer Library::gated_linear(const Mask& gate, const Mask& up,
                                  const LinearOptions& options) const {
  return Internal::gated_layer(engine_, gate, up, options);
}

Experts Library::experts(const std::vector<Mask>& masks, const ExpertsOptions& options) const {
  return Internal::experts(engine_, masks, options);
}

const char* version() { return MASKFORGE_VERSION; }

}  // namespace maskforge
