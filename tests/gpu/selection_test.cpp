#include "support/selection.h"

#include "support/catch.h"

namespace maskforge::test {

TEST_CASE("a selection gives the reference's lists", "[gpu][sanitize][selection]") {
  const std::shared_ptr<Device> device = open_device("cuda");
  if (!device->target().has(Feature::mma)) {
    WARN("this device has no attention");
    return;
  }
  Random random(GENERATE(range(0, 32)));
  const SelectionCase own = random_selection(random);
  CAPTURE(own.description);
  CHECK(selection_error(*device, own) == kNoError);
}

}  // namespace maskforge::test
