// A board's energy counter, on a clock that only waiting and reading move.
#pragma once

#include <cmath>

#include "runtime/device.h"

namespace maskforge::test {

struct SimulatedBoard {
  double period = 0.1;  // between the counter's updates
  double drift = 0;     // the share by which power grows in a second, as the board warms
  int stall_every = 0;  // every so many readings are held up
  double seconds = 0.0123;
  double joules = 0;
  double counter = 0;
  int readings = 0;

  void run(double duration, double watts) {
    const double end = seconds + duration;
    const auto joules_at = [&](double time) {
      return joules + watts * (time - seconds) * (1 + drift * (seconds + time) / 2);
    };
    const double update = std::floor(end / period) * period;
    if (update > seconds) counter = joules_at(update);
    joules = joules_at(end);
    seconds = end;
  }
};

class SimulatedReplay final : public Replay {
 public:
  SimulatedReplay(SimulatedBoard& board, double time_us, double watts)
      : board_(board), time_us_(time_us), watts_(watts) {}

  double time_us() override { return time_us_; }
  std::unique_ptr<Load> sustain() override { return std::make_unique<SimulatedLoad>(*this); }

 private:
  struct SimulatedLoad final : Load {
    explicit SimulatedLoad(const SimulatedReplay& source) : replay(source) {}

    Reading read_after(double seconds) override {
      SimulatedBoard& board = replay.board_;
      const bool stalls = board.stall_every > 0 && ++board.readings % board.stall_every == 0;
      board.run(seconds + (stalls ? 0.04 : 0.0002), replay.watts_);
      const double launches = std::floor((board.seconds - began) * 1e6 / replay.time_us_);
      return {board.seconds, board.counter, launches, launches * replay.time_us_ / 1e6};
    }

    const SimulatedReplay& replay;
    double began = replay.board_.seconds;
  };

  SimulatedBoard& board_;
  double time_us_;
  double watts_;
};

}  // namespace maskforge::test
