#define CATCH_CONFIG_RUNNER
#include "support/catch.h"
#include "support/needs.h"

int main(int argc, char** argv) {
  constexpr int kSkipped = 77;  // as CTest is told
  if (const std::string missing = maskforge::test::missing_need({argv + 1, argv + argc});
      !missing.empty()) {
    fmt::print("skipped: {}\n", missing);
    return kSkipped;
  }
  return Catch::Session().run(argc, argv);
}
