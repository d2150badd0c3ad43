// Group normalisation. A block owns whole groups of one image, so that no sum crosses blocks: it
// reads them once for their mean and variance, and again to write them.
//
//   planar: a block takes one group       HWC8: a block takes a band of channels of every pixel
//
//   | channel 0 | channel 1 | ...                   group 0   group 1   group 2   group 3
//   <------ one group ------>             pixel 0  | thread 0 | thread 1 |
//                                         pixel 1  | thread 2 | thread 3 |    another block
//                                                  <------ a band ------->
#include <algorithm>

#include "norm_common.cuh"

namespace trt_deform {
namespace {

constexpr int kVector = vector_width(Element::kHalf);
constexpr int kWidestBand = 32 * kVector;  // a pixel's band is at most a warp's load
constexpr int kBandDoublings = 3;          // from one vector to a cache line

struct Args {
  GroupNormProblem p;
  NormData data;
  int band, lane_shift;  // in channels; log2 of the lanes that share a pixel's band
};

// In every thread. `scratch` has a float for each warp.
TD_INLINE float block_sum(float value, float* scratch) {
  value = warp_sum(value, 1, 32);
  if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? scratch[threadIdx.x % 32] : 0.f, 1, 32);
}

template <class T, int kCount>
__global__ void TD_ANY_BLOCK group_norm_planar_kernel(const Args a) {
  __shared__ float sums[32], squares[32];
  const unsigned size = a.p.group_size * a.p.pixels, channel = blockIdx.x * a.p.group_size;
  const unsigned start = (blockIdx.y * a.p.channels + channel) * a.p.pixels;
  const T* input = static_cast<const T*>(a.data.input) + start;
  const unsigned first = threadIdx.x * kCount, stride = blockDim.x * kCount;

  const float pivot = first < size ? to_float(input[first]) : 0.f;
  Moments moments;
  float count = 0.f;
#pragma unroll 4
  for (unsigned i = first; i < size; i += stride, count += kCount) {
    const Run<kCount> run = Run<kCount>::load(input + i);
#pragma unroll
    for (const float value : run.v) moments.add(value - pivot);
  }
  const float mean = block_sum(count * pivot + moments.sum, sums) / size;
  const float variance = block_sum(moments.squares_from(mean - pivot, count), squares) / size;
  const float factor = rsqrtf(variance + a.p.epsilon);

#pragma unroll 2
  for (unsigned i = first; i < size; i += stride) {
    Run<kCount> run = Run<kCount>::load(input + i);
    const unsigned own = channel + i / a.p.pixels;
    const float scale = factor * __ldg(a.data.scale + own), bias = __ldg(a.data.bias + own);
#pragma unroll
    for (float& value : run.v) value = (value - mean) * scale + bias;
    a.p.activation.apply(run.v);
    run.store(static_cast<T*>(a.data.output) + (start + i));
  }
}

// Shared memory has a row of a float for each channel, and then a row of pairs for each warp:
//
//                   centres   the first row of pairs    the second
//   after pass 1    pivot     warp 0's moments          warp 1's
//   by channel      mean      variance, -
//   by group                                            scale, shift
__global__ void TD_ANY_BLOCK group_norm_banded_kernel(const Args a) {
  using Vector = Run<kVector>;
  extern __shared__ __align__(8) float centres[];
  const int lanes = 1 << a.lane_shift, width = lanes * kVector;
  float2* pairs = reinterpret_cast<float2*>(centres + width);
  const int band = min(a.band, a.p.channels - int(blockIdx.x) * a.band);
  const int own = (threadIdx.x & (lanes - 1)) * kVector, channel = blockIdx.x * a.band + own;
  const unsigned pitch = round_up(a.p.channels, kVector), pixels = a.p.pixels;
  const unsigned start = blockIdx.y * pixels * pitch + channel;
  const __half* input = static_cast<const __half*>(a.data.input) + start;
  const unsigned first = own < band ? threadIdx.x >> a.lane_shift : pixels;
  const unsigned stride = blockDim.x >> a.lane_shift;

  Vector pivot{};
  if (own < band) {
    const auto at = [&](unsigned sevenths) {
      return Vector::load(input + pixels / 7 * sevenths * pitch);
    };
    const Vector early = at(1), middle = at(3), late = at(6);
#pragma unroll
    for (int i = 0; i < kVector; ++i) pivot.v[i] = median(early.v[i], middle.v[i], late.v[i]);
  }
  Moments moments[kVector];
#pragma unroll 4
  for (unsigned pixel = first; pixel < pixels; pixel += stride) {
    const Vector run = Vector::load(input + pixel * pitch);
#pragma unroll
    for (int i = 0; i < kVector; ++i) moments[i].add(run.v[i] - pivot.v[i]);
  }
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const float2 warp{warp_sum(moments[i].sum, lanes, 32), warp_sum(moments[i].squares, lanes, 32)};
    if (threadIdx.x % 32 < lanes) pairs[threadIdx.x / 32 * width + own + i] = warp;
    if (threadIdx.x < lanes) centres[own + i] = pivot.v[i];
  }
  __syncthreads();

