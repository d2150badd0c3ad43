#pragma once

#include <cuda_runtime_api.h>

#include "plan.h"

namespace trt_deform {

constexpr int kMaxAggregateTaps = 1024;

struct AggregateAxis {
  int size, out_size, kernel, stride, padding, dilation;

  TD_HOST_DEVICE int half_extent() const { return dilation * (kernel - 1) / 2; }
  // The input pixel on which output pixel i's kernel is centred.
  TD_HOST_DEVICE int centre(int i) const { return i * stride - padding + half_extent(); }
};

struct AggregateProblem {
  Element type, offset_type;
  int batch, channels, groups, group_size, taps;
  AggregateAxis y, x;
  float offset_scale;
  bool remove_center, packed, softmax;
  int offset_row;  // the last dimension of the offset tensor
};

struct AggregateData {
  const void* input;   // [N, H, W, G * D]
  const void* offset;  // [N, Ho, Wo, offset_row]
  const void* mask;    // [N, Ho, Wo, G * K]; the offset if packed
  void* output;        // [N, Ho, Wo, G * D]
};

// Adds none for types that the kernels lack, which the launch refuses too.
void list_deform_aggregate_plans(const AggregateProblem& problem, const Device& device,
                                 PlanList& plans);
cudaError_t launch_deform_aggregate(const AggregateProblem& problem, const AggregateData& data,
                                    const Plan& plan, cudaStream_t stream);

}  // namespace trt_deform
