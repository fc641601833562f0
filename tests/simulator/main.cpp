// The maskforge command on a simulated GPU.

#include "cli/command.h"
#include "simulator/device.h"

int main(int argc, char** argv) {
  const auto open = [](std::string_view /*spec*/) {
    return std::make_shared<maskforge::test::SimulatedDevice>();
  };
  return maskforge::cli::run_program(argc, argv, {open, "/proc/self/exe"});
}
