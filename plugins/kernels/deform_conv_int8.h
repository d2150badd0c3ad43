// The convolution on INT8 maps in CHW32. Its problem has the type kInt8, and CHW32's strides:
// `channel` is the distance between planes of 32 channels.
#pragma once

#include "deform_conv.h"

namespace trt_deform {

// As their namesakes in deform_conv.h.
int64_t deform_conv_int8_workspace(const ConvProblem& problem);
void list_deform_conv_int8_plans(const ConvProblem& problem, const Device& device, PlanList& plans);
cudaError_t launch_deform_conv_int8(const ConvProblem& problem, const ConvData& data,
                                    const Plan& plan, cudaStream_t stream);

}  // namespace trt_deform
