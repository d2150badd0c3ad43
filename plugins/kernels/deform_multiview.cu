// Sparse4D's aggregation. A block makes one slice of one anchor's channels.
//
// A view is one point in one camera. Most views fall outside their camera, so they are sifted
// before anything else is read for them:
//
//   views       v0  v1  v2  v3  v4  v5  v6  v7 ...    a thread tests one
//                   |               |
//   visible         v1              v5                packed in order, in shared memory
//                  /  \            /  \               a thread locates one level of one
//   table       v1,l0  v1,l1    v5,l0  v5,l1
//                 |      |        |      |            a set of lanes loads a sample's channels
//   sums        set 0  set 1    set 0  set 1          added across the sets at the end
//
// So a sample is located once for all groups, and the order of the sum is fixed.
#include "deform_multiview.h"

#include <algorithm>

#include "gather.cuh"

namespace trt_deform {
namespace {

struct Args {
  MultiviewProblem p;
  MultiviewData data;
  int lane_shift;
};

struct View {
  float x, y;
  int number;  // point * cameras + camera
};

template <class Blend>
struct alignas(16) Entry {
  Blend blend;
  unsigned index;    // of the sample's origin, in elements
  unsigned weights;  // of its first group's weight, among the anchor's
  uint2 steps;
};

// A thread has one entry, whose place its sums take at the end, and one view. A warp has a count.
constexpr int kEntryBytes = 32;
constexpr int shared_bytes(int threads) {
  return threads * (kEntryBytes + sizeof(View)) + threads / 32 * sizeof(int);
}

// NaN is not visible. Without the gate, a point reaches half a pixel of the coarsest level further.
TD_INLINE bool is_visible(const Args& a, const View& view) {
  float2 reach = {0.f, 0.f};
  if (!a.p.gate) {
    const int32_t* sizes = a.data.shapes + view.number % a.p.cameras * a.p.levels * 2;
    int height = sizes[0], width = sizes[1];
    for (int level = 1; level < a.p.levels; ++level) {
      height = min(height, sizes[2 * level]);
      width = min(width, sizes[2 * level + 1]);
    }
    reach = make_float2(__fdividef(0.5f, max(width, 1)), __fdividef(0.5f, max(height, 1)));
  }
  return view.x > -reach.x && view.x < 1.f + reach.x && view.y > -reach.y && view.y < 1.f + reach.y;
}

// Packs the visible ones of the block's views into `visible`, and returns their number.
TD_INLINE int sift(const Args& a, const float* locations, int number, View* visible, int* counts) {
  View view{CUDART_NAN_F, CUDART_NAN_F, 0};
  if (number < a.p.points * a.p.cameras)
    view = {__ldg(locations + 2 * number), __ldg(locations + 2 * number + 1), number};
  const bool seen = is_visible(a, view);
  const unsigned votes = __ballot_sync(kWholeWarp, seen);
  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  if (lane == 0) counts[warp] = __popc(votes);
  __syncthreads();

  int rank = __popc(votes & ((1u << lane) - 1)), total = 0;
#pragma unroll 1
  for (unsigned w = 0; w < blockDim.x / 32; ++w) {
    if (w == warp) rank += total;
    total += counts[w];
  }
  if (seen) visible[rank] = view;
  __syncthreads();
  return total;
}

// A level that does not fit in the features adds nothing.
template <class Blend>
TD_INLINE Entry<Blend> locate(const Args& a, const View& view, int level) {
  const MultiviewProblem& p = a.p;
  const int map = view.number % p.cameras * p.levels + level;
  int height = a.data.shapes[2 * map], width = a.data.shapes[2 * map + 1];
  int start = a.data.starts[map];
  const bool usable =
      height > 0 && width > 0 && start >= 0 && start + int64_t{height} * width <= p.pixels;
  if (!usable) height = width = 1, start = 0;

  const Span y = span_at_fraction(view.y, 0.f, height), x = span_at_fraction(view.x, 0.f, width);
  const unsigned pixel = p.channels;
  return {Blend::of(y, x, usable ? 1.f : 0.f), (start + y.first * width + x.first) * pixel,
          unsigned(view.number * p.levels + level) * p.groups,
          make_uint2(width > 1 ? pixel : 0, height > 1 ? width * pixel : 0)};
}

template <class Channels>
__global__ void TD_ANY_BLOCK deform_multiview_kernel(const Args a) {
  using T = typename Channels::T;
  using Row = Entry<typename Channels::Blend>;
  constexpr int kCount = Channels::kCount;
  static_assert(sizeof(Row) <= kEntryBytes && kCount * sizeof(float) <= kEntryBytes, "");
  const MultiviewProblem& p = a.p;
  extern __shared__ uint4 shared[];
  Row* table = reinterpret_cast<Row*>(shared);
  View* visible = reinterpret_cast<View*>(shared + blockDim.x * (kEntryBytes / sizeof(uint4)));
  int* counts = reinterpret_cast<int*>(visible + blockDim.x);

  const int threads = blockDim.x, lanes = 1 << a.lane_shift, views = p.points * p.cameras;
  const int wanted = (blockIdx.y * lanes + (threadIdx.x & (lanes - 1))) * kCount;
  const int channel = min(wanted, p.channels - kCount);
  const unsigned row = blockIdx.z * p.anchors + blockIdx.x;
  const unsigned first_weight =
      row * views * p.levels * p.groups + channel / (p.channels / p.groups);
  const T* features =
      static_cast<const T*>(a.data.features) + (blockIdx.z * p.pixels * p.channels + channel);
  const Reals weights{a.data.weights, p.weights_type};

  float sum[kCount] = {};
#pragma unroll 1
  for (int view = 0; view < views; view += threads) {
    const float* locations = a.data.locations + 2 * row * views;
    const int samples = p.levels * sift(a, locations, view + threadIdx.x, visible, counts);
#pragma unroll 1
    for (int first = 0; first < samples; first += threads) {
      const int mine = first + threadIdx.x, filled = min(samples - first, threads);
      if (mine < samples) {
        table[threadIdx.x] =
            locate<typename Channels::Blend>(a, visible[mine / p.levels], mine % p.levels);
      }
      __syncthreads();
#pragma unroll 2
      for (int i = threadIdx.x >> a.lane_shift; i < filled; i += threads >> a.lane_shift) {
        const Row entry = table[i];
        const unsigned weight = weights.bits(first_weight + entry.weights);
        float sample[kCount] = {};
        Channels::add(sample, entry.blend, features, entry.index, entry.steps);
#pragma unroll
        for (int c = 0; c < kCount; ++c) sum[c] += weights.value(weight) * sample[c];
      }
      __syncthreads();
    }
  }

  float* parts = reinterpret_cast<float*>(shared);  // [kCount, threads]
#pragma unroll
  for (int c = 0; c < kCount; ++c) parts[c * threads + threadIdx.x] = sum[c];
  __syncthreads();
  if (threadIdx.x >= lanes || wanted >= p.channels) return;
#pragma unroll 1
  for (int other = threadIdx.x + lanes; other < threads; other += lanes) {
#pragma unroll
    for (int c = 0; c < kCount; ++c) sum[c] += parts[c * threads + other];
  }
  Channels::store(static_cast<T*>(a.data.output) + (row * p.channels + channel), sum);
}

// How the channels are dealt to threads. A vector has one weight, so it lies within a group.
struct Lanes {
  bool vector;
  int shift;  // log2 of the lanes of a set, which are at most a warp
  int slices;

