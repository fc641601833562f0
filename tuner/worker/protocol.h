// What the tuner and its worker process say to each other. Each order gets one report.
#pragma once

#include "runtime/device.h"

namespace maskforge {

struct Order {
  int bench = 0;                   // names a problem's buffers in the worker
  std::optional<Problem> problem;  // starts to make them
  std::vector<int> finished;       // benches to drop first
  std::vector<Program> programs;   // are checked, and then timed in turn
  int replays = 0;
  double cutoff_us = 0;  // if not 0, a program that starts out slower is not timed again
  bool energy = false;   // is measured too
};

struct Report {
  std::string error;          // not of a candidate's making, such as a lack of memory
  std::vector<Trial> trials;  // one for each program, without their configs
  bool preparing = false;     // the bench can take no programs yet
};

Bytes encode(const Order& order);
Bytes encode(const Report& report);
Order decode_order(ByteView bytes);
Report decode_report(ByteView bytes);

}  // namespace maskforge
