// libFuzzer's entry points. scripts/fuzz builds this, and passes the target's corpus folder first.
#include "targets.h"

namespace {

maskforge::fuzz::Target target;

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  using namespace maskforge;
  const char* const name = std::getenv("MASKFORGE_FUZZ_TARGET");
  for (const fuzz::Target& candidate : fuzz::all_targets()) {
    if (name == nullptr) fmt::print("{}\n", candidate.name);
    if (name != nullptr && candidate.name == name) target = candidate;
  }
  if (name == nullptr) std::exit(0);
  if (!target.read) refuse("there is no target {}", excerpt(name));
  if (*argc < 2 || !std::filesystem::is_directory((*argv)[1])) return 0;
  for (std::size_t i = 0; i < target.samples.size(); ++i) {
    write_file(fmt::format("{}/sample-{}", (*argv)[1], i), bytes_of(target.samples[i]));
  }
  return 0;
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  target.run({data, size});
  return 0;
}
