// Depthwise upsampling. A thread makes one vector of an output pixel, or one value if the maps are
// planar, and a block lies within a row. With 4 taps, a stride of 2 and a padding of 1:
//
//   output    0       1       2       3
//   input     0     1   0   1   0   2   1
//   tap       1     0   2   1   3   0   2
#include "norm_common.cuh"
#include "upsample.h"

namespace trt_deform {
namespace {

struct Args {
  UpsampleProblem p;
  UpsampleData data;
};

// The last input that reaches an output, and its tap. Each one before it has a later tap.
struct Source {
  int input, tap;

  TD_INLINE Source(const UpsampleAxis& axis, unsigned output) {
    input = min((output + axis.padding) / axis.stride, axis.input - 1);
    tap = output + axis.padding - input * axis.stride;
  }
  TD_INLINE bool exists(const UpsampleAxis& axis) const { return input >= 0 && tap < axis.kernel; }
  TD_INLINE void step(const UpsampleAxis& axis) { --input, tap += axis.stride; }
};

template <class T, int kCount>
__global__ void TD_ANY_BLOCK upsample_kernel(const Args a) {
  const UpsampleProblem& p = a.p;
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x, vectors = p.channels / kCount;
  if (index >= vectors * p.x.output) return;
  const unsigned column = kCount > 1 ? index / vectors : index % p.x.output;
  const unsigned channel = kCount > 1 ? index % vectors * kCount : index / p.x.output;
  const auto at = [&](unsigned row, unsigned rows, unsigned column, unsigned columns) {
    return kCount > 1 ? ((blockIdx.z * rows + row) * columns + column) * p.channels + channel
                      : ((blockIdx.z * p.channels + channel) * rows + row) * columns + column;
  };
  const auto load = [](const void* tensor, unsigned at) {
    return Run<kCount>::load(static_cast<const T*>(tensor) + at);
  };

  const unsigned own = at(blockIdx.y, p.y.output, column, p.x.output);
  Run<kCount> sum = load(a.data.residual, own);
  const Source last(p.x, column);
#pragma unroll 1
  for (Source y(p.y, blockIdx.y); y.exists(p.y); y.step(p.y)) {
#pragma unroll 1
    for (Source x = last; x.exists(p.x); x.step(p.x)) {
      const auto value = load(a.data.input, at(y.input, p.y.input, x.input, p.x.input));
      const auto weight = load(a.data.weight, (y.tap * p.x.kernel + x.tap) * p.channels + channel);
#pragma unroll
      for (int i = 0; i < kCount; ++i) sum.v[i] += value.v[i] * weight.v[i];
    }
  }
  sum.store(static_cast<T*>(a.data.output) + own);
}

int64_t row_blocks(const UpsampleProblem& p, int threads) {
  return ceil_div(int64_t{p.x.output} * p.channels / (p.channels_last ? 8 : 1), threads);
}

struct PlanarKernels {
  template <class T>
  auto kernel() const {
    return &upsample_kernel<T, 1>;
  }
};

}  // namespace

void list_upsample_plans(const UpsampleProblem& p, const Device&, PlanList& plans) {
  constexpr int kStartThreads = 16;  // a guess at what starting a block costs, in threads' work
  if (!RealTypes::has(p.type)) return;
  for (const int threads : kBlockSizes) {
    plans.add(
        {p.channels_last ? "vectors" : "planar",
         {1, 0, log2_of(threads)},
         threads,
         register_bound(1024, 1),
         0,
         row_blocks(p, threads) * p.y.output * p.batch,
         0,
         // Past 256 threads, too few blocks are resident to end evenly.
         double(row_blocks(p, threads)) * (threads + kStartThreads) * (threads > 256 ? 2 : 1)});
  }
}

cudaError_t launch_upsample(const UpsampleProblem& p, const UpsampleData& data, const Plan& plan,
                            cudaStream_t stream) {
  const auto kernel =
      p.channels_last ? &upsample_kernel<__half, 8> : RealTypes::kernel(p.type, PlanarKernels{});
  return launch_kernel(kernel, dim3(row_blocks(p, plan.block_size), p.y.output, p.batch),
                       plan.block_size, 0, stream, Args{p, data});
}

}  // namespace trt_deform
