#include "cli/command.h"

int main(int argc, char** argv) {
  // This path names the running file even if it is replaced or removed meanwhile.
  return maskforge::cli::run_program(argc, argv, {maskforge::open_device, "/proc/self/exe"});
}
