// The maskforge command on simulated GPUs.

#include "cli/flags.h"
#include "simulator/device.h"

namespace maskforge::test {
namespace {

std::vector<std::string_view> gpu_names() {
  const char* const names = std::getenv("MASKFORGE_TEST_GPUS");
  return cli::split_list(names == nullptr ? "Simulated GPU" : names);
}

std::vector<std::string> gpu_specs() {
  std::vector<std::string> specs;
  while (specs.size() < gpu_names().size()) specs.push_back(fmt::format("cuda:{}", specs.size()));
  return specs;
}

// Any other spec stands for the first.
std::shared_ptr<Device> open_gpu(std::string_view spec) {
  const std::vector<std::string> specs = gpu_specs();
  const std::size_t index = (std::ranges::find(specs, spec) - specs.begin()) % specs.size();
  Target target = generic_target("sm_90a");
  target.device = gpu_names()[index];
  return std::make_shared<SimulatedDevice>(target, specs[index]);
}

const Compiler& compiler(const Target& /*target*/) {
  static const SimulatedCompiler kCompiler;
  return kCompiler;
}

}  // namespace
}  // namespace maskforge::test

int main(int argc, char** argv) {
  using namespace maskforge;
  return cli::run_program(argc, argv,
                          {test::open_gpu, "/proc/self/exe", test::gpu_specs, test::compiler});
}
