#include "runtime/cuda/executable.h"

#include "runtime/cuda/capture.h"
#include "runtime/cuda/kernel.h"
#include "runtime/cuda/memory.h"

namespace maskforge::cuda {
namespace {

class CudaExecutable final : public Executable,
                             public std::enable_shared_from_this<CudaExecutable> {
 public:
  CudaExecutable(const Plan& plan, Resources resources)
      : chains_(plan.config.chains()),
        workspace_bytes_(plan.workspace_bytes),
        table_lengths_(lengths_of(plan)),
        resources_(std::move(resources)) {
    std::size_t module = 0;
    for (const Launch& launch : plan.launches) {
      if (const auto* const kernel = std::get_if<KernelLaunch>(&launch)) {
        LoadedKernel loaded(*kernel, resources_.modules.at(module++).get(),
                            resources_.table_starts);
        if (plan.config.knobs.contains(Config::kChain)) loaded.leave_room();
        launches_.emplace_back(std::move(loaded));
      } else {
        launches_.emplace_back(std::get<GemmLaunch>(launch));
      }
    }
  }

  void launch(const Call& call, Stream stream) const override {
    const Context::Scope scope(*resources_.context);
    if (const Capture capture = capture_on(stream); capture.graph != nullptr) retain(capture, call);
    enqueue(call, stream);
  }

  // The call speaks only for a plan's first kernel: the others read what it writes.
  void enqueue(const Call& call, CUstream stream) const {
    bool chained = call.chained && chains_ && resources_.can_chain;
    for (const auto& launch : launches_) {
      if (const auto* const kernel = std::get_if<LoadedKernel>(&launch)) {
        kernel->launch(call, stream, chained);
      } else {
        resources_.cublas->launch(std::get<GemmLaunch>(launch), call, workspace_bytes_, stream);
      }
      chained = false;
    }
  }

  void replace_tables(const Plan& plan) override {
    if (lengths_of(plan) != table_lengths_) fail("the plan's tables do not fit the loaded ones");
    const Context::Scope scope(*resources_.context);
    const CaptureMode relaxed;
    CUstream stream = resources_.transfers.get();
    for (std::size_t i = 0; i < plan.tables.size(); ++i) {
      const ByteView bytes = bytes_of(plan.tables[i]);
      check(driver().cuMemcpyAsync(address_of(resources_.table_starts[i]), address_of(bytes.data()),
                                   bytes.size(), stream),
            "cuMemcpyAsync");
    }
  }

 private:
  void retain(const Capture& capture, const Call& call) const {
    retain_in_graph(capture, shared_from_this());
    retain_in_graph(capture, owner_of(call.workspace));
    for (const void* const buffer : call.buffers) {
      if (buffer != nullptr) retain_in_graph(capture, owner_of(buffer));
    }
  }

  static std::vector<std::size_t> lengths_of(const Plan& plan) {
    std::vector<std::size_t> lengths;
    for (const std::vector<u32>& table : plan.tables) lengths.push_back(table.size());
    return lengths;
  }

  std::vector<std::variant<LoadedKernel, GemmLaunch>> launches_;
  bool chains_;
  i64 workspace_bytes_;
  std::vector<std::size_t> table_lengths_;
  Resources resources_;
};

}  // namespace

std::shared_ptr<Executable> make_executable(const Plan& plan, Resources resources) {
  return std::make_shared<CudaExecutable>(plan, std::move(resources));
}

void launch_unretained(const Executable& executable, const Call& call, CUstream stream) {
  dynamic_cast<const CudaExecutable&>(executable).enqueue(call, stream);
}

}  // namespace maskforge::cuda
