#pragma once

#include "bindings/arguments.h"
#include "sycl/device.h"

namespace woq::bindings {

// Runs `work` as the device's one caller, without the GIL.
template <class Work>
auto on(device::Device& device, const Work& work) {
  const nb::gil_scoped_release unlocked;
  return device.exclusively(work);
}

void bind_device_decoder(nb::module_& module);

}  // namespace woq::bindings
