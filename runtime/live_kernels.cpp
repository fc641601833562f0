#include "runtime/live_kernels.h"

namespace maskforge {

LiveKernels::LiveKernels(Engine& engine, const Request& typical,
                         const std::shared_ptr<const Operation>& operation) {
  const auto load = [&](i64 batch, const Target& target, const Program& stored) {
    const Config& config = stored.plan.config;
    Program program{make_plan({operation, batch}, target, config, Binding::live), stored.binaries};
    const Plan compiled = make_plan({typical.operation, batch}, target, config, Binding::live);
    if (!std::ranges::equal(program.plan.kernels(), compiled.kernels(), {}, &KernelLaunch::source,
                            &KernelLaunch::source)) {
      fail("the source of {} depends on the mask", config.to_json());
    }
    const auto loaded =
        std::make_shared<LoadedProgram>(program.plan, engine.device().load(program));
    workspace_bytes_ = std::max(workspace_bytes_, program.plan.workspace_bytes);
    for (std::vector<u32>& table : program.plan.tables) table = std::vector<u32>();
    parts_.push_back({batch, target, std::move(program.plan), loaded->executable});
    return loaded;
  };
  for (const auto& [info, programs, target] : engine.resolve(typical)) {
    kernels_.push_back(
        {info, load(info.batch, target, programs.main),
         programs.fallback ? load(info.batch, target, *programs.fallback) : nullptr});
  }
}

std::vector<std::future<Plan>> LiveKernels::start_plans(
    const std::shared_ptr<const Operation>& operation) const {
  std::vector<std::future<Plan>> plans;
  for (const Part& part : parts_) {
    plans.push_back(std::async([operation, &part] {
      const Config& config = part.plan.config;
      Plan plan = make_plan({operation, part.batch}, part.target, config, Binding::live);
      if (!run_alike(plan, part.plan))
        fail("the launch of {} depends on the mask", config.to_json());
      return plan;
    }));
  }
  return plans;
}

void LiveKernels::adopt(std::span<const Plan> plans) {
  for (std::size_t i = 0; i < parts_.size(); ++i) parts_[i].executable->replace_tables(plans[i]);
}

}  // namespace maskforge
