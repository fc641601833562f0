#include "maskforge/library.h"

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

const char* version() { return MASKFORGE_VERSION; }

}  // namespace maskforge
