// Flattening gives a thread 8 channels of one pixel, and neighbouring threads read neighbouring
// addresses. Gathering gives it one value, since a box has only four.
#include "memory.cuh"
#include "rows.h"

namespace trt_deform {
namespace {

constexpr int kVector = 8;

template <class Problem, class Data>
struct Args {
  Problem p;
  Data data;
  unsigned threads;  // that have work
};
using FlattenArgs = Args<FlattenProblem, FlattenData>;
using GatherArgs = Args<GatherRowsProblem, GatherRowsData>;

template <class T, bool kChannelsLast>
__global__ void TD_ANY_BLOCK flatten_kernel(const FlattenArgs a) {
  const FlattenProblem& p = a.p;
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x, vectors = p.channels / kVector;
  if (index >= a.threads) return;
  const unsigned image = index / (vectors * p.rows), within = index % (vectors * p.rows);
  const unsigned row = kChannelsLast ? within / vectors : within % p.rows;
  const unsigned channel = (kChannelsLast ? within % vectors : within / p.rows) * kVector;

  // Unrolled, because an index into the parameters would put them on the stack.
  const void* map = a.data.maps[0];
  unsigned pixel = row, pixels = p.pixels[0];
#pragma unroll
  for (int i = 1; i < kMostMaps; ++i) {
    if (pixel >= pixels) pixel -= pixels, pixels = p.pixels[i], map = a.data.maps[i];
  }

  const T* from = static_cast<const T*>(map) + image * pixels * p.channels;
  T* to = static_cast<T*>(a.data.output) + (image * p.rows + row) * p.channels + channel;
  if (kChannelsLast) {
    *reinterpret_cast<uint4*>(to) = load16(from + pixel * p.channels + channel);
    return;
  }
  float values[kVector];
#pragma unroll
  for (int i = 0; i < kVector; ++i) values[i] = to_float(from[(channel + i) * pixels + pixel]);
#pragma unroll
  for (int i = 0; i < kVector; i += 16 / sizeof(T)) store16(to + i, values + i);
}

template <class T>
__global__ void TD_ANY_BLOCK gather_rows_kernel(const GatherArgs a) {
  const GatherRowsProblem& p = a.p;
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= a.threads) return;
  const unsigned pick = index / p.channels, image = p.shared ? 0 : pick / p.picked;
  const unsigned row = image * p.rows + min(max(a.data.indices[pick], 0), p.rows - 1);
  static_cast<T*>(a.data.output)[index] =
      static_cast<const T*>(a.data.input)[row * p.channels + index % p.channels];
}

struct PlanarKernels {
  template <class T>
  auto kernel() const {
    return &flatten_kernel<T, false>;
  }
};

struct GatherKernels {
  template <class T>
  auto kernel() const {
    return &gather_rows_kernel<T>;
  }
};

// No tensor has 2^31 elements.
unsigned threads_of(const FlattenProblem& p) {
  return int64_t{p.batch} * p.rows * p.channels / kVector;
}
unsigned threads_of(const GatherRowsProblem& p) { return int64_t{p.batch} * p.picked * p.channels; }

void list_plans(const char* kernel, Element type, unsigned work, PlanList& plans) {
  constexpr int kUsualThreads = 256;
  if (!RealTypes::has(type)) return;
  for (const int threads : kBlockSizes) {
    plans.add({kernel,
               {1, 0, log2_of(threads)},
               threads,
               register_bound(1024, 1),
               0,
               ceil_div(int64_t{work}, threads),
               0,
               threads == kUsualThreads ? 1. : 2.});
  }
}

template <class Problem, class Data>
cudaError_t launch(void (*kernel)(Args<Problem, Data>), const Problem& p, const Data& data,
                   const Plan& plan, cudaStream_t stream) {
  const dim3 grid(ceil_div(threads_of(p), plan.block_size));
  return launch_kernel(kernel, grid, plan.block_size, 0, stream, {p, data, threads_of(p)});
}

}  // namespace

void list_flatten_plans(const FlattenProblem& p, PlanList& plans) {
  list_plans(p.channels_last ? "vectors" : "planar", p.type, threads_of(p), plans);
}

cudaError_t launch_flatten(const FlattenProblem& p, const FlattenData& data, const Plan& plan,
                           cudaStream_t stream) {
  const auto kernel =
      p.channels_last ? &flatten_kernel<__half, true> : RealTypes::kernel(p.type, PlanarKernels{});
  return launch(kernel, p, data, plan, stream);
}

void list_gather_rows_plans(const GatherRowsProblem& p, PlanList& plans) {
  list_plans("values", p.type, threads_of(p), plans);
}

cudaError_t launch_gather_rows(const GatherRowsProblem& p, const GatherRowsData& data,
                               const Plan& plan, cudaStream_t stream) {
  return launch(RealTypes::kernel(p.type, GatherKernels{}), p, data, plan, stream);
}

}  // namespace trt_deform
