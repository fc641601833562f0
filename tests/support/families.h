// Tests name no list of families: they ask each one which problems it takes.
#pragma once

#include <functional>

#include "base/random.h"
#include "generator/family.h"

namespace maskforge::test {

// Makes a random problem of one kind, whether or not a given family takes it.
using Draw = std::function<Problem(Random&)>;

// The families that take any of some hundred problems.
std::vector<std::string> families_taking(const Draw& draw, const Target& target);

// Draws until the family takes the problem. One that it takes only as a dense matrix has the least
// to go wrong, and is mostly passed over.
Problem draw_for(const std::string& family, const Draw& draw, const Target& target, Random& random);

// Any of the family's candidates.
Config random_config(const std::string& family, const Problem& problem, const Target& target,
                     Random& random);

// The best guess in plain BSR of each family that has one. Fails if none has.
std::vector<Config> best_configs(const Problem& problem, const Target& target);
Config best_config(const std::string& family, const Problem& problem, const Target& target);

}  // namespace maskforge::test
