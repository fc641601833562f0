// Hidden from ordinary runs: tests/templates/oldest-nvrtc runs these with the NVRTC that they need.
#include "maskforge/patterns.h"
#include "problem/ops/attention.h"
#include "problem/ops/experts.h"
#include "problem/ops/selection/selection.h"
#include "problem/ops/tokens/token_attention.h"
#include "problem/ops/training.h"
#include "support/variants.h"
#include "templates/clean.h"

namespace maskforge::test {
namespace {

std::vector<Problem> sample_problems() {
  const Mask mask = patterns::uniform({1024, 2048}, {128, 128}, 0.25);
  const auto linear = [&](const LinearParameters& options) {
    return std::make_shared<Linear>(std::vector(options.parts(), mask), options, false);
  };
  const auto attention = [](AttentionPass pass, bool with_mod = false) {
    const bool decodes = pass == AttentionPass::decode;
    return std::make_shared<Attention>(
        pass, std::vector{patterns::uniform({2048, 2048}, {128, 128}, 0.25)},
        AttentionParameters{
            .heads = 4,
            .key_heads = 4,
            .source = with_mod ? MaskSource::device : MaskSource::baked,
            .queries = decodes ? 1 : 0,
            .page_size = decodes ? 16 : 0,
            .mod = with_mod ? "mask = and(ge(q, k), eq(t0_i64(q), t0_i64(k))); sink = t1_f32(h)"
                            : ""});
  };
  const auto tokens = [](AttentionPass pass) {
    const auto options =
        parse_canonical_json<TokenParameters>(R"({"heads":16,"list_length":16,"queries":1})");
    return std::make_shared<TokenAttention>(pass, token_mask({2048, 2048}, 64), options);
  };
  const LinearParameters fp8{Epilogue{.fp8_output = true},
                             WeightFormat{.quantization = Quantization::fp8}};
  return {{linear({}), 16},
          {linear({Epilogue{.bias = true, .activation = Activation::gelu}}), 4096},
          {linear({WeightFormat{.quantization = Quantization::int4, .group = 128}}), 1},
          {linear(fp8), 16},
          {linear({Grouping{.experts = 2}}), 4096},
          {live_operation(Pass::weight_gradient, mask, {}), 4096},
          {attention(AttentionPass::forward)},
          {attention(AttentionPass::backward)},
          {attention(AttentionPass::decode)},
          {attention(AttentionPass::forward, true)},
          {attention(AttentionPass::backward, true)},
          {std::make_shared<Selection>(patterns::uniform({2048, 2048}, {64, 64}, 0),
                                       SelectionParameters{})},
          {tokens(AttentionPass::forward)},
          {tokens(AttentionPass::backward)},
          {tokens(AttentionPass::decode)}};
}

// Each family's best guess in plain BSR, and its best that adds up within a cluster.
std::vector<Plan> default_plans(const Problem& problem, const Target& target) {
  std::set<std::pair<std::string, bool>> seen;
  std::vector<Plan> plans;
  for (const Candidate& each : all_candidates(problem, target)) {
    const bool clustered = contains(each.config.to_json(), "\"cluster\":4");
    if (each.config.layout == Layout::bsr && seen.emplace(each.config.family, clustered).second)
      plans.push_back(make_plan(problem, target, each.config, Binding::live));
  }
  return plans;
}

}  // namespace

TEST_CASE("the oldest NVRTC compiles every family's default", "[.][oldest_nvrtc]") {
  REQUIRE(cuda::nvrtc().identity().starts_with("NVRTC 12.0 "));
  const Target target = generic_target(GENERATE("sm_75", "sm_89", "sm_90a"));
  std::set<std::string> compiled;
  for (const Problem& problem : sample_problems()) {
    for (const Plan& plan : default_plans(problem, target)) {
      for (const KernelLaunch* kernel : plan.kernels()) {
        CAPTURE(target.arch, plan.config.to_json());
        if (compiled.insert(kernel->source).second)
          CHECK_NOTHROW(cuda::nvrtc().compile(*kernel, target.arch));
      }
    }
  }
  CHECK_FALSE(compiled.empty());
}

TEST_CASE("the oldest NVRTC compiles deferred norms", "[.][oldest_nvrtc]") {
  const Target target = generic_target("sm_90a");
  for (const std::string& family : families_of(Variant::deferred, target)) {
    Random random(1);
    for (int draw = 0; draw < 2; ++draw) {
      const VariantCase each = random_variant(family, Variant::deferred, target, random);
      CAPTURE(each.description);
      // wgmma.sp came with CUDA 12.2.
      if (family == "fine_wgmma" && each.config.layout == Layout::two_of_four) continue;
      const Plan plan = make_plan(each.problem, target, each.config, each.binding);
      for (const KernelLaunch* kernel : plan.kernels())
        CHECK_NOTHROW(cuda::nvrtc().compile(*kernel, target.arch));
    }
  }
}

TEST_CASE("the oldest NVRTC compiles norms and RoPE", "[.][oldest_nvrtc]") {
  const auto [name, batch, qk_norm] = GENERATE(table<std::string, i64, bool>({{"panel", 4096, true},
                                                                              {"strip", 16, true},
                                                                              {"stream", 16, false},
                                                                              {"gemv", 1, false},
                                                                              {"gemv", 1, true}}));
  const std::string& family = name;  // a lambda cannot capture a binding
  const Target target = generic_target("sm_90a");
  const LinearParameters options{Normalization{Norm::rms}, Rope{4, 2, qk_norm}};
  const Problem problem{
      std::make_shared<Linear>(patterns::uniform({1024, 2048}, {64, 64}, 0.25), options), batch};
  const Candidates candidates = all_candidates(problem, target);
  const bool rotates = family != "gemv" || !qk_norm;
  const auto found = std::ranges::find_if(candidates, [&](const Candidate& each) {
    return each.config.family == family && each.config.knobs.contains("rope") == rotates;
  });
  REQUIRE(found != candidates.end());
  const Plan plan = make_plan(problem, target, found->config, Binding::live);
  for (const KernelLaunch* kernel : plan.kernels())
    CHECK_NOTHROW(cuda::nvrtc().compile(*kernel, target.arch));
}

}  // namespace maskforge::test