  explicit Lanes(const MultiviewProblem& p)
      : vector(p.channels / p.groups % vector_width(p.type) == 0) {
    const int loads = vector ? p.channels / vector_width(p.type) : p.channels;
    shift = log2_of(std::min(2 * loads - 1, 32));
    slices = ceil_div(loads, 1 << shift);
  }

  template <class T>
  auto kernel() const {
    return vector ? &deform_multiview_kernel<Vector<T>> : &deform_multiview_kernel<Scalar<T>>;
  }
};

// In units of the time that a warp takes to add one sample to each of its threads' sums.
double cost(const MultiviewProblem& p, const Lanes& lanes, int threads, int64_t blocks,
            const Device& device) {
  constexpr double kCamerasSeeing = 1.2;  // a rig's cameras overlap a little
  constexpr double kWarpOverhead = 4.0;   // sifting, locating and the last sum, by instructions
  constexpr double kRoundLatency = 10.0;  // a set's samples follow one another, two at a time
  const double samples = double(p.points) * p.levels * std::min<double>(p.cameras, kCamerasSeeing);
  const double rounds = std::max(samples / (threads >> lanes.shift), 1.0);
  const double warps = double(ceil_div(blocks, device.sm_count)) * threads / 32;
  return warps * (rounds + kWarpOverhead) + kRoundLatency * rounds;
}

bool has_kernels(const MultiviewProblem& p) {
  return RealTypes::has(p.type) && RealTypes::has(p.weights_type);
}

}  // namespace

void list_deform_multiview_plans(const MultiviewProblem& p, const Device& device, PlanList& plans) {
  if (!has_kernels(p)) return;
  const Lanes lanes(p);
  const int64_t blocks = int64_t{p.anchors} * lanes.slices * p.batch;
  for (const int threads : kBlockSizes) {
    plans.add({"sift", Variant{1, 0, log2_of(threads)}, threads, kGatherRegisters,
               shared_bytes(threads), blocks, 0, cost(p, lanes, threads, blocks, device)});
  }
}

cudaError_t launch_deform_multiview(const MultiviewProblem& p, const MultiviewData& data,
                                    const Plan& plan, cudaStream_t stream) {
  if (!has_kernels(p)) return cudaErrorNotSupported;
  const Lanes lanes(p);
  return launch_kernel(RealTypes::kernel(p.type, lanes), dim3(p.anchors, lanes.slices, p.batch),
                       plan.block_size, plan.shared_bytes, stream, Args{p, data, lanes.shift});
}

}  // namespace trt_deform
