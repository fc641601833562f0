// Checking all that a database holds.
#pragma once

#include "tuner/tuner.h"

namespace maskforge {

struct Audit {
  i64 problems = 0;
  i64 winners = 0;  // that are whole
  i64 ran = 0;      // of those, the ones whose results were checked
  std::vector<std::string> faults;
};

// Checks the file's structure and every checksum. With a worker device, also runs every current
// winner of its architecture against the reference, in a worker process. It loads no compiler.
Audit audit(Store& store, const WorkerDevice* worker_device);

}  // namespace maskforge
