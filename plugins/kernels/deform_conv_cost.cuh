// The convolution's cost model: estimated times, which order its plans. All are in cycles of the
// busiest SM, so that plans of different kernels compare.
#pragma once

#include "deform_conv_route.cuh"

namespace trt_deform {

// Of bringing x and the filters to where the route's kernel reads them.
double staging_cost(const Route& route, const Device& device);

// Of each kernel, in a grid of `blocks`. The GEMM's includes the split-K reduction.
double gemm_cost(const ConvProblem& p, const ConvTile& tile, int splits, int64_t blocks,
                 const Device& device);
double warp_cost(const ConvProblem& p, int threads, int64_t blocks, const Device& device);
double direct_cost(const ConvProblem& p, int threads, int64_t blocks, const Device& device);

}  // namespace trt_deform
