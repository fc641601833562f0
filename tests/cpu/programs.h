// Builds CPU kernels for any architecture, and runs them between unmapped pages.
#pragma once

#include "support/problems.h"

namespace maskforge::test {

// The architectures that the host runs, from its own down.
std::vector<std::string> runnable_architectures();

// Planned for `arch`, with a cache so small that the tests' problems need slabs.
Target cramped(const std::string& arch);
Target random_target(Random& random);

std::shared_ptr<const Linear> random_operation(Random& random);

// IR is portable, so a plan for wider vectors than the host's is compiled for the host's.
Program program_for(const Problem& problem, const Target& target, const Config& config,
                    Binding binding);
Program best_program(const std::string& family, const Problem& problem, const Target& target);

// Returns what is wrong with the output, or "". Every operand starts, or else ends, at such a page.
std::string fenced_error(const Executable& executable, const Plan& plan, TestCase test,
                         bool at_end);

}  // namespace maskforge::test
