// Ordinary attention in one launch, whose scores never reach memory.
#pragma once

#include <cuda_runtime_api.h>

#include "plan.h"

namespace trt_deform {

constexpr int kDenseHeadStep = 8, kMaxDenseHead = 64;

struct DenseAttnProblem {
  Element type;
  int batch, queries, keys, heads, head_size;
  float scale;
};

struct DenseAttnData {
  const void *query, *key, *value;
  void* output;
};

void list_dense_attn_plans(const DenseAttnProblem& problem, const Device& device, PlanList& plans);
cudaError_t launch_dense_attn(const DenseAttnProblem& problem, const DenseAttnData& data,
                              const Plan& plan, cudaStream_t stream);

}  // namespace trt_deform
