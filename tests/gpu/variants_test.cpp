#include "support/variants.h"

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

}  // namespace maskforge::test
