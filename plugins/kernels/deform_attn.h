#pragma once

#include <cuda_runtime_api.h>

#include "plan.h"

namespace trt_deform {

constexpr int kMaxLevels = 32;
constexpr int kMaxPoints = 1024;
constexpr int kMaxInt8Points = 255;  // of up to 2^23 each, in a 32-bit sum

enum class Reference { kNone, kPoints, kBoxes };

struct AttnProblem {
  Element type, locations_type, weights_type;
  int batch, pixels, heads, head_size, queries;
  int pitch, first_channel;  // all channels of a pixel of value, and where the heads start in it
  int levels, points;
  int level_points[kMaxLevels];
  bool packed, softmax;
  int discrete;
  Reference reference;
  int reference_batch, reference_levels, reference_width;
  float box_scale;
  float scale_ratio;  // for INT8: the values' quantization scale over the output's
};

struct AttnData {
  const void* value;       // [N, S, pitch]
  const int32_t* shapes;   // [L, 2]
  const void* locations;   // [N, Q, M, P, 2], or [N, Q, M, 3P] if packed
  const void* weights;     // [N, Q, M, P]; the locations if packed
  const float* reference;  // [N or 1, Q, L or 1, width]
  void* output;            // [N, Q, M * D]
};

// Adds none for types that the kernels lack, which the launch refuses too.
void list_deform_attn_plans(const AttnProblem& problem, const Device& device, PlanList& plans);
cudaError_t launch_deform_attn(const AttnProblem& problem, const AttnData& data, const Plan& plan,
                               cudaStream_t stream);

}  // namespace trt_deform
