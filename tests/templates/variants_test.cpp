#include "support/variants.h"
#include "maskforge/patterns.h"
#include "problem/experts.h"
#include "runtime/cuda/nvrtc.h"
#include "support/catch.h"

namespace maskforge::test {
namespace {

// Compiles the best guess of each family that computes the variant.
void check_clean(Variant variant, const LinearParameters& options, i64 batch,
                 const std::string& arch) {
  const Target target = generic_target(arch);
  const std::vector<Mask> parts(options.parts(), patterns::uniform({1024, 2048}, {128, 128}, 0.25));
  const Problem problem{
      variant == Variant::experts_dw
          ? experts_operation(Pass::weight_gradient, parts, options)
          : std::make_shared<Linear>(parts, options, variant == Variant::experts_dx),
      batch};
  const std::vector<Candidate> candidates = all_candidates(problem, target);
  for (const std::string& family : families_of(variant)) {
    if (!is_offered(family, variant, target)) continue;
    const auto best = std::ranges::find_if(
        candidates, [&](const Candidate& each) { return each.config.family == family; });
    CAPTURE(arch, options.to_json(), family);
    REQUIRE(best != candidates.end());
    const Plan plan = make_plan(problem, target, best->config, Binding::baked);
    for (const KernelLaunch* kernel : plan.kernels()) {
      const std::string log = cuda::nvrtc().compile(kernel->source, arch).log;
      CAPTURE(best->config.to_json(), log);
      CHECK(contains(log, " 0 bytes stack frame, 0 bytes spill stores"));
      CHECK_FALSE(contains(log, "Performance Loss"));
      CHECK_FALSE(contains(log, "warning"));
    }
  }
}

}  // namespace

TEST_CASE("gates and experts compile without a spill", "[templates]") {
  check_clean(Variant::gated, {.activation = Activation::silu, .gated = true}, 256, "sm_90a");
  check_clean(Variant::experts, {.activation = Activation::gelu, .gated = true, .experts = 40},
              4096, "sm_80");
  check_clean(Variant::experts_dx, {.experts = 8}, 4096, "sm_90a");
  check_clean(Variant::experts_dw, {.experts = 8}, 4096, "sm_90a");
}

TEST_CASE("quantized kernels compile without a spill", "[templates]") {
  const LinearParameters int4{.quantization = Quantization::int4, .group = 128};
  check_clean(Variant::integers, int4, 1, "sm_90a");
  check_clean(Variant::integers, int4, 16, "sm_75");
  check_clean(Variant::integers,
              {.quantization = Quantization::int8, .group = 32, .zero_points = true}, 16, "sm_80");
  check_clean(Variant::fp8, {.quantization = Quantization::fp8, .fp8_output = true}, 16, "sm_89");
}

}  // namespace maskforge::test
