#include "maskforge/attention.h"
#include "maskforge/experts.h"
#include "problem/ops/settings.h"
#include "support/catch.h"
#include "support/fixture.h"
#include "support/training.h"

namespace maskforge::test {
namespace {

constexpr std::string_view kLive = R"({"dtype": "bf16", "live": true})";

constexpr Shape kShape{200, 136};
constexpr Shape kBlock{32, 32};

void check_passes(const Device& device, const LiveLinear& layer, const LinearParameters& options,
                  std::optional<std::span<const i32>> slots = {}) {
  for (const Pass pass : kPasses) {
    const auto operation = live_operation(pass, layer.mask(), options, layer.capacity(), slots);
    CAPTURE(name_of(pass), layer.mask().blocks());
    CHECK(pass_error(device, *operation, layer, 0) == kNoError);
    CHECK(pass_error(device, *operation, layer, 45) == kNoError);
    CHECK(pass_error(device, *operation, layer, 3, {.offset = 1, .padding = 3}) == kNoError);
  }
}

}  // namespace

TEST_CASE("a live layer follows its mask without a compile", "[runtime]") {
  const Fixture f;
  LiveLinear layer = f.library().live_linear(
      patterns::uniform(kShape, kBlock, 0.3),
      {.batches = {16, 1024}, .bias = true, .capacity = 28, .f32_gradient = true});
  const int compiles = f.compiles();
  for (const double density : {0.3, 0.8, 0.0}) {
    layer.set_mask(patterns::uniform(kShape, kBlock, density, 1));
    check_passes(*f.device, layer, {Epilogue{.bias = true, .f32_gradient = true}});
  }
  CHECK(f.compiles() == compiles);
}

TEST_CASE("a live layer finds its blocks in the slots that it is given", "[runtime]") {
  const Fixture f;
  const Mask mask = patterns::uniform(kShape, kBlock, 0.4);
  LiveLinear layer = f.library().live_linear(mask, {.batches = {16, 1024}, .capacity = 20});
  const int compiles = f.compiles();
  Random random(1);
  const std::vector<i32> slots = random_slots(mask.blocks(), layer.capacity(), random);
  layer.set_mask(mask, slots);

  const auto with = [&](i32 slot) {
    std::vector<i32> changed = slots;
    changed[5] = slot;
    return changed;
  };
  CHECK_REFUSED(layer.set_mask(mask, with(20)), "block 5 has slot 20, but the layer's slots are");
  CHECK_REFUSED(layer.set_mask(mask, with(-1)), "block 5 has slot -1");
  CHECK_REFUSED(layer.set_mask(mask, with(slots[2])), "blocks 2 and 5 both have slot");
  CHECK_REFUSED(layer.set_mask(mask, {}), "stores 14 blocks, but there are slots for 0");
  check_passes(*f.device, layer, {}, slots);

  layer.set_mask(mask);
  check_passes(*f.device, layer, {});
  CHECK(f.compiles() == compiles);
}

TEST_CASE("a live layer's winners serve other masks of like density", "[runtime]") {
  Fixture f;
  const LayerSpec spec = parse_layer_spec(kLive);
  std::vector<TuneJob> jobs;
  for (const auto& operation : spec.operations({patterns::uniform(kShape, kBlock, 0.5)}))
    jobs.push_back({"layer", {operation, 16}});
  f.tune_jobs(jobs);
  f.device->simulated_compiler.present = false;
  const Library library = f.library(MissPolicy::fail);
  const LiveLinear layer =
      library.live_linear(patterns::uniform(kShape, kBlock, 0.48, 7), {.capacity = 30});
  for (const Pass pass : kPasses) CHECK(layer.kernels(pass).at(0).origin == Origin::tuned);
  check_passes(*f.device, layer, {});
  CHECK_THROWS_AS(library.live_linear(patterns::uniform(kShape, kBlock, 0.2)), MissError);
}

TEST_CASE("a refreshed live layer has the new winners, and a mask of its own", "[runtime]") {
  Fixture f;
  const Mask mask = patterns::uniform(kShape, kBlock, 0.5);
  LiveLinear old = f.library().live_linear(patterns::uniform(kShape, kBlock, 0.2),
                                           {.batches = {16, 64}, .capacity = 30});
  old.set_mask(mask);
  std::vector<TuneJob> jobs;
  for (const auto& operation : parse_layer_spec(kLive).operations({mask}))
    jobs.push_back({"layer", {operation, 16}});
  f.tune_jobs(jobs);
  const int compiles = f.compiles();
  LiveLinear fresh = old.refresh();
  for (const Pass pass : kPasses) {
    CHECK(old.kernels(pass).at(0).origin == Origin::heuristic);
    CHECK(fresh.kernels(pass).at(0).origin == Origin::tuned);
    CHECK(fresh.kernels(pass).at(1).origin == Origin::heuristic);
  }
  check_passes(*f.device, fresh, {});
  fresh.set_mask(patterns::uniform(kShape, kBlock, 0.7, 3));
  CHECK(old.mask().hash() == mask.hash());
  check_passes(*f.device, old, {});
  check_passes(*f.device, fresh.refresh(), {});
  CHECK(f.compiles() == compiles);
}

TEST_CASE("experts and attention refresh too", "[runtime]") {
  Fixture f;
  const Library library = f.library();
  const std::vector masks(2, patterns::causal({128, 128}, {64, 64}));
  const Experts experts = library.experts(masks, {.batches = {16}, .bias = true});
  const AttentionLayer attention = library.attention(masks, {.heads = 2, .batches = {1}});
  const LayerSpec of_experts =
      parse_layer_spec(R"({"dtype": "bf16", "op": "experts", "bias": true})");
  const LayerSpec of_attention{.dtype = DType::bf16, .op = LayerKind::attention};
  f.tune_jobs(std::array{TuneJob{"experts", {of_experts.operations(masks).front(), 16}},
                         TuneJob{"attention", {of_attention.operations(masks).front(), 1}}});
  CHECK(experts.kernels(Pass::forward).at(0).origin == Origin::heuristic);
  CHECK(experts.refresh().kernels(Pass::forward).at(0).origin == Origin::tuned);
  CHECK(attention.kernels(AttentionPass::forward).at(0).origin == Origin::heuristic);
  CHECK(attention.refresh().kernels(AttentionPass::forward).at(0).origin == Origin::tuned);
}

TEST_CASE("a live layer refuses what does not fit, and stays as it was", "[runtime]") {
  const Fixture f;
  const Library library = f.library();
  const Mask mask = patterns::uniform(kShape, kBlock, 0.4);
  LiveLinear layer = library.live_linear(mask, {.batches = {16}});
  CHECK_CONTAINS(
      error_of<InputError>([&] { layer.set_mask(patterns::uniform(kShape, kBlock, 0.6)); }),
      "stores 21 blocks, but the layer's capacity is 14");
  CHECK_CONTAINS(error_of<InputError>([&] {
                   layer.set_mask(patterns::uniform({136, 200}, kBlock, 0.1));
                 }),
                 "the mask is 136x200");
  CHECK(layer.mask().hash() == mask.hash());
  check_passes(*f.device, layer, {});

  CHECK_CONTAINS(error_of<InputError>([&] { library.live_linear(mask, {.capacity = 36}); }),
                 "only 35 blocks");
  CHECK_CONTAINS(error_of<InputError>([&] {
                   library.live_linear(mask, {.dtype = DType::f32, .f32_gradient = true});
                 }),
                 "f16 or bf16");
  const LiveLinear scorer =
      library.live_linear(mask, {.batches = {16}, .passes = {Pass::weight_gradient}});
  CHECK(scorer.kernels(Pass::forward).empty());
  CHECK_CONTAINS(error_of<InputError>([&] { scorer.forward({.batch = 0}); }),
                 "add forward to its passes");

  const Memory memory = f.device->allocate(1 << 20);
  char* const start = static_cast<char*>(memory.get());
  const auto refusal = [&](void* dw) {
    return error_of<InputError>([&] {
      layer.weight_gradient({start, start + 4096, dw, 2}, layer.make_workspace());
    });
  };
  CHECK_CONTAINS(refusal(start + 4096), "dw overlaps dy");
  CHECK_CONTAINS(refusal(start + 8194), "no multiple of 16 bytes");
}

}  // namespace maskforge::test
