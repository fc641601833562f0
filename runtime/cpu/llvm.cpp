#include "runtime/cpu/llvm.h"

#include <cstdlib>

#include "runtime/cpu/jit/interface.h"
#include "runtime/os/shared_library.h"

namespace maskforge::cpu {
namespace {

// This code is part of the library, which lies beside the module, and of the command.
std::vector<std::string> module_paths() {
  if (const char* const path = std::getenv("MASKFORGE_LLVM"); path != nullptr && *path != '\0') {
    return {path};
  }
  constexpr const char* kName = "libmaskforge_llvm.so";
  const auto folder = file_holding(reinterpret_cast<const void*>(&module_paths)).parent_path();
  if (folder.empty()) fail("cannot find maskforge's own file; set MASKFORGE_LLVM to {}", kName);
  return {(folder / MASKFORGE_BINDIR_TO_LIBDIR / kName).lexically_normal(), folder / kName};
}

const jit::Interface* load_module() {
  const SharedLibrary library(
      "the CPU back end's LLVM module", module_paths(),
      "build maskforge where LLVM 14 or later is installed, or set MASKFORGE_LLVM to the module");
  const jit::Interface* (*entry)() = nullptr;
  library.find(entry, jit::kEntry);
  return entry();
}

const jit::Interface& api() {
  static const jit::Interface* const kApi = load_module();
  return *kApi;
}

jit::Sink append_to(Bytes& bytes) {
  return {&bytes, [](void* context, jit::Span more) {
            Bytes& to = *static_cast<Bytes*>(context);
            to.insert(to.end(), more.data, more.data + more.size);
          }};
}

class Llvm final : public Compiler {
  std::string identity() const override { return api().identity; }

  Result compile(const KernelLaunch& kernel, const std::string& arch) const override {
    Bytes output;
    if (!api().compile({kernel.source.data(), kernel.source.size()}, arch.c_str(),
                       append_to(output))) {
      fail("{} cannot compile for {}: {}", identity(), arch, text_of(output));
    }
    return {std::move(output)};
  }
};

}  // namespace

const Compiler& llvm() {
  static const Llvm kCompiler;
  return kCompiler;
}

std::shared_ptr<void> link_function(ByteView object, const std::string& name) {
  Bytes error;
  void* address = nullptr;
  jit::Linked* const linked =
      api().link({text_of(object).data(), object.size()}, name.c_str(), &address, append_to(error));
  if (linked == nullptr) fail("cannot load a CPU kernel: {}", printable(text_of(error)));
  return {std::shared_ptr<jit::Linked>(linked, api().unlink), address};
}

}  // namespace maskforge::cpu
