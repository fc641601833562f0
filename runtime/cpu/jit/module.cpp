// The only code that touches LLVM: ORC compiles IR to object files, and links them into the
// process.

#include <llvm/AsmParser/Parser.h>
#include <llvm/Config/llvm-config.h>
#include <llvm/ExecutionEngine/Orc/CompileUtils.h>
#include <llvm/ExecutionEngine/Orc/LLJIT.h>
#include <llvm/ExecutionEngine/Orc/ObjectLinkingLayer.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/Verifier.h>
#include <llvm/Support/CommandLine.h>
#include <llvm/Support/Process.h>
#include <llvm/Support/SourceMgr.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>

#include <array>

#include "runtime/cpu/jit/interface.h"

namespace maskforge::jit {

struct Linked {
  std::unique_ptr<llvm::orc::LLJIT> session;
};

namespace {

llvm::Error error_of(const llvm::Twine& message) {
  return llvm::createStringError(llvm::inconvertibleErrorCode(), message);
}

void write(Sink sink, llvm::StringRef bytes) {
  sink.write(sink.context, {bytes.data(), bytes.size()});
}

// LLVM is never asked what the host is: it calls CPUs newer than itself "generic".
llvm::orc::JITTargetMachineBuilder host_machine() {
  llvm::orc::JITTargetMachineBuilder builder{llvm::Triple(LLVM_HOST_TRIPLE)};
  builder.setRelocationModel(llvm::Reloc::PIC_).setCodeModel(llvm::CodeModel::Small);
  return builder;
}

llvm::Expected<std::unique_ptr<llvm::TargetMachine>> machine_for(const std::string& arch) {
  llvm::orc::JITTargetMachineBuilder builder = host_machine();
  const bool is_x86 = arch.starts_with("x86-64");
  if (builder.getTargetTriple().getArchName() != (is_x86 ? "x86_64" : arch)) {
    return error_of("it generates code only for " + builder.getTargetTriple().getArchName());
  }
  return builder.setCPU(is_x86 ? arch : "generic").createTargetMachine();
}

// The generator writes the very loops that should run, so no optimiser comes before code
// generation.
llvm::Expected<std::unique_ptr<llvm::MemoryBuffer>> object_of(const std::string& source,
                                                              const std::string& arch) {
  auto machine = machine_for(arch);
  if (!machine) return machine.takeError();
  llvm::LLVMContext context;
#if LLVM_VERSION_MAJOR == 14
  context.enableOpaquePointers();
#endif
  llvm::SMDiagnostic diagnostic;
  const auto module = llvm::parseAssemblyString(source, diagnostic, context);
  if (!module) return error_of(diagnostic.getMessage() + " in: " + diagnostic.getLineContents());
  std::string complaints;
  llvm::raw_string_ostream stream(complaints);
  if (llvm::verifyModule(*module, &stream)) return error_of(stream.str());
  module->setDataLayout((*machine)->createDataLayout());
#if LLVM_VERSION_MAJOR >= 21
  module->setTargetTriple((*machine)->getTargetTriple());
#else
  module->setTargetTriple((*machine)->getTargetTriple().str());
#endif
  return llvm::orc::SimpleCompiler(**machine)(*module);
}

bool compile(Span source, const char* arch, Sink sink) {
  auto object = object_of({source.data, source.size}, arch);
  if (!object) {
    write(sink, llvm::toString(object.takeError()));
    return false;
  }
  write(sink, (*object)->getBuffer());
  return true;
}

#if LLVM_VERSION_MAJOR < 19
// The manager of older LLVMs unmaps only memory that has an action to run first.
struct MemoryManager final : llvm::jitlink::InProcessMemoryManager {
  using InProcessMemoryManager::allocate;
  using InProcessMemoryManager::InProcessMemoryManager;

