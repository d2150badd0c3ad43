#pragma once

#include <cuda_runtime_api.h>

#include "plan.h"

namespace trt_deform {

struct MultiviewProblem {
  Element type, weights_type;
  bool gate;
  int batch, pixels, channels, groups;
  int anchors, points, cameras, levels;
};

struct MultiviewData {
  const void* features;    // [N, S, C]
  const int32_t* shapes;   // [cameras, L, 2]
  const int32_t* starts;   // [cameras, L]
  const float* locations;  // [N, A, P, cameras, 2]
  const void* weights;     // [N, A, P, cameras, L, G]
  void* output;            // [N, A, C]
};

// Adds none for types that the kernels lack, which the launch refuses too.
void list_deform_multiview_plans(const MultiviewProblem& problem, const Device& device,
                                 PlanList& plans);
cudaError_t launch_deform_multiview(const MultiviewProblem& problem, const MultiviewData& data,
                                    const Plan& plan, cudaStream_t stream);

}  // namespace trt_deform
