#pragma once

#include <cuda_runtime_api.h>

#include "activation.h"
#include "plan.h"

namespace trt_deform {

// The strides, in elements, of a tensor [N, C, H, W] whose H * W pixels are evenly spaced.
struct Strides {
  unsigned image, channel, pixel;
};

struct ConvAxis {
  int size, out_size, kernel, stride, padding, dilation;
};

struct ConvProblem {
  Element type, offset_type;
  bool channels_last;  // input and output are HWC8, not planar
  int batch, channels, groups, offset_groups, taps;
  int group_inputs, group_outputs, offset_inputs;  // the channels of one group of each kind
  ConvAxis y, x;
  Strides input, offset, mask, output;
  bool mask_sigmoid;
  Activation activation;
  float input_scale, output_scale;  // INT8's quantization scales
};

struct ConvData {
  const void* input;
  const void* offset;
  const void* mask;    // or null
  const void* weight;  // [Co, kh, kw, C / groups]
  const float* bias;   // or null
  void* output;
  void* workspace;
  const float* weight_scale;  // of INT8 filters, for each output
};

// Enough for any plan of this problem, and of one with a smaller batch or map.
int64_t deform_conv_workspace(const ConvProblem& problem);
// Adds none for types that the kernels lack, which the launch refuses too.
void list_deform_conv_plans(const ConvProblem& problem, const Device& device, PlanList& plans);
cudaError_t launch_deform_conv(const ConvProblem& problem, const ConvData& data, const Plan& plan,
                               cudaStream_t stream);

}  // namespace trt_deform
