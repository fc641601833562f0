#include "runtime/layers/live_kernels.h"

#include <future>

namespace maskforge {

LiveKernels::LiveKernels(const Loader& loader, std::span<const Choice> choices,
                         const std::shared_ptr<const Operation>& typical,
                         const std::shared_ptr<const Operation>& operation) {
  const auto load = [&](i64 batch, const Target& target, const Program& stored) {
    const Config& config = stored.plan.config;
    Program program{make_plan({operation, batch}, target, config, Binding::live), stored.binaries};
    const Plan compiled = make_plan({typical, batch}, target, config, Binding::live);
    if (!std::ranges::equal(program.plan.kernels(), compiled.kernels(), {}, &KernelLaunch::source,
                            &KernelLaunch::source)) {
      fail("the source of {} depends on the mask", config.to_json());
    }
    const auto loaded = std::make_shared<LoadedProgram>(program.plan, loader.unshared(program));
    for (std::vector<u32>& table : program.plan.tables) table = std::vector<u32>();
    parts_.push_back({batch, target, std::move(program.plan), loaded->executable});
    return loaded;
  };
  const ForkGuard guard;
  for (const auto& [kernel, programs, target] : choices) {
    const KernelInfo& info = kernel.info;
    kernels_.push_back(
        {info, load(info.batch, target, programs.main),
         programs.fallback ? load(info.batch, target, *programs.fallback) : nullptr});
  }
}

void LiveKernels::change(const Device& device, std::span<const Change> changes) {
  std::vector<Executable*> executables;
  std::vector<std::future<Plan>> pending;
  for (const Change& change : changes) {
    for (const Part& part : change.kernels.parts_) {
      executables.push_back(part.executable.get());
      pending.push_back(std::async([&] {
        const Config& config = part.plan.config;
        Plan plan = make_plan({change.operation, part.batch}, part.target, config, Binding::live);
        if (!run_alike(plan, part.plan))
          fail("the launch of {} depends on the mask", config.to_json());
        return plan;
      }));
    }
  }
  std::vector<Plan> plans;
  for (std::future<Plan>& plan : pending) plans.push_back(plan.get());
  device.synchronize();
  for (std::size_t i = 0; i < plans.size(); ++i) executables[i]->replace_tables(plans[i]);
  device.synchronize();
}

}  // namespace maskforge
