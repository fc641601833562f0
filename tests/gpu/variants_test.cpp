#include "support/variants.h"

#include "problem/weights/quantized.h"
#include "support/catch.h"
#include "tuner/builder.h"

namespace maskforge::test {
namespace {

void check_family(const Device& device, const std::string& family, Variant variant) {
  Builder builder(device.target(), device.compiler(),
                  static_cast<int>(std::thread::hardware_concurrency()));
  std::vector<std::pair<VariantCase, std::future<Program>>> cases;
  for (int seed = 0; seed < (family == "mixed" ? 80 : 20); ++seed) {
    Random random(seed);
    const VariantCase each = random_variant(family, variant, device.target(), random);
    cases.emplace_back(each, builder.build(each.problem, each.config, each.binding));
  }
  Random random(1);
  for (auto& each : cases) {
    const Program program = each.second.get();
    for (const i64 batch : {1, 13, 67, 700}) {
      CAPTURE(each.first.description, batch);
      CHECK(variant_error(device, *each.first.problem.operation, program, batch, random) ==
            kNoError);
      if (variant == Variant::rotated && batch < 700)
        CHECK(slots_error(device, *each.first.problem.operation, program, batch) == kNoError);
    }
  }
}

void check_families(Variant variant) {
  const std::shared_ptr<Device> device = open_device("cuda");
  const std::string family = GENERATE_REF(from_range(families_of(variant, device->target())));
  DYNAMIC_SECTION(family) { check_family(*device, family, variant); }
}

// The flag for moderate scales chooses between two ways through one kernel.
void check_both_unpackings(const Device& device, const Linear& operation, const Program& program) {
  const auto executable = device.load(program);
  const auto result = [&](std::uint8_t flag) {
    PlacedProduct product(device, operation, 67);
    Call call = product.call(program.plan.config.layout);
    const Memory workspace = device.allocate(program.plan.workspace_for(call));
    call.workspace = workspace.get();
    auto* const w = static_cast<char*>(const_cast<void*>(call.buffers[Linear::kW]));
    device.fill(w + quantized_layout(operation).moderate_offset(2), flag, 1);
    executable->launch(call, nullptr);
    CHECK(product.error() == kNoError);
    return product.output();
  };
  CHECK((result(1) == result(0)));
}

}  // namespace

TEST_CASE("gated kernels match the reference", "[gpu][sanitize][gated]") {
  check_families(Variant::gated);
}

TEST_CASE("experts match the reference, under any routing", "[gpu][sanitize][experts]") {
  check_families(GENERATE(Variant::experts, Variant::experts_dx, Variant::experts_dw));
}

TEST_CASE("norms and RoPE match the reference", "[gpu][sanitize][fused]") {
  check_families(Variant::fused);
}

TEST_CASE("both ends of a deferred norm match the reference", "[gpu][sanitize][fused]") {
  check_families(Variant::deferred);
}

TEST_CASE("epilogues that rotate whole heads match the reference", "[gpu][sanitize][fused]") {
  check_families(Variant::rotated);
}

TEST_CASE(
    "a rotating epilogue takes empty heads and the dense layout, and its fallback any address",
    "[gpu][sanitize][fused]") {
  const std::shared_ptr<Device> device = open_device("cuda");
  const Target& target = device->target();
  if (!target.has(Feature::wgmma)) return;
  const Layout layout = GENERATE(Layout::bsr, Layout::dense);
  Problem problem;
  for (const char* family : {"panel", "strip", "stream"}) {
    const VariantCase each = rotating_case(family, layout, target);
    CAPTURE(each.description);
    problem = each.problem;
    CHECK(slots_error(*device, *problem.operation,
                      compile(*device, problem, each.config, each.binding), 67) == kNoError);
  }
  const Candidates candidates = all_candidates(problem, target);
  const Program fallback =
      compile(*device, problem, fallback_config(candidates, layout), Binding::live);
  CHECK(pass_error(*device, *problem.operation, fallback.plan, *device->load(fallback), 67,
                   {.offset = 1, .padding = 1}) == kNoError);
}

TEST_CASE("quantized kernels match the reference", "[gpu][sanitize][quantized]") {
  check_families(GENERATE(Variant::integers, Variant::fp8));
}

TEST_CASE("both ways to unpack INT4 give the same bits", "[gpu][sanitize][quantized]") {
  const std::shared_ptr<Device> device = open_device("cuda");
  const Target& target = device->target();
  if (!target.has(Feature::mma)) return;
  Builder builder(target, device->compiler(),
                  static_cast<int>(std::thread::hardware_concurrency()));
  std::vector<std::pair<VariantCase, std::future<Program>>> cases;
  for (Random random(0); cases.size() < 20;) {
    const VariantCase each = random_variant("stream", Variant::integers, target, random);
    const Linear& operation = linear_of(each.problem);
    if (operation.options().dtype == DType::bf16 && quantized_layout(operation).tells_if_moderate())
      cases.emplace_back(each, builder.build(each.problem, each.config, each.binding));
  }
  for (auto& each : cases) {
    CAPTURE(each.first.description);
    check_both_unpackings(*device, linear_of(each.first.problem), each.second.get());
  }
}

}  // namespace maskforge::test
