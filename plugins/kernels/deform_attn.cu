// Multi-scale deformable attention: its plans, the gathering kernel for every shape, and a faster
// one for the commonest.
#include "deform_attn.h"

#include <algorithm>
#include <cmath>

#include "deform_attn_quads.cuh"

namespace trt_deform {
namespace {

using namespace attention;

// How a block's threads are dealt to queries and columns.
struct Layout {
  int splits;   // a team's sets of lanes, which share the points between them
  int columns;  // of a block
  int threads;
  bool quads;

  Variant variant() const { return {splits, 4 * quads + log2_of(columns), log2_of(threads)}; }
  static Layout of(const Variant& v) {
    return {v.splits, 1 << v.tiling % 4, 1 << v.block, v.tiling >= 4};
  }
  const char* name() const {
    static const char* const names[] = {"gather, 1 head",  "gather, 2 heads", "gather, 4 heads",
                                        "gather, 8 heads", "quads, 1 head",   "quads, 2 heads",
                                        "quads, 4 heads",  "quads, 8 heads"};
    return names[variant().tiling];
  }
};

template <class Channels, int kLanes, int kOverlap>
TD_INLINE void attend(const Args& a) {
  const auto task = take_task<Channels, kLanes>(a);
  gather_sum<Channels, kLanes, kOverlap>(task.source, a.p.points, 1 << a.team_shift, a.p.softmax,
                                         task.values, a.data.output, task.at, task.own,
                                         output_factor<typename Channels::T>(a.p));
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

// The quads' kernels need more registers before Xavier, and in INT8 on Thor.
constexpr int kFirstQuadsArch = 70;

__global__ void TD_ANY_BLOCK deform_attn_quads_kernel(const Args a) {
  if (TD_ARCH >= kFirstQuadsArch) attend_by_quads<__half>(a);
}

__global__ void __launch_bounds__(kInt8Threads, kInt8Resident - (TD_ARCH >= 100))
    deform_attn_int8_quads_kernel(const Args a) {
  if (TD_ARCH >= kFirstQuadsArch) attend_by_quads<int8_t>(a);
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
  constexpr double kWarpOverhead = 9.3;  // the tables, the team's sum and the store: empirical
  constexpr double kQuadsSample = 0.71;  // a sample's time in the quads' kernel: empirical
  // Rounds follow one another, however idle the SM, which is what splits are for: empirical.
  constexpr double kRoundLatency = 77.0;
  constexpr double kPartLineLoss = 1.1;  // with a single vector of each cache line: empirical
  // A block of 1,024 has an SM to itself, which idles while it starts and ends: empirical.
  constexpr double kAloneLoss = 1.2;

  const int rounds = ceil_div(p.points, slicing.lanes * layout.splits);
  const double samples = layout.quads ? p.points * kQuadsSample : rounds * slicing.lanes;
  const double warps = double(ceil_div(blocks, device.sm_count)) * layout.threads / 32;
  // In an encoder, more queries in a block share more cache lines. A decoder's share few, and a
  // large block only waits longer for its slowest warp. The forms and factors are empirical.
  const double sharing = 1 / std::sqrt(double(block_queries(slicing, layout)));
  const double misses = p.queries == p.pixels
                            ? 1 + 1.5 * sharing
                            : (1 + 0.11 * sharing) * (1 + 0.26 * layout.threads / 1024);
  const double lines = 1 + kPartLineLoss / (layout.columns * slicing.lanes);
  const double bubbles = layout.threads == 1024 ? kAloneLoss : 1.0;
  return overlapped(warps * (samples + kWarpOverhead) * misses * lines * bubbles,
                    kRoundLatency * rounds);
}

// The gathering kernel takes the same launch as the other, and any addresses.
auto kernel_for(const Args& a, const Slicing& slicing, const Layout& layout) {
  const bool int8 = a.p.type == Element::kInt8;
  if (layout.quads && is_aligned(a.data.locations) && is_aligned(a.data.weights))
    return int8 ? &deform_attn_int8_quads_kernel : &deform_attn_quads_kernel;
  if (int8) return GatherKernels<Int8Family>{slicing}.by_lanes<Vector<int8_t>>();
  const bool lean = a.p.type == Element::kFloat && slicing.loads == Slicing::kVectors &&
                    slicing.lanes == 8 && layout.threads <= kLeanThreads;
  return lean ? &deform_attn_lean_kernel
              : RealTypes::kernel(a.p.type, GatherKernels<Family>{slicing});
}

bool has_kernels(const AttnProblem& p) {
  const bool int8 = p.type == Element::kInt8 && p.scale_ratio > 0;
  return (RealTypes::has(p.type) || int8) && RealTypes::has(p.locations_type) &&
         RealTypes::has(p.weights_type);
}

}  // namespace

void list_deform_attn_plans(const AttnProblem& p, const Device& device, PlanList& plans) {
  if (!has_kernels(p)) return;
  const Slicing slicing(p.heads, p.head_size, p.type);
  const bool int8 = p.type == Element::kInt8;
  const int registers = int8 ? register_bound(kInt8Threads, kInt8Resident) : kGatherRegisters;
  const auto add = [&](const Layout& layout) {
    const int queries = block_queries(slicing, layout);
    if (layout.columns / 2 >= p.heads * slicing.slices || queries == 0) return;
    const dim3 grid = grid_of(p, slicing, layout);
    const int64_t blocks = int64_t{grid.x} * grid.y * grid.z;
    const int shared = p.points * sizeof(Point) + queries * sizeof(int);
    plans.add({layout.name(), layout.variant(), layout.threads, registers, shared, blocks, 0,
               cost(p, slicing, layout, blocks, device)});
  };
  for (const int threads : kBlockSizes) {
    if (int8 && threads > kInt8Threads) break;
    for (const int columns : {1, int8 ? 4 : 2, 8}) {
      for (const int splits : {1, 2, 4}) {
        if (splits == 1 || slicing.lanes * splits / 2 < p.points)
          add({splits, columns, threads, false});
      }
      if (device.arch >= kFirstQuadsArch && suits_quads(p)) add({1, columns, threads, true});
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
  return launch_kernel(kernel_for(args, slicing, layout), grid_of(p, slicing, layout),
                       layout.threads, plan.shared_bytes, stream, args);
}

}  // namespace trt_deform
