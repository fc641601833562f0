#include "support/convolution.h"

#include "maskforge/patterns.h"
#include "templates/clean.h"

namespace maskforge::test {

TEST_CASE("each pass of a convolution compiles without a spill", "[templates][conv]") {
  const std::optional<Pass> pass = GENERATE(from_range(kConvPasses));
  const LinearParameters options{Convolution{3, 3, 1, 1, 1, 1}, Epilogue{.bias = true}};
  const ConvCase own{patterns::uniform({256, 2304}, {64, 64}, 0.25), options};
  const Problem problem{pass ? live_operation(*pass, own.mask, options) : own.on({14, 14}), 64};
  CHECK(check_defaults(problem, generic_target("sm_90a")).size() == 3);
}

TEST_CASE("a convolution's other paths compile", "[templates][conv]") {
  const Mask mask = patterns::uniform({200, 1440}, {32, 32}, 0.5);
  const Convolution window{3, 3, 2, 2, 1, 1, 1, 1, 136};
  const Target hopper = generic_target("sm_90a");
  const Problem problem{std::make_shared<Linear>(mask, window), 64};
  const Candidates all = all_candidates(problem, hopper);
  const auto multicast = std::ranges::find_if(all, [](const Candidate& each) {
    return contains(each.config.to_json(), R"("sharing":"x")");
  });
  REQUIRE(multicast != all.end());
  check_clean(make_plan(problem, hopper, multicast->config, Binding::baked), hopper);
  check_defaults({live_operation(Pass::input_gradient, mask, window), 16}, generic_target("sm_80"));
  check_defaults({live_operation(Pass::weight_gradient, mask, {window, Arithmetic{DType::f64}}), 1},
                 generic_target("sm_75"));
}

}  // namespace maskforge::test
