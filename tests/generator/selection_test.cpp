#include "support/selection.h"

#include "simulator/device.h"
#include "support/catch.h"

namespace maskforge::test {

TEST_CASE("a selection's plan gives the reference's lists", "[generator][selection]") {
  const SimulatedDevice device;
  Random random(GENERATE(range(0, seeds(48))));
  const SelectionCase own = random_selection(random);
  CAPTURE(own.description);
  CHECK(selection_error(device, own) == kNoError);
}

TEST_CASE("the reference of a selection notices another rule", "[generator][selection]") {
  const SimulatedDevice device;
  const auto operation = std::make_shared<Selection>(patterns::uniform({512, 512}, {16, 16}, 0),
                                                     SelectionParameters{.head_size = 16});
  SelectionCase own{{operation}, operation->test_case(1)};
  CHECK(selection_error(device, own) == kNoError);
  own.test.call.scalars[Selection::kLocal] = 0;
  CHECK_CONTAINS(selection_error(device, own), "should be");
}

}  // namespace maskforge::test
