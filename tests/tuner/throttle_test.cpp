#include "tuner/worker/throttle.h"

#include "support/catch.h"

namespace maskforge::test {

using namespace std::chrono_literals;

TEST_CASE("only far shorter kernels wait for the clock that long ones have lowered", "[tuner]") {
  const Throttle::Time start = Throttle::Time{} + 1h;
  Throttle throttle;
  throttle.note(30, start);
  CHECK(throttle.end_for(3) < start);

  throttle.note(400, start);
  throttle.note(100, start + 50ms);
  throttle.note(10, start + 60ms);
  CHECK(throttle.end_for(100) == start + 150ms);
  CHECK(throttle.end_for(200) < start);

  throttle.note(100, start + 1s);
  CHECK(throttle.end_for(100) < start);
  CHECK(throttle.end_for(20) == start + 1100ms);
}

}  // namespace maskforge::test
