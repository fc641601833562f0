// Seeded problems of a live layer, and the check of its passes on any device.
#pragma once

#include "problem/ops/training.h"
#include "support/problems.h"

namespace maskforge::test {

// Any of the slots, in any order.
std::vector<i32> random_slots(i64 blocks, i64 capacity, Random& random);

// One pass under two masks, with room for either. Their blocks lie in random slots.
struct LiveCase {
  std::shared_ptr<const Operation> first;
  std::shared_ptr<const Operation> second;
  std::string description;
  i64 batch = 0;  // to plan for

  Problem problem() const { return {first, batch}; }
};

// One that the family takes.
LiveCase random_live_case(const std::string& family, Pass pass, const Target& target,
                          Random& random);

// Each family that can be live, with each pass that it can do.
std::vector<std::pair<std::string, Pass>> live_families(const Target& target);

// Runs a loaded plan of any pass, and returns what is wrong, or "". A weight gradient is both set
// and added to.
std::string pass_error(const Device& device, const Operation& operation, const Plan& plan,
                       const Executable& executable, i64 batch, const Placement& placement = {});
std::string pass_error(const Device& device, const Operation& operation, const LiveLinear& layer,
                       i64 batch, const Placement& placement = {});

// Checks the program under its own mask, and then with the tables of the other.
std::string live_error(const Device& device, const LiveCase& masks, const Problem& problem,
                       const Program& program, std::span<const i64> batches);

}  // namespace maskforge::test
