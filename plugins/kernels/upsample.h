// A depthwise transposed convolution that is added to a finer map, as in DLA's upward aggregation.
#pragma once

#include <cuda_runtime_api.h>

#include "plan.h"

namespace trt_deform {

struct UpsampleAxis {
  int input, output, kernel, stride, padding;
};

struct UpsampleProblem {
  Element type;
  bool channels_last;  // the maps are HWC8, not planar
  int batch, channels;
  UpsampleAxis y, x;
};

struct UpsampleData {
  const void *input, *residual, *weight;
  void* output;
};

void list_upsample_plans(const UpsampleProblem& problem, const Device& device, PlanList& plans);
cudaError_t launch_upsample(const UpsampleProblem& problem, const UpsampleData& data,
                            const Plan& plan, cudaStream_t stream);

}  // namespace trt_deform
