// The handler of XLA's custom call, which launches a pass of any layer for maskforge.jax.
//
// A call's attributes are `request`, all that is needed to make the layer; `key`, a digest of that;
// and `scalars`. So a program means the same in every process. The operands of its binding are the
// stream, the workspace and its size, the scalars, the inputs, and the outputs but for the last,
// which holds the workspace.
#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <span>

#include "maskforge/layer_c.h"
#include "runtime/c_api/c_api.h"
#include "runtime/layers/internal.h"
#include "runtime/xla/abi.h"

namespace maskforge::xla {
namespace {

constexpr int kCpu = -1;  // among the ordinals of GPUs
constexpr std::size_t kMaxOperands = 64;

// Provides the request's binding for the device, or else writes why it cannot.
using Loader = void (*)(const char* request, std::size_t size, int device, char* message,
                        std::size_t capacity);

// A key's bindings differ only in their winners. Older ones stay, since a program that was compiled
// for them may lack the workspace for newer ones.
struct Provided {
  const maskforge_binding* binding;
  const Provided* older;
};

class Registry {
 public:
  std::atomic<Loader> loader = nullptr;

  void add(std::string_view key, int device, const maskforge_binding* binding) {
    const std::scoped_lock lock(mutex_);
    const Provided*& newest = newest_[device][std::string(key)];
    newest = &all_.emplace_back(Provided{binding, newest});
  }

  const Provided* find(std::string_view key, int device) {
    const std::scoped_lock lock(mutex_);
    const auto& of_device = newest_[device];
    const auto found = of_device.find(key);
    return found == of_device.end() ? nullptr : found->second;
  }

 private:
  std::mutex mutex_;
  std::deque<Provided> all_;
  std::map<int, std::map<std::string, const Provided*, std::less<>>> newest_;
};

// Never destroyed, since XLA's threads may run while the process exits.
Registry& registry() {
  static auto* const kRegistry = new Registry;
  return *kRegistry;
}

void check(maskforge_status status) {
  if (status != MASKFORGE_OK) fail("{}", maskforge_last_error());
}

template <class Value>
const Value& attribute(const Frame& frame, std::string_view name, int kind) {
  const Attributes& all = frame.attributes;
  for (i64 i = 0; i < all.count; ++i) {
    if (all.kinds[i] == kind && name == std::string_view(all.names[i]->data, all.names[i]->size))
      return *static_cast<const Value*>(all.items[i]);
  }
  refuse("the call has no attribute {}; export the program again with this release", name);
}

// Only a program that was lowered for another device, or in another process, needs the loader.
const Provided& bindings_for(const Frame& frame, int device) {
  const auto& text = attribute<Text>(frame, "key", kStringAttribute);
  const std::string_view key(text.data, text.size);
  if (const Provided* const found = registry().find(key, device)) return *found;
  const auto& request = attribute<Text>(frame, "request", kStringAttribute);
  std::array<char, 4096> message{};
  if (const Loader load = registry().loader)
    load(request.data, request.size, device, message.data(), message.size() - 1);
  if (const Provided* const found = registry().find(key, device)) return *found;
  fail("cannot make the program's layer: {}", message.data());
}

class Operands {
 public:
  Operands(const Frame& frame, void* stream) {
    const auto& scalars = attribute<Array>(frame, "scalars", kArrayAttribute);
    const std::span inputs(frame.inputs.items, frame.inputs.count);
    const std::span outputs(frame.outputs.items, frame.outputs.count);
    if (scalars.type != kInt64 || outputs.empty() || outputs.back()->rank != 1 ||
        2 + scalars.count + inputs.size() + outputs.size() > kMaxOperands)
      refuse("the call is not one that maskforge.jax makes");
    words_[0].pointer = stream;
    set_workspace(outputs.back()->data, outputs.back()->shape[0]);
    maskforge_operand* next = &words_[3];
    for (const i64 scalar : std::span(static_cast<const i64*>(scalars.data), scalars.count))
      next++->integer = scalar;
    for (const Buffer* const input : inputs) next++->pointer = input->data;
    for (const Buffer* const output : outputs.first(outputs.size() - 1))
      next++->pointer = output->data;
  }

