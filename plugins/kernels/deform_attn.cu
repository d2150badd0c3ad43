// Multi-scale deformable attention. A block takes neighbouring queries of a few heads.
//
//                  head 0            head 1
//             slice 0  slice 1  slice 0  slice 1   ...    a column is one slice of one head
//           +--------+--------+--------+--------+
//   query 0 |  team     team  |                 |         a team (gather.cuh) sums the P points
//   query 1 |  team     team  |     block       |         of one query in one column
//           +-----------------+-----------------+
//   query 2 |      block      |     block       |         grid: (queries, columns, images)
//
// A block first fills two tables in shared memory: each point's level, and each row's query.
#include "deform_attn.h"

#include <algorithm>
#include <cmath>

#include "gather.cuh"

namespace trt_deform {
namespace {

// How a block's threads are dealt to queries and columns.
struct Layout {
  int splits;   // a team's sets of lanes, which share the points between them
  int columns;  // of a block
  int threads;

  Variant variant() const { return {splits, log2_of(columns), log2_of(threads)}; }
  static Layout of(const Variant& v) { return {v.splits, 1 << v.tiling, 1 << v.block}; }
};

struct Args {
  AttnProblem p;
  AttnData data;
  int slices, team_shift, column_shift;
};

// What a block works out once for each of the P points, since level sizes are on the GPU.
struct alignas(16) Point {
  float height, width;
  unsigned start;   // the level's first pixel
  unsigned anchor;  // where this point's reference is within a query's
  uint2 steps;
  float box_factor;
  float usable;  // 1, or 0 for a level that does not fit in the value tensor
};

TD_INLINE Point describe_point(const Args& a, int point) {
  const AttnProblem& p = a.p;
  // Each level's count is loaded once. With level_points indexed in the loop's test, its step and
  // after it, CUDA 11.2 copies all of the kernel's arguments to each thread's local memory.
  int level = 0, count = p.level_points[0];
  int64_t start = 0;
  for (; point >= count; point -= count, count = p.level_points[++level]) {
    start += int64_t{max(a.data.shapes[2 * level], 0)} * max(a.data.shapes[2 * level + 1], 0);
    start = min(start, int64_t{p.pixels});
  }
  int height = a.data.shapes[2 * level], width = a.data.shapes[2 * level + 1];
  const bool usable = height > 0 && width > 0 && start + int64_t{height} * width <= p.pixels;
  if (!usable) height = width = 1, start = 0;

  const unsigned pixel = p.heads * p.head_size;
  unsigned anchor = p.reference_levels > 1 ? level * p.reference_width : 0;
  if (p.reference == Reference::kPoints) anchor += 2 * point % p.reference_width;
  return {float(height),
          float(width),
          unsigned(start),
          anchor,
          make_uint2(width > 1 ? pixel : 0, height > 1 ? width * pixel : 0),
          __fdividef(p.box_scale, count),
          usable ? 1.f : 0.f};
}

// In an encoder the queries are the levels' pixels, and are best taken patch by patch. This is a
// permutation whatever the shapes hold, so it cannot change the result.
TD_INLINE int query_at(const Args& a, int i) {
  if (a.p.queries != a.p.pixels) return i;
  for (int level = 0, start = 0; level < a.p.levels; ++level) {
    const int height = a.data.shapes[2 * level], width = a.data.shapes[2 * level + 1];
    if (height <= 0 || width <= 0 || width >= 1 << 28) break;
    if (int64_t{height} * width > a.p.queries - start) break;
    if (i < start + height * width) {
      const int2 place = strip_order(i - start, height, width);
      return start + place.y * width + place.x;
    }
    start += height * width;
  }
  return i;
}

TD_INLINE Span nearest_span(float fraction, float offset, float size, float last) {
  const float position = fmaf(fraction, size, offset + 0.5f);
  const float pixel = fminf(fmaxf(truncf(position), 0.f), last);
  return span_at_pixel(pixel, isfinite(position) ? 0.f : CUDART_NAN_F, size);
}

// The samples of one query and head.
struct Source {
  const Args& a;
  const Point* points;
  unsigned locations, weights, reference;  // indices of this query's first ones

  TD_INLINE Reals weight_data() const { return {a.data.weights, a.p.weights_type}; }
  TD_INLINE float logit(int s) const { return weight_data()[weights + s]; }
  TD_INLINE float weight(const RawSample& raw) const { return weight_data().value(raw.weight); }
  TD_INLINE uint2 steps(int s) const { return points[s].steps; }

  TD_INLINE RawSample load(int s) const {
    const Reals data{a.data.locations, a.p.locations_type};
    return {data.bits(locations + 2 * s), data.bits(locations + 2 * s + 1),
            weight_data().bits(weights + s)};
  }

