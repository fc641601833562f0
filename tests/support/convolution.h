// Seeded convolutions, and the check of their passes on any device.
#pragma once

#include "problem/ops/training.h"
#include "support/problems.h"

namespace maskforge::test {

struct ConvCase {
  Mask mask;
  LinearParameters options;
  std::optional<Pass> pass = {};  // of a live layer
  std::vector<i32> slots = {};
  i64 batch = 1;  // to plan for

  // With the images that the options name, or with others. One program runs both.
  Problem problem() const;
  std::shared_ptr<const Operation> on(Shape image) const;
  // One that the kernel fits.
  Shape random_image(i64 side, Random& random) const;
  std::string describe() const;
};

// Of a packed layer, and then each of a live one's.
inline const std::array<std::optional<Pass>, 4> kConvPasses{
    std::nullopt, Pass::forward, Pass::input_gradient, Pass::weight_gradient};

// Each family that convolves, with each of those that it can do.
std::vector<std::pair<std::string, std::optional<Pass>>> conv_families(const Target& target);

// One that the family takes: in one or two dimensions, with ragged channels, in any type.
ConvCase random_conv_case(const std::string& family, std::optional<Pass> pass, const Target& target,
                          Random& random);

// Runs a loaded plan on so many of the operation's images. Returns what is wrong, or "".
std::string conv_error(const Device& device, const Operation& operation, const Plan& plan,
                       const Executable& executable, i64 batch, const Placement& placement = {});

}  // namespace maskforge::test
