#include "support/variants.h"
#include "maskforge/patterns.h"
#include "problem/ops/attention.h"
#include "problem/ops/experts.h"
#include "problem/weights/quantized.h"
#include "support/attention.h"
#include "templates/clean.h"

namespace maskforge::test {
namespace {

// Compiles the best guess of each family that computes the variant.
void check_variant(Variant variant, const LinearParameters& options, i64 batch,
                   const std::string& arch) {
  const Target target = generic_target(arch);
  const auto problem_with = [&](const LinearParameters& own) {
    const std::vector<Mask> parts(own.parts(), patterns::uniform({1024, 2048}, {128, 128}, 0.25));
    return Problem{variant == Variant::experts_dw
                       ? experts_operation(Pass::weight_gradient, parts, own)
                       : std::make_shared<Linear>(parts, own, variant == Variant::experts_dx),
                   batch};
  };
  const Problem problem = problem_with(options);
  std::vector<std::string> expected = families_of(variant, target);
  // These take only f32, and no gate.
  std::erase_if(expected, [&](const std::string& family) {
    if (!family.ends_with("sgemm")) return false;
    const Problem own = problem_with({Arithmetic{DType::f32}, Epilogue{.bias = options.bias},
                                      Grouping{.experts = options.experts}});
    check_clean(make_plan(own, target, best_config(family, own, target), Binding::baked), target);
    return true;
  });
  if (variant == Variant::fp8 && options.experts == 0) std::erase(expected, "mixed");
  CAPTURE(canonical_json(options));
  CHECK(check_defaults(problem, target) == std::set(expected.begin(), expected.end()));
  CHECK_FALSE(expected.empty());
}

}  // namespace

TEST_CASE("gates and experts compile without a spill", "[templates]") {
  check_variant(Variant::gated, {Epilogue{.activation = Activation::silu}, Grouping{.gated = true}},
                256, "sm_90a");
  check_variant(Variant::experts,
                {Epilogue{.activation = Activation::gelu}, Grouping{.gated = true, .experts = 40}},
                4096, "sm_80");
  const LinearParameters biased{Epilogue{.bias = true, .activation = Activation::silu},
                                Grouping{.gated = true}};
  check_variant(Variant::gated, biased, 4096, "sm_90a");
  check_variant(Variant::experts, {Epilogue{.bias = true}, Grouping{.experts = 8}}, 4096, "sm_90a");
  check_variant(Variant::experts,
                {Epilogue{.bias = true, .activation = Activation::silu},
                 Grouping{.gated = true, .experts = 8}},
                4096, "sm_90a");
  check_variant(Variant::experts_dx, {Grouping{.experts = 8}}, 4096, "sm_90a");
  check_variant(Variant::experts_dw, {Grouping{.experts = 8}}, 4096, "sm_90a");
}

TEST_CASE("the widest jobs of experts compile", "[templates]") {
  const Target target = generic_target("sm_90a");
  const std::vector parts(2, patterns::uniform({256, 256}, {128, 128}, 0.5));
  const Problem problem{experts_operation(Pass::forward, parts, {Grouping{.experts = 2}}), 4096};
  std::map<int, Config> widest;  // by the warpgroups
  for (const Candidate& each : all_candidates(problem, target)) {
    if (each.config.family != "grouped") continue;
    Config& held = widest.try_emplace(each.config.number("warpgroups"), each.config).first->second;
    if (each.config.number("tokens") > held.number("tokens")) held = each.config;
  }
  REQUIRE(widest.size() == 2);
  for (const auto& [warpgroups, config] : widest)
    check_clean(make_plan(problem, target, config, Binding::baked), target);
}

TEST_CASE("quantized kernels compile without a spill", "[templates]") {
  const LinearParameters int4{WeightFormat{.quantization = Quantization::int4, .group = 128}};
  check_variant(Variant::integers, int4, 1, "sm_90a");
  check_variant(Variant::integers, int4, 64, "sm_90a");
  check_variant(
      Variant::integers,
      {Epilogue{.bias = true, .activation = Activation::silu},
       WeightFormat{.quantization = Quantization::int8, .group = 128, .zero_points = true},
       Grouping{.gated = true, .experts = 8}},
      4096, "sm_90a");
  check_variant(Variant::integers, int4, 16, "sm_75");
  check_variant(
      Variant::integers,
      {WeightFormat{.quantization = Quantization::int8, .group = 32, .zero_points = true}}, 16,
      "sm_80");
  check_variant(Variant::fp8,
                {Epilogue{.fp8_output = true}, WeightFormat{.quantization = Quantization::fp8}}, 16,
                "sm_89");
  check_variant(
      Variant::fp8,
      {Epilogue{.bias = true, .fp8_output = true}, WeightFormat{.quantization = Quantization::fp8}},
      4096, "sm_90a");
}

TEST_CASE("long runs of quantized experts take wgmma, and compile without a spill", "[templates]") {
  const Quantization kind = GENERATE(Quantization::int4, Quantization::fp8);
  const LinearParameters options{
      WeightFormat{.quantization = kind, .group = kind == Quantization::fp8 ? 0 : 128},
      Grouping{.experts = 8}};
  const std::vector parts(8, patterns::uniform({1024, 2048}, {128, 128}, 0.5));
  const Problem problem{std::make_shared<Linear>(parts, options, false), 4096};
  const Target target = generic_target("sm_90a");
  const Config best = all_candidates(problem, target).front().config;
  CHECK(best.family == "mixed");
  check_clean(make_plan(problem, target, best, Binding::baked), target);
}

TEST_CASE("a decoder's fused layers compile without a spill", "[templates]") {
  const auto check = [](const LinearParameters& options, const char* arch, const char* family) {
    const std::vector parts(options.parts(), patterns::uniform({3072, 4096}, {64, 64}, 0.25));
    const Problem problem{std::make_shared<Linear>(parts, options, false), 1};
    const Target target = generic_target(arch);
    check_clean(make_plan(problem, target, best_config(family, problem, target), Binding::baked),
                target);
  };
  const Resources chained{.chained = true};
  check({Normalization{Norm::rms}, Epilogue{.bias = true}, Rope{16, 4}, chained}, "sm_90a", "gemv");
  check({Normalization{Norm::layer}, Grouping{.gated = true}, chained}, "sm_90a", "gemv");
  check({Normalization{Norm::layer, true}, Rope{16, 4, true}}, "sm_80", "stream");
  check({Arithmetic{DType::f32}, Normalization{Norm::rms}, Rope{16, 4}}, "sm_75", "fma");
}

TEST_CASE("the best guess for Q, K and V rotates them itself, without a spill", "[templates]") {
  const auto [batch, family, quantization] =
      GENERATE(table<i64, std::string, Quantization>({{4096, "panel", Quantization::none},
                                                      {16, "strip", Quantization::none},
                                                      {16, "stream", Quantization::int4}}));
  const LinearParameters options{
      Epilogue{.bias = true}, Rope{32, 8, true},
      WeightFormat{.quantization = quantization, .group = is_integer(quantization) ? 64 : 0}};
  const Problem problem{
      std::make_shared<Linear>(patterns::uniform({6144, 4096}, {64, 64}, 0.25), options), batch};
  const Target target = generic_target("sm_90a");
  const Plan plan =
      make_plan(problem, target, best_config(family, problem, target), Binding::baked);
  CHECK(plan.launches.size() == 1);
  check_clean(plan, target);
}

TEST_CASE("both ends of a deferred norm are in the products, without a spill", "[templates]") {
  const auto [batch, family, quantization, launches] = GENERATE(
      table<i64, std::string, Quantization, std::size_t>({{4096, "panel", Quantization::none, 2},
                                                          {128, "band", Quantization::none, 2},
                                                          {16, "panel", Quantization::none, 1},
                                                          {16, "strip", Quantization::none, 1},
                                                          {1, "stream", Quantization::int4, 1},
                                                          {512, "mixed", Quantization::int4, 2}}));
  const LinearParameters options{
      Normalization{.norm = Norm::rms, .norm_deferred = true, .next_norm = Norm::rms},
      Epilogue{.residual = true},
      WeightFormat{.quantization = quantization, .group = is_integer(quantization) ? 64 : 0}};
  const Problem problem{
      std::make_shared<Linear>(patterns::uniform({4096, 4096}, {64, 64}, 0.25), options), batch};
  const Target target = generic_target("sm_90a");
  const Plan plan =
      make_plan(problem, target, best_config(family, problem, target), Binding::baked);
  CHECK(plan.launches.size() == launches);  // a large batch has its tokens' scales made ahead
  check_clean(plan, target);
}

TEST_CASE("chained decoding in a cluster compiles without a spill", "[templates]") {
  const AttentionParameters options{
      .heads = 32, .key_heads = 8, .queries = 1, .page_size = 64, .chained = true};
  const std::vector masks{patterns::uniform({64, 512}, {64, 64}, 1)};
  const Problem problem{std::make_shared<Attention>(AttentionPass::decode, masks, options)};
  const Target target = generic_target("sm_90a");
  const Config config = best_config("attention_decode", problem, target);
  REQUIRE(config.knobs.contains("cluster"));
  check_clean(make_plan(problem, target, config, Binding::baked), target);
}

TEST_CASE("attention compiles without a spill", "[templates]") {
  using enum AttentionPass;
  const auto families = [](AttentionPass pass, i64 block, int head_size, const std::string& arch) {
    const AttentionParameters options{.heads = 16,
                                      .key_heads = 4,
                                      .head_size = head_size,
                                      .causal = true,
                                      .queries = pass == decode ? 2 : 0,
                                      .page_size = pass == decode ? 16 : 0};
    const std::vector masks{patterns::uniform({8192, 8192}, {block, block}, 0.25)};
    return check_defaults({std::make_shared<Attention>(pass, masks, options)}, generic_target(arch))
        .size();
  };
  CHECK(families(forward, 128, 128, "sm_90a") >= 2);
  CHECK(families(backward, 128, 128, "sm_90a") >= 2);
  CHECK(families(decode, 128, 128, "sm_90a") >= 1);
  CHECK(families(forward, 128, 96, "sm_90a") >= 2);
  CHECK(families(backward, 128, 256, "sm_90a") >= 1);
  CHECK(families(forward, 16, 64, "sm_80") >= 1);
  CHECK(families(backward, 32, 64, "sm_86") >= 1);
  CHECK(families(decode, 64, 64, "sm_89") >= 1);
  CHECK(families(forward, 64, 128, "sm_100") >= 1);
  CHECK(families(forward, 32, 128, "sm_120") >= 1);
  CHECK(families(forward, 64, 64, "sm_75") == 0);
}

TEST_CASE("attention under a window, with lists in the call, compiles without a spill",
          "[templates]") {
  using enum AttentionPass;
  const AttentionPass pass = GENERATE(forward, backward, decode);
  const AttentionParameters options{.heads = 16,
                                    .key_heads = 4,
                                    .causal = true,
                                    .window = 1000,
                                    .source = MaskSource::device,
                                    .queries = pass == decode ? 2 : 0,
                                    .page_size = pass == decode ? 16 : 0};
  const std::vector masks{patterns::uniform({8192, 8192}, {128, 128}, 0.25)};
  const Problem problem{std::make_shared<Attention>(pass, masks, options)};
  CHECK(check_defaults(problem, generic_target("sm_90a")).size() >= (pass == decode ? 1 : 2));
}

TEST_CASE("attention with a mod compiles without a spill", "[templates][mods]") {
  using enum AttentionPass;
  const AttentionPass pass = GENERATE(forward, backward, decode);
  const AttentionParameters options{.heads = 16,
                                    .key_heads = 4,
                                    .source = MaskSource::device,
                                    .queries = pass == decode ? 2 : 0,
                                    .page_size = pass == decode ? 16 : 0,
                                    .mod = pass == backward
                                               ? "mask = t0_bool(b, k)"
                                               : "mask = and(ge(q, k), eq(t0_i64(q), t0_i64(k)))",
                                    .full_lists = true};
  const std::vector masks{patterns::uniform({8192, 8192}, {128, 128}, 0.25)};
  const Problem problem{std::make_shared<Attention>(pass, masks, options)};
  CHECK(check_defaults(problem, generic_target("sm_90a")).size() >= (pass == decode ? 1 : 2));
}

TEST_CASE("every operation of a mod compiles", "[templates][mods]") {
  const AttentionParameters options{.dtype = DType::f16,
                                    .head_size = 64,
                                    .queries = 1,
                                    .page_size = 16,
                                    .mod = std::string(GENERATE(from_range(sample_mods())))};
  const std::vector masks{patterns::uniform({16, 64}, {16, 16}, 1)};
  const Problem problem{std::make_shared<Attention>(AttentionPass::decode, masks, options)};
  const Target target = generic_target("sm_80");
  const Config split = best_config("attention_decode", problem, target).set("splits", 2);
  check_clean(make_plan(problem, target, split, Binding::baked), target);
}

TEST_CASE("attention that splits its long rows compiles without a spill", "[templates]") {
  const AttentionPass pass = GENERATE(AttentionPass::forward, AttentionPass::backward);
  const std::vector masks{patterns::longformer({16384, 16384}, {64, 64}, 128, 64)};
  const Problem problem{
      std::make_shared<Attention>(pass, masks, AttentionParameters{.heads = 4, .key_heads = 4})};
  const Target target = generic_target("sm_90a");
  REQUIRE(all_candidates(problem, target).front().config.number("splits") > 1);
  CHECK(check_defaults(problem, target).size() >= 2);
}

}  // namespace maskforge::test
