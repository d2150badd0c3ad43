// Layer and group normalisation, each in one launch, with sums in FP32.
#pragma once

#include <cuda_runtime_api.h>

#include "activation.h"
#include "plan.h"

namespace trt_deform {

struct NormData {
  const void* input;
  const void* residual;  // or null
  const float *scale, *bias;
  void* output;
};

struct LayerNormProblem {
  Element type;
  int rows, channels;
  float epsilon;
};

void list_layer_norm_plans(const LayerNormProblem& problem, const Device& device, PlanList& plans);
cudaError_t launch_layer_norm(const LayerNormProblem& problem, const NormData& data,
                              const Plan& plan, cudaStream_t stream);

struct GroupNormProblem {
  Element type;
  bool channels_last;  // input and output are HWC8, not planar
  int batch, channels, group_size, pixels;
  float epsilon;
  Activation activation;
};

// Whether the kernel for HWC8 takes groups of this many channels.
bool group_norm_takes_hwc8(int group_size);
void list_group_norm_plans(const GroupNormProblem& problem, const Device& device, PlanList& plans);
cudaError_t launch_group_norm(const GroupNormProblem& problem, const NormData& data,
                              const Plan& plan, cudaStream_t stream);

}  // namespace trt_deform
