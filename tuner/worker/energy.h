#pragma once

#include "runtime/device.h"

namespace maskforge {

// More than measure_energy() takes for each replay, besides the time of a few launches.
constexpr double kEnergySecondsAllowed = 30;

// The energy of one launch of each replay, under sustained load. Throws NoEnergyCounter.
std::vector<Energy> measure_energy(std::span<Replay* const> replays);

}  // namespace maskforge
