// Layer normalisation. Up to a warp of lanes shares a row, and no row needs shared memory.
//
//   a row    | run 0 | run 1 | run 2 | run 3 | run 4 | run 5 |
//   lane         0       1       2       3       0       1
//
// A lane keeps its first run in registers, and reads any others a second time.
#include <algorithm>

#include "norm_common.cuh"

namespace trt_deform {
namespace {

struct Args {
  LayerNormProblem p;
  NormData data;
  int lane_shift;  // log2 of the lanes that share a row
};

template <class T, int kCount>
TD_INLINE Run<kCount> load_sum(const NormData& data, unsigned at) {
  Run<kCount> run = Run<kCount>::load(static_cast<const T*>(data.input) + at);
  if (data.residual) {
    const Run<kCount> other = Run<kCount>::load(static_cast<const T*>(data.residual) + at);
#pragma unroll
    for (int i = 0; i < kCount; ++i) run.v[i] += other.v[i];
  }
  return run;
}

template <class T, int kCount>
__global__ void TD_ANY_BLOCK layer_norm_kernel(const Args a) {
  const int lanes = 1 << a.lane_shift, channels = a.p.channels, stride = lanes * kCount;
  const unsigned row = blockIdx.x * (blockDim.x >> a.lane_shift) + (threadIdx.x >> a.lane_shift);
  // A lane with nothing to do still takes part in the shuffles.
  const int first = row < a.p.rows ? (threadIdx.x & (lanes - 1)) * kCount : channels;
  const unsigned start = row * channels;

  Run<kCount> run{};
  if (first < channels) run = load_sum<T, kCount>(a.data, start + first);
  const float pivot = run.v[0];
  Moments moments;
  float count = 0.f;
#pragma unroll 1
  for (int c = first; c < channels; c += stride, count += kCount) {
    const Run<kCount> next = c == first ? run : load_sum<T, kCount>(a.data, start + c);
#pragma unroll
    for (const float value : next.v) moments.add(value - pivot);
  }
  const float mean = warp_sum(count * pivot + moments.sum, 1, lanes) / channels;
  const float squares = warp_sum(moments.squares_from(mean - pivot, count), 1, lanes);
  const float factor = rsqrtf(squares / channels + a.p.epsilon);

#pragma unroll 1
  for (int c = first; c < channels; c += stride) {
    if (c != first) run = load_sum<T, kCount>(a.data, start + c);
    const Run<kCount> scale = Run<kCount>::load(a.data.scale + c);
    const Run<kCount> bias = Run<kCount>::load(a.data.bias + c);
#pragma unroll
    for (int i = 0; i < kCount; ++i) run.v[i] = (run.v[i] - mean) * factor * scale.v[i] + bias.v[i];
    run.store(static_cast<T*>(a.data.output) + (start + c));
  }
}

int run_length(const LayerNormProblem& p) {
  return p.channels % vector_width(p.type) ? 1 : vector_width(p.type);
}

int lane_shift(const LayerNormProblem& p) {
  return std::min(log2_above(p.channels / run_length(p)), 5);
}

struct Kernels {
  bool in_vectors;

  template <class T>
  auto kernel() const {
    return in_vectors ? &layer_norm_kernel<T, 16 / sizeof(T)> : &layer_norm_kernel<T, 1>;
  }
};

}  // namespace

void list_layer_norm_plans(const LayerNormProblem& p, const Device&, PlanList& plans) {
  constexpr int kBestThreads = 128;  // small blocks end evenly, and these still fill an SM
  if (!RealTypes::has(p.type)) return;
  for (const int threads : kBlockSizes) {
    plans.add({"rows",
               {1, 0, log2_of(threads)},
               threads,
               register_bound(1024, 1),
               0,
               ceil_div(int64_t{p.rows}, threads >> lane_shift(p)),
               0,
               double(std::max(threads, kBestThreads)) / std::min(threads, kBestThreads)});
  }
}

cudaError_t launch_layer_norm(const LayerNormProblem& p, const NormData& data, const Plan& plan,
                              cudaStream_t stream) {
  return launch_kernel(RealTypes::kernel(p.type, Kernels{run_length(p) > 1}), plan.blocks,
                       plan.block_size, 0, stream, Args{p, data, lane_shift(p)});
}

}  // namespace trt_deform
