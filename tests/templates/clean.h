#pragma once

#include <set>

#include "generator/family.h"
#include "runtime/cuda/nvrtc.h"
#include "support/catch.h"

namespace maskforge::test {

inline void check_clean(const Plan& plan, const Target& target) {
  for (const KernelLaunch* kernel : plan.kernels()) {
    const Compiler::Result result = cuda::nvrtc().compile(*kernel, target.arch);
    const std::string& log = result.log;
    CAPTURE(target.arch, kernel->entry, plan.config.to_json(), log);
    CHECK(text_of(result.code).starts_with("\177ELF"));
    CHECK(contains(log, " 0 bytes stack frame, 0 bytes spill stores"));
    CHECK_FALSE(contains(log, "Performance Loss"));  // serialised wgmma, or an ignored setmaxnreg
    CHECK_FALSE(contains(log, "warning"));
  }
}

// Compiles each family's best guess in plain BSR, and returns their names.
inline std::set<std::string> check_defaults(const Problem& problem, const Target& target) {
  std::set<std::string> compiled;
  for (const Candidate& each : all_candidates(problem, target)) {
    if (each.config.layout == Layout::bsr && compiled.insert(each.config.family).second)
      check_clean(make_plan(problem, target, each.config, Binding::baked), target);
  }
  return compiled;
}

}  // namespace maskforge::test
