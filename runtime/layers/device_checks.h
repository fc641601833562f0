#pragma once

#include "problem/operands.h"
#include "runtime/device.h"

namespace maskforge {

class DeviceChecks final : public OperandChecks {
 public:
  DeviceChecks(std::string_view function, const Device& device)
      : OperandChecks(function, device.target().is_cpu()), device_(device) {}

 private:
  void place(std::string_view name, const void* start) const override {
    const Device::Place found = device_.place_of(start);
    if (found == Device::Place::device) return;
    refuse("{}: {} is in {} memory, but the layer runs on {}", verb, name,
           found == Device::Place::host ? "host" : "another device's", device_.spec());
  }

  const Device& device_;
};

}  // namespace maskforge
