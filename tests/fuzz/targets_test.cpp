#include "targets.h"

#include "base/random.h"
#include "support/catch.h"

namespace maskforge::test {

TEST_CASE("every parser takes its samples, and takes or refuses them damaged", "[fuzz]") {
  for (const fuzz::Target& target : fuzz::all_targets()) {
    Random random(1);
    int refused = 0;
    for (const std::string& sample : target.samples) {
      CAPTURE(target.name, sample);
      CHECK(target.run(bytes_of(sample)));
      for (int round = 0; round < 500; ++round) {
        std::string damaged = sample;
        damaged[random.below(std::ssize(sample))] = sample[random.below(std::ssize(sample))];
        if (round % 4 == 0) damaged.resize(random.below(std::ssize(sample)));
        CAPTURE(damaged);
        refused += target.run(bytes_of(damaged)) ? 0 : 1;
      }
    }
    CHECK(refused > 0);
  }
}

}  // namespace maskforge::test