  TD_INLINE Sample locate(int s, const RawSample& raw) const {
    const Point point = points[s];
    const Reals data{a.data.locations, a.p.locations_type};
    float2 fraction = make_float2(data.value(raw.x), data.value(raw.y)), offset = {0.f, 0.f};
    if (a.p.reference != Reference::kNone) {
      const float2* anchor =
          reinterpret_cast<const float2*>(a.data.reference + reference + point.anchor);
      offset = fraction;
      fraction = __ldg(anchor);
      if (a.p.reference == Reference::kBoxes) {
        const float2 box = __ldg(anchor + 1);
        offset.x *= box.x * point.box_factor * point.width;
        offset.y *= box.y * point.box_factor * point.height;
      }
    }
    Span y, x;
    if (a.p.discrete) {
      const float columns = a.p.discrete == 2 ? fminf(point.width, point.height) : point.width;
      y = nearest_span(fraction.y, offset.y, point.height, point.height - 1.f);
      x = nearest_span(fraction.x, offset.x, point.width, columns - 1.f);
    } else {
      y = span_at_fraction(fraction.y, offset.y, point.height);
      x = span_at_fraction(fraction.x, offset.x, point.width);
    }
    y.near *= point.usable;
    return {(point.start + x.first) * (a.p.heads * a.p.head_size) + y.first * point.steps.y, y, x};
  }
};

template <class Channels, int kLanes, int kOverlap>
TD_INLINE void attend(const Args& a) {
  using T = typename Channels::T;
  const AttnProblem& p = a.p;
  extern __shared__ uint4 shared[];
  Point* points = reinterpret_cast<Point*>(shared);
  int* queries = reinterpret_cast<int*>(points + p.points);

  // The two tables are filled from opposite ends of the block, so by different warps.
  const int block_queries = blockDim.x >> (a.team_shift + a.column_shift);
  const int first_query = blockIdx.x * block_queries;
  for (int i = blockDim.x - 1 - threadIdx.x; i < p.points; i += blockDim.x)
    points[i] = describe_point(a, i);
  if (threadIdx.x < block_queries) {
    queries[threadIdx.x] = query_at(a, min(first_query + threadIdx.x, p.queries - 1u));
  }
  __syncthreads();

  const int team = threadIdx.x >> a.team_shift, slot = team >> a.column_shift;
  const int column = (blockIdx.y << a.column_shift) + (team & ((1 << a.column_shift) - 1));
  int head = a.slices == 1 ? column : column / a.slices;
  const int index = (column - head * a.slices) * kLanes + threadIdx.x % kLanes;
  const bool exists = first_query + slot < p.queries && head < p.heads;
  head = min(head, p.heads - 1);
  const Share share = share_of<Channels>(index, head, p.head_size);

  const unsigned image = blockIdx.z, query = queries[slot];
  const unsigned row = (image * p.queries + query) * p.heads + head;
  const unsigned anchors = (p.reference_batch > 1 ? image * p.queries : 0) + query;
  const Source source{a, points, row * p.points * (p.packed ? 3 : 2),
                      (p.packed ? 3 * row + 2 : row) * p.points,
                      anchors * p.reference_levels * p.reference_width};
  const T* values = static_cast<const T*>(a.data.value) +
                    ((image * p.pixels * p.heads + head) * p.head_size + share.first);
  gather_sum<Channels, kLanes, kOverlap>(
      source, p.points, 1 << a.team_shift, p.softmax, values, a.data.output,
      exists && share.own ? row * p.head_size + share.first : kNowhere, share.own,
      std::is_integral<T>::value ? p.step_ratio / 65536.f : 1.f);
}

template <class Channels, int kLanes>
__global__ void TD_ANY_BLOCK deform_attn_kernel(const Args a) {
  attend<Channels, kLanes, 4>(a);
}

// FP32 needs twice the threads of FP16. With fewer loads in flight for each, a quarter more of
// them are resident, which can save a small problem a second wave of blocks.
constexpr int kLeanThreads = 256;

__global__ void __launch_bounds__(kLeanThreads, TD_ARCH >= 80 ? 5 : 4)
    deform_attn_lean_kernel(const Args a) {
  attend<Vector<float>, 8, 2>(a);
}

// INT8 has 16 sums to a thread, and needs more than 64 registers.
constexpr int kInt8Threads = 256, kInt8Resident = 3;

template <int kLanes>
__global__ void __launch_bounds__(kInt8Threads, kInt8Resident)
    deform_attn_int8_kernel(const Args a) {
  attend<Vector<int8_t>, kLanes, 2>(a);
}

struct Int8Family {
  template <class Channels, int kLanes>
  static auto kernel() {
    return &deform_attn_int8_kernel<kLanes>;
  }
};

struct Family {
  template <class Channels, int kLanes>
  static auto kernel() {
    return &deform_attn_kernel<Channels, kLanes>;
  }
};

int block_queries(const Slicing& slicing, const Layout& layout) {
  return layout.threads / (slicing.lanes * layout.splits * layout.columns);
}

dim3 grid_of(const AttnProblem& p, const Slicing& slicing, const Layout& layout) {
  return dim3(ceil_div(p.queries, block_queries(slicing, layout)),
              ceil_div(p.heads * slicing.slices, layout.columns), p.batch);
}

// In units of the time that a warp takes to add one sample to each of its threads' sums.
double cost(const AttnProblem& p, const Slicing& slicing, const Layout& layout, int64_t blocks,
            const Device& device) {
  constexpr int kWarpOverhead = 2;  // the tables, the sum across a team and the store: empirical
  // Rounds follow one another, however idle the SM, which is what splits are for: empirical.
  constexpr double kRoundLatency = 40.0;
  constexpr int kLineLanes = 128 / 16;   // the lanes whose vectors fill a cache line
  constexpr double kPartLineLoss = 1.1;  // narrower columns use part of each line: empirical
  // A block of 1,024 has an SM to itself, which idles while it starts and ends: empirical.
  constexpr double kAloneLoss = 1.1;

  const int rounds = ceil_div(p.points, slicing.lanes * layout.splits);
  const double warps = double(ceil_div(blocks, device.sm_count)) * layout.threads / 32;
  // More queries in a block share more cache lines. The square root is empirical.
  const double misses = 1 + 1 / std::sqrt(double(block_queries(slicing, layout)));
  const double lines = layout.columns * slicing.lanes < kLineLanes ? kPartLineLoss : 1.0;
  const double bubbles = layout.threads == 1024 ? kAloneLoss : 1.0;
  return warps * (rounds * slicing.lanes + kWarpOverhead) * misses * lines * bubbles +
         kRoundLatency * rounds;
}

bool has_kernels(const AttnProblem& p) {
  const bool int8 = p.type == Element::kInt8 && p.step_ratio > 0;
  return (RealTypes::has(p.type) || int8) && RealTypes::has(p.locations_type) &&
         RealTypes::has(p.weights_type);
}

}  // namespace

void list_deform_attn_plans(const AttnProblem& p, const Device& device, PlanList& plans) {
  if (!has_kernels(p)) return;
  const Slicing slicing(p.heads, p.head_size, p.type);
  const bool int8 = p.type == Element::kInt8;
  const int registers = int8 ? register_bound(kInt8Threads, kInt8Resident) : kGatherRegisters;
  for (const int threads : kBlockSizes) {
    if (int8 && threads > kInt8Threads) break;
    for (const int splits : {1, 2, 4}) {
      if (splits > 1 && slicing.lanes * splits / 2 >= p.points) continue;
      for (const int columns : {1, int8 ? 4 : 2, 8}) {
        const Layout layout{splits, columns, threads};
        if (columns / 2 >= p.heads * slicing.slices || block_queries(slicing, layout) == 0)
          continue;
        const dim3 grid = grid_of(p, slicing, layout);
        const int64_t blocks = int64_t{grid.x} * grid.y * grid.z;
        const int shared = p.points * sizeof(Point) + block_queries(slicing, layout) * sizeof(int);
        const char* name = columns == 1   ? "gather, 1 head"
                           : columns == 2 ? "gather, 2 heads"
                           : columns == 4 ? "gather, 4 heads"
                                          : "gather, 8 heads";
        plans.add({name, layout.variant(), threads, registers, shared, blocks, 0,
                   cost(p, slicing, layout, blocks, device)});
      }
    }
  }
}

cudaError_t launch_deform_attn(const AttnProblem& p, const AttnData& data, const Plan& plan,
                               cudaStream_t stream) {
  if (!has_kernels(p)) return cudaErrorNotSupported;
  const Slicing slicing(p.heads, p.head_size, p.type);
  const Layout layout = Layout::of(plan.variant);
  const Args args{p, data, slicing.slices, log2_of(slicing.lanes * layout.splits),
                  log2_of(layout.columns)};
  const bool lean = p.type == Element::kFloat && slicing.loads == Slicing::kVectors &&
                    slicing.lanes == 8 && layout.threads <= kLeanThreads;
  const auto kernel = p.type == Element::kInt8
                          ? GatherKernels<Int8Family>{slicing}.by_lanes<Vector<int8_t>>()
                      : lean ? &deform_attn_lean_kernel
                             : RealTypes::kernel(p.type, GatherKernels<Family>{slicing});
  return launch_kernel(kernel, grid_of(p, slicing, layout), layout.threads, plan.shared_bytes,
                       stream, args);
}

}  // namespace trt_deform