  void allocate(const llvm::jitlink::JITLinkDylib* library, llvm::jitlink::LinkGraph& graph,
                OnAllocatedFunction done) override {
    namespace shared = llvm::orc::shared;
    const auto succeed = +[](const char* data, std::size_t size) {
      using Action = shared::WrapperFunction<shared::SPSError()>;
      return Action::handle(data, size, []() -> llvm::Error { return llvm::Error::success(); })
          .release();
    };
    graph.allocActions().push_back({{}, {llvm::orc::ExecutorAddr::fromPtr(succeed), {}}});
    InProcessMemoryManager::allocate(library, graph, std::move(done));
  }
};
#else
using MemoryManager = llvm::jitlink::InProcessMemoryManager;
#endif

// Code reaches its constants by 32-bit offsets. JITLink puts all of an object into one mapping, and
// checks its offsets. RuntimeDyld, the default of older LLVMs, maps each section wherever there is
// room, which in a large process may be too far away, and then cuts the offset short in silence.
llvm::Expected<std::unique_ptr<llvm::orc::LLJIT>> make_session() {
  return llvm::orc::LLJITBuilder()
      .setJITTargetMachineBuilder(host_machine())
      .setObjectLinkingLayerCreator([](llvm::orc::ExecutionSession& session, auto&&... /*rest*/) {
        return std::make_unique<llvm::orc::ObjectLinkingLayer>(
            session, std::make_unique<MemoryManager>(llvm::sys::Process::getPageSizeEstimate()));
      })
      .create();
}

// A session for each object, so that their symbols cannot clash and each is freed by itself.
llvm::Expected<void*> link_into(Linked& linked, Span object, const char* entry, Sink errors) {
  auto session = make_session();
  if (!session) return session.takeError();
  linked.session = std::move(*session);
  // By default ORC prints the cause of a failed lookup.
  linked.session->getExecutionSession().setErrorReporter(
      [errors](llvm::Error error) { write(errors, llvm::toString(std::move(error)) + "; "); });
  auto buffer = llvm::MemoryBuffer::getMemBufferCopy({object.data, object.size});
  if (llvm::Error error = linked.session->addObjectFile(std::move(buffer))) return error;
  auto symbol = linked.session->lookup(entry);
  linked.session->getExecutionSession().setErrorReporter(llvm::consumeError);
  if (!symbol) return symbol.takeError();
#if LLVM_VERSION_MAJOR == 14
  return llvm::jitTargetAddressToPointer<void*>(symbol->getAddress());
#else
  return symbol->toPtr<void*>();
#endif
}

Linked* link(Span object, const char* entry, void** address, Sink errors) {
  auto linked = std::make_unique<Linked>();
  llvm::Expected<void*> found = link_into(*linked, object, entry, errors);
  if (!found) {
    write(errors, llvm::toString(found.takeError()));
    return nullptr;
  }
  *address = *found;
  return linked.release();
}

void unlink(Linked* linked) { delete linked; }

// No other user of LLVM sees an option, since this copy is private.
void set_option(llvm::StringRef name, llvm::StringRef value) {
  if (llvm::cl::Option* const option = llvm::cl::getRegisteredOptions().lookup(name)) {
    option->addOccurrence(0, name, value);
  }
}

// The generator orders its instructions so that their values fit the registers. LLVM's schedulers
// hoist loads until accumulators are spilled, which can halve a kernel's speed.
constexpr std::array kOptions{std::pair{"pre-RA-sched", "source"},
                              std::pair{"enable-misched", "false"}};

Interface start() {
  static std::string identity = "LLVM " LLVM_VERSION_STRING;
  for (const auto& [name, value] : kOptions) {
    set_option(name, value);
    identity += std::string(" -") + name + "=" + value;
  }
  llvm::InitializeNativeTarget();
  llvm::InitializeNativeTargetAsmPrinter();
  return {identity.c_str(), compile, link, unlink};
}

}  // namespace

extern "C" __attribute__((visibility("default"))) const Interface* maskforge_jit_2() {
  static const Interface kInterface = start();
  return &kInterface;
}

}  // namespace maskforge::jit