  for (int c = threadIdx.x; c < band; c += blockDim.x) {
    Moments all;
    for (int warp = 0; warp < blockDim.x / 32; ++warp) {
      all.sum += pairs[warp * width + c].x, all.squares += pairs[warp * width + c].y;
    }
    centres[c] += all.mean(pixels);
    pairs[c].x = all.squares_from(all.mean(pixels), pixels) / pixels;
  }
  __syncthreads();
  for (int c = threadIdx.x; c < band; c += blockDim.x) {
    const int size = a.p.group_size, group = c / size * size;
    float mean = 0.f, variance = 0.f;
    for (int i = group; i < group + size; ++i) mean += centres[i];
    mean /= size;
    for (int i = group; i < group + size; ++i)
      variance += pairs[i].x + (centres[i] - mean) * (centres[i] - mean);
    const int at = blockIdx.x * a.band + c;
    const float scale = rsqrtf(variance / size + a.p.epsilon) * __ldg(a.data.scale + at);
    pairs[width + c] = {scale, __ldg(a.data.bias + at) - mean * scale};
  }
  __syncthreads();

  Vector scale{}, shift{};
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    if (own + i < band)
      scale.v[i] = pairs[width + own + i].x, shift.v[i] = pairs[width + own + i].y;
  }
#pragma unroll 2
  for (unsigned pixel = first; pixel < pixels; pixel += stride) {
    Vector run = Vector::load(input + pixel * pitch);
    // HWC8's padding may hold NaN, and must become zero.
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      run.v[i] = own + i < band ? run.v[i] * scale.v[i] + shift.v[i] : 0.f;
    a.p.activation.apply(run.v);
    run.store(static_cast<__half*>(a.data.output) + (start + pixel * pitch));
  }
}

struct PlanarKernels {
  bool in_vectors;

  template <class T>
  auto kernel() const {
    return in_vectors ? &group_norm_planar_kernel<T, 16 / sizeof(T)>
                      : &group_norm_planar_kernel<T, 1>;
  }
};

// The fewest channels that are whole groups and whole vectors.
int narrowest_band(int group_size) {
  int band = group_size;
  while (band % kVector) band *= 2;
  return band;
}

int lane_shift(int band) { return log2_above(band / kVector); }

// In cycles of the SM with the most blocks, which is bound by the cache lines that it touches, or
// with few threads by its loads' latency.
double cost(int64_t blocks, int threads, double loads, double lines, const Device& device) {
  constexpr double kLoadCycles = 250.0;  // L2's latency, shared by the loads of an unrolled loop
  constexpr double kSumCycles = 1500.0;  // the sums between the two passes: empirical
  const int64_t queue = ceil_div(blocks, device.sm_count);
  return std::max(queue * lines,
                  ceil_div(queue * threads, 1024) * (kSumCycles + loads / threads * kLoadCycles));
}

}  // namespace

bool group_norm_takes_hwc8(int group_size) { return narrowest_band(group_size) <= kWidestBand; }

void list_group_norm_plans(const GroupNormProblem& p, const Device& device, PlanList& plans) {
  constexpr double kPasses = 3.0;            // two to read and one to write
  constexpr double kL2BytesPerCycle = 64.0;  // for one SM
  if (!RealTypes::has(p.type)) return;
  for (const int threads : kBlockSizes) {
    const auto add = [&](const char* name, int tiling, int band, int shared_bytes) {
      const int64_t blocks = int64_t{p.batch} * ceil_div(p.channels, band);
      const double bytes = double(band) * element_bytes(p.type);
      const double lines = std::max(bytes / kL2BytesPerCycle, p.channels_last ? 1.0 : 0.0);
      plans.add(
          {name,
           {1, tiling, log2_of(threads)},
           threads,
           register_bound(1024, 1),
           shared_bytes,
           blocks,
           0,
           cost(blocks, threads, 2 * p.pixels * bytes / 16, kPasses * p.pixels * lines, device)});
    };
    if (!p.channels_last) {
      add("planar", 0, p.group_size, 0);
      continue;
    }
    static const char* const kNames[] = {"band", "band x2", "band x4", "band x8"};
    for (int doublings = 0; doublings <= kBandDoublings; ++doublings) {
      const int band = narrowest_band(p.group_size) << doublings;
      if (doublings && (band > kWidestBand / 2 || band / 2 >= p.channels)) break;
      const int width = kVector << lane_shift(band);
      add(kNames[doublings], 1 + doublings, band,
          width * (sizeof(float) + threads / 32 * sizeof(float2)));
    }
  }
}

cudaError_t launch_group_norm(const GroupNormProblem& p, const NormData& data, const Plan& plan,
                              cudaStream_t stream) {
  const dim3 grid(plan.blocks / p.batch, p.batch);
  if (!p.channels_last) {
    const PlanarKernels kernels{p.pixels % vector_width(p.type) == 0};
    return launch_kernel(RealTypes::kernel(p.type, kernels), grid, plan.block_size, 0, stream,
                         Args{p, data, 0, 0});
  }
  const int band = narrowest_band(p.group_size) << (plan.variant.tiling - 1);
  return launch_kernel(group_norm_banded_kernel, grid, plan.block_size, plan.shared_bytes, stream,
                       Args{p, data, band, lane_shift(band)});
}

}  // namespace trt_deform