  // XLA aligns less strictly than a workspace must be.
  void set_workspace(void* start, std::size_t bytes) {
    words_[1].pointer = std::align(kMemoryAlignment, 0, start, bytes);
    words_[2].integer = words_[1].pointer == nullptr ? 0 : static_cast<i64>(bytes);
  }

  i64 workspace_bytes() const { return words_[2].integer; }

  i64 workspace_needed(const maskforge_binding* binding) const {
    std::size_t bytes = 0;
    check(maskforge_binding_get_workspace_bytes(binding, words_.data(), &bytes));
    return static_cast<i64>(bytes);
  }

  void launch(const maskforge_binding* binding) const {
    check(maskforge_binding_launch(binding, words_.data()));
  }

 private:
  std::array<maskforge_operand, kMaxOperands> words_{};
};

void run(const Frame& frame, int device, void* stream) {
  const Provided& newest = bindings_for(frame, device);
  if (frame.stage != kExecuteStage) return;
  Operands operands(frame, stream);
  for (const Provided* each = &newest; each != nullptr; each = each->older) {
    if (operands.workspace_needed(each->binding) <= operands.workspace_bytes())
      return operands.launch(each->binding);
  }
  const i64 needed = operands.workspace_needed(newest.binding);
  if (device != kCpu) {
    fail(
        "the program has {} bytes of workspace, but the kernels of cuda:{} need {}; compile or "
        "export it on that kind of GPU, with this database",
        operands.workspace_bytes(), device, needed);
  }
  // The program was exported from a machine with other cores.
  thread_local std::vector<std::byte> spare;
  spare.resize(std::max<std::size_t>(spare.size(), needed + kMemoryAlignment));
  operands.set_workspace(spare.data(), spare.size());
  operands.launch(newest.binding);
}

// XLA refuses a handler that is newer than itself, or too old.
void describe(const Frame& frame, Metadata& metadata) {
  const int minor = frame.api == nullptr ? kOldestMinor : frame.api->version.minor;
  metadata.version = {{sizeof(Version)}, 0, std::clamp(minor, kOldestMinor, kNewestMinor)};
  metadata.traits = kCommandBufferCompatible;
}

Status* handle(const Frame& frame, bool is_on_gpu) noexcept {
  if (Extension* const asked = frame.head.extension;
      asked != nullptr && asked->type == kMetadataExtension) {
    describe(frame, *reinterpret_cast<MetadataQuery*>(asked)->answer);
    return nullptr;
  }
  Query<std::int32_t> device{{sizeof device}, frame.context, kCpu};
  Query<void*> stream{{sizeof stream}, frame.context, nullptr};
  if (is_on_gpu) {
    if (Status* const error = frame.api->get_device_ordinal(&device)) return error;
    if (Status* const error = frame.api->get_stream(&stream)) return error;
  }
  if (c_api::guarded([&] { run(frame, device.answer, stream.answer); }) == MASKFORGE_OK)
    return nullptr;
  NewError error{{sizeof error}, maskforge_last_error(), kFailedPrecondition};
  return frame.api->make_error(&error);
}

}  // namespace

// For python/maskforge/jax/_ffi.py alone.
extern "C" {

MASKFORGE_API Status* maskforge_xla_handle_cpu(const Frame* frame) { return handle(*frame, false); }

// Also for the stage "initialize", so that a layer is made before XLA captures its launch.
MASKFORGE_API Status* maskforge_xla_handle_cuda(const Frame* frame) { return handle(*frame, true); }

// The binding must live as long as the process.
MASKFORGE_API maskforge_status maskforge_xla_provide(const char* key, int device,
                                                     const maskforge_binding* binding) {
  return c_api::guarded([&] { registry().add(key, device, binding); });
}

MASKFORGE_API void maskforge_xla_set_loader(Loader loader) { registry().loader = loader; }
}

}  // namespace maskforge::xla
