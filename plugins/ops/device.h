#pragma once

#include <string>

#include "kernels/plan.h"

namespace trt_deform {

bool gpu_present();

// The current device's limits, as narrowed by TRT_DEFORM_FORCE_PATH and TRT_DEFORM_SM_COUNT.
Device current_device();

// The values of those two variables.
std::string device_overrides();

// Throws unless the kernels were compiled for the current device.
void check_device();

}  // namespace trt_deform
