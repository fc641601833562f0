#include "support/catch.h"
#include "support/problems.h"
#include "tuner/builder.h"

namespace maskforge::test {
namespace {

struct Case {
  int seed;
  std::shared_ptr<const Linear> operation;
  Problem problem;
  std::future<Program> program;
};

bool is_offered(const std::string& family, const Target& target) {
  if (family == "panel") return target.arch == "sm_90a";
  return family == "fma" || target.capability() >= 80;
}

int threads() { return static_cast<int>(std::thread::hardware_concurrency()); }

}  // namespace

TEST_CASE("every family matches the reference, at any batch", "[gpu][sanitize]") {
  const std::string family = GENERATE("fma", "mma", "stream", "panel", "cublas");
  const std::shared_ptr<Device> device = open_device("cuda");
  if (!is_offered(family, device->target())) {
    WARN("this device has no family " + family);
    return;
  }

  Builder builder(*device, threads());
  std::vector<Case> cases;
  for (int seed = 0; seed < (family == "panel" ? 120 : 40); ++seed) {
    Random random(seed);
    const auto operation = random_linear(family, random);
    const Problem problem{operation, pick<i64>(random, {64, 128, 512, 4096})};
    const Config config = random_config(family, problem, device->target(), random);
    const Binding binding = pick(random, {Binding::baked, Binding::baked, Binding::live});
    cases.push_back({seed, operation, problem, builder.build(problem, config, binding)});
  }
  for (Case& each : cases) {
    const Program program = each.program.get();
    CAPTURE(each.seed, describe(*each.operation), each.problem.batch,
            program.plan.config.to_json());
    for (const i64 batch : {1, 67, 257, 1500}) {
      const Placement placement{.padding = batch == 67 ? 8 : 0, .residual_in_y = batch == 257};
      CAPTURE(batch);
      CHECK(product_error(*device, *each.operation, program, batch, placement) == "");
    }
  }
}

}  // namespace maskforge::test
