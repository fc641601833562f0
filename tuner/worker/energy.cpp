#include "tuner/worker/energy.h"

#include <cmath>

namespace maskforge {
namespace {

// In seconds. A counter is updated every 20 to 100 ms, and the settling and the window end at the
// next update, so each takes 0.2 s on the slowest.
constexpr double kWarmUp = 0.5;     // for the board to reach its power limit
constexpr double kSettling = 0.15;  // for the clock to follow a change of kernel
constexpr double kWindow = 0.17;
constexpr double kPoll = 0.001;
constexpr double kLongestSilence = 3;

// The first reading after the counter's next update, with the time of that update.
Load::Reading next_update(Load& load, double pause) {
  constexpr int kMostDoubtful = 3;
  Load::Reading last = load.read_after(pause);
  double updated = last.seconds;
  double shortest_gap = HUGE_VAL;
  for (int doubtful = 0;;) {
    Load::Reading now = load.read_after(kPoll);
    const double gap = now.seconds - last.seconds;
    const bool is_update = now.joules != last.joules;
    // A thread that was held up does not know when the update came.
    const bool is_prompt = std::isfinite(shortest_gap) && gap <= 2 * (shortest_gap + kPoll);
    last = now;
    shortest_gap = std::min(shortest_gap, gap);
    if (is_update) {
      updated = now.seconds;
      now.seconds -= gap / 2;
      if (is_prompt || ++doubtful > kMostDoubtful) return now;
    } else if (now.seconds - updated > kLongestSilence) {
      fail<NoEnergyCounter>("the energy counter stood still for {} s under load", kLongestSilence);
    }
  }
}

// From one update to another, so that the counter's steps cost no accuracy.
Energy measure_window(Replay& replay, double settling) {
  const std::unique_ptr<Load> load = replay.sustain();
  const Load::Reading first = next_update(*load, settling);
  Load::Reading last = first;
  while (last.launches == first.launches) last = next_update(*load, kWindow);
  const double watts = (last.joules - first.joules) / (last.seconds - first.seconds);
  if (!(watts > 0)) fail<NoEnergyCounter>("the energy counter ran backwards");
  const double seconds =
      (last.launch_seconds - first.launch_seconds) / (last.launches - first.launches);
  return {watts * seconds, watts};
}

}  // namespace

// There and back again, so that a steady drift, as of the board's temperature, favours none.
std::vector<Energy> measure_energy(std::span<Replay* const> replays) {
  std::vector<Energy> energies;
  for (Replay* const replay : replays)
    energies.push_back(measure_window(*replay, energies.empty() ? kWarmUp : kSettling));
  for (std::size_t i = replays.size(); i-- > 0;) {
    const Energy again = measure_window(*replays[i], kSettling);
    energies[i] = {(energies[i].joules + again.joules) / 2, (energies[i].watts + again.watts) / 2};
  }
  return energies;
}

}  // namespace maskforge
