#include "support/attention.h"

#include "support/catch.h"
#include "tuner/builder.h"

namespace maskforge::test {

TEST_CASE("attention matches the reference, whatever the call", "[gpu][sanitize][attention]") {
  const std::shared_ptr<Device> device = open_device("cuda");
  const Target& target = device->target();
  if (target.capability() < 80) {
    WARN("this device has no attention");
    return;
  }
  const auto kind = GENERATE_REF(from_range(attention_families(target)));
  const std::string family = kind.first;

  Builder builder(target, device->compiler(),
                  static_cast<int>(std::thread::hardware_concurrency()));
  std::vector<std::pair<std::shared_ptr<const Attention>, std::future<Program>>> cases;
  Random random(0);
  while (cases.size() < 32) {
    const auto [problem, config] =
        random_attention_config(family, kind.second, target, 700, random);
    cases.emplace_back(
        std::dynamic_pointer_cast<const Attention>(problem.operation),
        builder.build(problem, config, pick(random, {Binding::baked, Binding::live})));
  }
  for (auto& each : cases) {
    const Program program = each.second.get();
    const auto executable = device->load(program);
    CAPTURE(describe(*each.first), program.plan.config.to_json());
    for (int call = 0; call < 3; ++call)
      CHECK(attention_error(*device, *each.first, program.plan, *executable, random) == kNoError);
  }
}

}  // namespace maskforge::test
