#include "runtime/cpu/executable.h"

#include "generator/cpu/abi.h"
#include "runtime/cpu/llvm.h"
#include "runtime/cpu/thread_pool.h"

namespace maskforge::cpu {
namespace {

// One launch of one kernel. Other cores fetch it, in as few cache lines as can be.
struct alignas(64) Invocation {
  KernelFunction* function;
  char* workspace;
  i64 scratch_bytes;
  i64 tasks;
  std::array<i64, kMaxArguments> arguments;

  static void run(const void* context, i64 task, int thread) {
    const auto& self = *static_cast<const Invocation*>(context);
    __builtin_prefetch(static_cast<const char*>(context) + alignof(Invocation));
    self.function(self.arguments.data(), self.workspace + thread * self.scratch_bytes, task,
                  self.tasks);
  }
};

class CpuExecutable final : public Executable {
 public:
  explicit CpuExecutable(const Program& program)
      : tables_(program.plan.tables), workspace_bytes_(program.plan.workspace_bytes) {
    if (program.binaries.size() != program.plan.launches.size()) fail("the plan is not for a CPU");
    for (const KernelLaunch* kernel : program.plan.kernels()) {
      if (kernel->arguments.size() > kMaxArguments) fail("a kernel has too many arguments");
      const Bytes& object = program.binaries.at(steps_.size()).code;
      steps_.push_back({link_function(object, kernel->entry), kernel->grid[0], kernel->threads,
                        kernel->arguments});
      reserve_threads(kernel->threads);
    }
  }

  void launch(const Call& call, Stream /*stream*/) const override {
    for (const Step& step : steps_) {
      Invocation invocation{reinterpret_cast<KernelFunction*>(step.function.get()),
                            static_cast<char*>(call.workspace),
                            workspace_bytes_ / step.threads / kScratchAlignment * kScratchAlignment,
                            step.tasks.in(call)};
      std::ranges::transform(step.arguments, invocation.arguments.begin(),
                             [&](const Argument& argument) { return word_for(argument, call); });
      run_job({Invocation::run, &invocation, invocation.tasks, step.threads});
    }
  }

  void replace_tables(const Plan& plan) override { tables_ = plan.tables; }

 private:
  struct Step {
    std::shared_ptr<void> function;
    Quantity tasks;
    int threads;
    std::vector<Argument> arguments;
  };

  i64 word_for(const Argument& argument, const Call& call) const {
    if (const auto* const buffer = std::get_if<BufferArgument>(&argument)) {
      return reinterpret_cast<std::intptr_t>(call.buffers[buffer->buffer]);
    }
    if (const auto* const table = std::get_if<TableArgument>(&argument)) {
      return reinterpret_cast<std::intptr_t>(tables_[table->table].data());
    }
    return std::get<Quantity>(argument).in(call);
  }

  std::vector<std::vector<u32>> tables_;
  i64 workspace_bytes_;
  std::vector<Step> steps_;
};

}  // namespace

std::shared_ptr<Executable> make_executable(const Program& program) {
  return std::make_shared<CpuExecutable>(program);
}

}  // namespace maskforge::cpu
