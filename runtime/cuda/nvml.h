// NVML, loaded at run time. Nothing here changes a device's settings.
#pragma once

#include "runtime/cuda/driver.h"

namespace maskforge::cuda {

// The energy that a whole board has used, its memory included.
class EnergyCounter {
 public:
  // Throws NoEnergyCounter, as joules() does.
  explicit EnergyCounter(CUdevice device);

  // Since the driver was loaded, as of the counter's last update.
  double joules() const;

 private:
  void* handle_ = nullptr;
};

}  // namespace maskforge::cuda
