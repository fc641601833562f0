#include "maskforge/patterns.h"
#include "support/catch.h"
#include "support/training.h"
#include "tuner/builder.h"

namespace maskforge::test {

// Rows and columns have more blocks than a piece's head, and most slots are spare.
TEST_CASE("live kernels find the slots of long rows, and clear many spare ones",
          "[gpu][sanitize][slots]") {
  const std::shared_ptr<Device> device = open_device("cuda");
  Builder builder(device->target(), device->compiler(),
                  static_cast<int>(std::thread::hardware_concurrency()));
  std::vector<std::tuple<LiveCase, Problem, std::future<Program>>> cases;
  Random random(1);
  for (const Pass pass : kPasses) {
    for (const Shape block : {Shape{32, 32}, Shape{32, 96}, Shape{64, 64}, Shape{32, 128}}) {
      const Shape grid = pass == Pass::input_gradient ? Shape{200, 3} : Shape{3, 200};
      const Shape shape{grid.rows * block.rows - 8, grid.cols * block.cols - 8};
      const auto operation = [&](double density) {
        const Mask mask = patterns::uniform(shape, block, density, random.next());
        return live_operation(pass, mask, {Resources{.sm_limit = 7}}, 600,
                              random_slots(mask.blocks(), 600, random));
      };
      const LiveCase masks{operation(0.45), operation(0.2),
                           name_of(pass) + " of " + to_string(shape)};
      const Problem problem{masks.first, pick<i64>(random, {64, 512})};
      for (const Config& best : best_configs(problem, device->target())) {
        const Config config = random_config(best.family, problem, device->target(), random);
        cases.emplace_back(masks, problem, builder.build(problem, config, Binding::live));
      }
    }
  }
  for (auto& each : cases) {
    const Program program = std::get<2>(each).get();
    CAPTURE(std::get<0>(each).description, program.plan.config.to_json());
    CHECK(live_error(*device, std::get<0>(each), std::get<1>(each), program,
                     std::array<i64, 1>{67}) == kNoError);
  }
}

}  // namespace maskforge::test
