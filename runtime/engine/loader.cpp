#include "runtime/engine/loader.h"

#include "base/hash.h"
#include "runtime/os/fork_guard.h"

namespace maskforge {

std::shared_ptr<const LoadedProgram> Loader::shared(const Program& program) {
  std::string identity = hash_bytes(encode_plan(program.plan));
  for (const Binary& binary : program.binaries) identity += binary.key;
  const ForkGuard guard;
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<const LoadedProgram> loaded = loaded_[identity].lock();
  if (loaded) return loaded;
  std::erase_if(loaded_, [](const auto& each) { return each.second.expired(); });
  loaded = std::make_shared<LoadedProgram>(program.plan, unshared(program));
  loaded_[identity] = loaded;
  return loaded;
}

// Unloading takes the back end's locks as loading does.
std::shared_ptr<Executable> Loader::unshared(const Program& program) const {
  const ForkGuard loading;
  std::shared_ptr<Executable> owner = device_->load(program);
  Executable* const executable = owner.get();
  return {executable, [owner = std::move(owner)](Executable* /*same*/) mutable {
            const ForkGuard unloading;
            owner.reset();
          }};
}

}  // namespace maskforge
