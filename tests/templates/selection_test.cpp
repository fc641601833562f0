#include "support/selection.h"

#include "templates/clean.h"

namespace maskforge::test {

TEST_CASE("a selection compiles without a spill", "[templates][selection]") {
  const auto compiles = [](int head_size, const char* arch) {
    const SelectionParameters options{
        .heads = 8, .key_heads = 2, .head_size = head_size, .window = 99};
    const Problem problem{
        std::make_shared<Selection>(patterns::uniform({4096, 4096}, {64, 64}, 0), options)};
    return !check_defaults(problem, generic_target(arch)).empty();
  };
  CHECK(compiles(128, "sm_90a"));
  CHECK(compiles(16, "sm_80"));
  CHECK(compiles(240, "sm_120"));
}

}  // namespace maskforge::test
