// Copies that make rows: a row for each pixel of some maps, and the rows that indices choose.
#pragma once

#include <cuda_runtime_api.h>

#include "plan.h"

namespace trt_deform {

constexpr int kMostMaps = 6;

struct FlattenProblem {
  Element type;
  bool channels_last;  // the maps are HWC8, not planar
  int batch, channels, rows;
  int pixels[kMostMaps];  // 0 after the last map
};

struct FlattenData {
  const void* maps[kMostMaps];
  void* output;
};

void list_flatten_plans(const FlattenProblem& problem, PlanList& plans);
cudaError_t launch_flatten(const FlattenProblem& problem, const FlattenData& data, const Plan& plan,
                           cudaStream_t stream);

struct GatherRowsProblem {
  Element type;
  bool shared;  // one image's rows serve for all
  int batch, rows, picked, channels;
};

struct GatherRowsData {
  const void* input;
  const int32_t* indices;
  void* output;
};

void list_gather_rows_plans(const GatherRowsProblem& problem, PlanList& plans);
cudaError_t launch_gather_rows(const GatherRowsProblem& problem, const GatherRowsData& data,
                               const Plan& plan, cudaStream_t stream);

}  // namespace trt_deform
