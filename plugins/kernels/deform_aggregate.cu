// DCNv3 and DCNv4: the plans of the window kernel, and a gathering kernel for every other shape.
//
// The gathering kernel gives a team (gather.cuh) to each slice of each group of each output pixel:
//
//            |<---------- pixel 0 ---------->|<-- pixel 1 ...     pixels in strips, or in rows
//            |    group 0    |    group 1    |
//   teams    | slice | slice | slice | slice | slice | ...        grid: (blocks, 1, images)
//            |<------- block 0 ----->|<----- block 1 ...
#include "deform_aggregate.h"

#include <algorithm>
#include <cmath>

#include "deform_aggregate_window.cuh"

namespace trt_deform {
namespace {

struct GatherArgs {
  AggregateProblem p;
  AggregateData data;
  Divisor slices, columns, width;  // a group's teams, a pixel's, and the output's width
  int team_shift;                  // log2 of a team's threads
  Divisor kernel_height;
};

// The samples of one output pixel and group.
struct Source {
  const GatherArgs& a;
  float centre_y, centre_x;
  unsigned offsets, weights;  // indices of this group's first ones

  TD_INLINE Reals offset_data() const { return {a.data.offset, a.p.offset_type}; }
  TD_INLINE Reals weight_data() const { return {a.data.mask, a.p.offset_type}; }
  TD_INLINE float logit(int k) const { return weight_data()[weights + k]; }
  TD_INLINE float weight(const RawSample& raw) const { return weight_data().value(raw.weight); }

  TD_INLINE uint2 steps(int) const {
    const unsigned channels = a.p.channels;
    return make_uint2(a.p.x.size > 1 ? channels : 0, a.p.y.size > 1 ? a.p.x.size * channels : 0);
  }
  TD_INLINE RawSample load(int k) const {
    return {offset_data().bits(offsets + 2 * k), offset_data().bits(offsets + 2 * k + 1),
            weight_data().bits(weights + k)};
  }
  TD_INLINE Sample locate(int k, const RawSample& raw) const {
    const AggregateProblem& p = a.p;
    // A table in shared memory would put a barrier before a small map's first load.
    const int tap = tap_number(p, k), column = a.kernel_height.quotient(tap);
    const float2 place = tap_place(p, column, tap - column * p.y.kernel);
    const Span y = span_at_pixel(
        centre_y, fmaf(p.offset_scale, offset_data().value(raw.y), place.y), p.y.size);
    const Span x = span_at_pixel(
        centre_x, fmaf(p.offset_scale, offset_data().value(raw.x), place.x), p.x.size);
    return {unsigned(y.first * p.x.size + x.first) * p.channels, y, x};
  }
};

// What a team sums. One that is past the map's end gets the last pixel.
struct Task {
  int2 place;
  unsigned group, slice;
  bool inside;
};

TD_INLINE Task task_in_strips(const GatherArgs& a, unsigned team) {
  const unsigned height = a.p.y.out_size, pixels = height * a.width.value;
  const unsigned pixel = team / a.columns.value, column = team % a.columns.value;
  return {strip_order(min(pixel, pixels - 1), height, a.width.value), column / a.slices.value,
          column % a.slices.value, pixel < pixels};
}

// A small map fits in the cache, and waits for each division before its first load.
TD_INLINE Task task_in_rows(const GatherArgs& a, unsigned team) {
  const unsigned pixels = a.p.y.out_size * a.width.value;
  const unsigned pixel = a.columns.quotient(team), column = team - pixel * a.columns.value;
  const unsigned last = min(pixel, pixels - 1), row = a.width.quotient(last);
  const unsigned group = a.slices.quotient(column);
  return {make_int2(last - row * a.width.value, row), group, column - group * a.slices.value,
          pixel < pixels};
}

template <class Channels, int kLanes>
__global__ void TD_ANY_BLOCK deform_aggregate_gather_kernel(const GatherArgs a) {
  using T = typename Channels::T;
  const AggregateProblem& p = a.p;
  const unsigned team = blockIdx.x * (blockDim.x >> a.team_shift) + (threadIdx.x >> a.team_shift);
  const bool is_split = 1 << a.team_shift > kLanes;
  const Task task = is_split ? task_in_rows(a, team) : task_in_strips(a, team);
  const unsigned group = task.group;
  const Share share =
      share_of<Channels>(task.slice * kLanes + threadIdx.x % kLanes, group, p.group_size);
  const bool active = task.inside && share.own;
  const int channel = group * p.group_size + share.first;

  const int2 place = task.place;
  const unsigned pixel = (blockIdx.z * p.y.out_size + place.y) * p.x.out_size + place.x;
  const unsigned offsets = pixel * p.offset_row + group * p.taps * (p.packed ? 3 : 2);
  const Source source{a, float(p.y.centre(place.y)), float(p.x.centre(place.x)), offsets,
                      p.packed ? offsets + 2 * p.taps : (pixel * p.groups + group) * p.taps};
  const unsigned channels = p.channels;
  const T* image =
      static_cast<const T*>(a.data.input) + (blockIdx.z * p.y.size * p.x.size * channels + channel);
  gather_sum<Channels, kLanes>(source, p.taps, 1 << a.team_shift, p.softmax, image, a.data.output,
                               active ? pixel * channels + channel : kNowhere, share.own);
}

struct Family {
  template <class Channels, int kLanes>
  static auto kernel() {
    return &deform_aggregate_gather_kernel<Channels, kLanes>;
  }
};

dim3 gather_grid(const AggregateProblem& p, const Slicing& slicing, int threads, int splits) {
  const int64_t teams = int64_t{p.y.out_size} * p.x.out_size * p.groups * slicing.slices;
  return dim3(ceil_div(teams, threads / (slicing.lanes * splits)), 1, p.batch);
}

constexpr int kGatherTiling = 0;
constexpr int kMostSplitThreads = 2048;  // for each SM: twice as many as are resident
constexpr int kMostSplitTeams = 46340;   // its square is within a Divisor's range
constexpr int kByThrees = 20;            // added to a window's `block`

struct WindowTile {
  int tiling;         // the variant's
  int height, width;  // at most, in output pixels: tiles shrink to cover a map evenly
  int margin;         // the part of the halo that is for offsets, in pixels
  const char *name, *name_by_threes;
};

constexpr WindowTile kWindowTiles[] = {
    {1, 8, 8, 3, "window 8x8", "window 8x8, by threes"},
    {2, 8, 16, 3, "window 8x16", "window 8x16, by threes"},
    {3, 16, 16, 3, "window 16x16", "window 16x16, by threes"},
    {4, 16, 32, 4, "window 16x32", "window 16x32, by threes"},
    {5, 16, 16, 4, "window 16x16 m4", "window 16x16 m4, by threes"},
    {6, 8, 16, 5, "window 8x16 m5", "window 8x16 m5, by threes"},
    {7, 16, 13, 4, "window 16x13 m4", "window 16x13 m4, by threes"},
};

WindowAxis window_axis(const AggregateAxis& axis, int longest, int margin, float scale) {
  const int tiles = ceil_div(axis.out_size, longest), tile = ceil_div(axis.out_size, tiles);
  constexpr float kMostReach = 1e4f;  // keeps a huge offset_scale within an int
  const int halo =
      int(std::min(std::ceil(std::fabs(scale) * axis.half_extent()), kMostReach)) + margin;
  return {tile, tiles, halo, std::min((tile - 1) * axis.stride + 1 + 2 * halo, axis.size)};
}

int padded_group(const AggregateProblem& p) {
  return round_up(p.group_size, kPieceBytes / element_bytes(p.type));
}

WindowArgs window_args(const AggregateProblem& p, const AggregateData& data,
                       const WindowTile& tile) {
  const int group_bytes = padded_group(p) * element_bytes(p.type);
  const bool aligned = kSlabBytes % group_bytes == 0 || group_bytes % kSlabBytes == 0;
  const int groups = std::min(ceil_div(kSlabBytes, group_bytes) + !aligned, p.groups);
  const auto staged = [&](int each) {
    const int bytes = element_bytes(p.offset_type);
    return round_up(groups * each * p.taps * bytes + 16 - bytes, 16);
  };
  const int offset_bytes = staged(p.packed ? 3 : 2);
  const WindowAxis x = window_axis(p.x, tile.width, tile.margin, p.offset_scale);
  return {p,
          data,
          window_axis(p.y, tile.height, tile.margin, p.offset_scale),
          x,
          x.tiles,
          padded_group(p),
          offset_bytes,
          (offset_bytes + (p.packed ? 0 : staged(1))) | 16};  // an odd multiple spreads the banks
}

// Offsets are FP32, or of the data's own type.
template <bool kPadded>
struct WindowKernels {
  Element offset_type;

  template <class T>
  auto kernel() const {
    const auto alike = &deform_aggregate_window_kernel<T, T, kPadded>;
    const auto mixed = &deform_aggregate_window_kernel<T, float, kPadded>;
    if (offset_type == ElementOf<T>::kValue) return alike;
    return offset_type == Element::kFloat ? mixed : nullptr;
  }
};

auto window_kernel(const AggregateProblem& p) {
  return padded_group(p) == p.group_size
             ? RealTypes::kernel(p.type, WindowKernels<false>{p.offset_type})
             : RealTypes::kernel(p.type, WindowKernels<true>{p.offset_type});
}

bool suits_threes(const AggregateProblem& p) {
  return p.type == Element::kHalf && p.offset_type == Element::kHalf && !p.softmax &&
         p.taps % 3 == 0 && padded_group(p) == p.group_size;
}

dim3 window_grid(const WindowArgs& a) {
  const int bytes = a.p.groups * a.group_size.value * element_bytes(a.p.type);
  return dim3(a.y.tiles * a.x.tiles, ceil_div(bytes, kSlabBytes), a.p.batch);
}

// Both kernels' costs are in cycles of an SM's L1, which moves 128 bytes in one.

double gather_cost(const AggregateProblem& p, const Slicing& slicing, int threads, int splits,
                   int64_t blocks, const Device& device) {
  constexpr double kSampleCycles = 3.0;  // locating a sample, and its scattered loads: empirical
  constexpr double kLaneCycles = 4 * 16 / 128.0;  // a lane loads 16 bytes of four corners
  // Block sizes differ little, so near ties go to the one closest to this: empirical.
  constexpr int kBestThreads = 512;
  constexpr double kLossPerDoubling = 0.02;

  const int lanes = slicing.lanes, team = lanes * splits;
  const double work =
      threads / team * round_up(p.taps, team) * (kSampleCycles + kLaneCycles * lanes);
  const double stalls = 1 + std::abs(log2_of(threads) - log2_of(kBestThreads)) * kLossPerDoubling;
  return ceil_div(blocks, device.sm_count) * work * stalls;
}

double window_cost(const WindowArgs& a, int threads, int64_t shared, int64_t blocks,
                   const Device& device) {
  constexpr double kSampleCycles = 6.0;    // 4 to read a slab of each corner; the other 2 empirical
  constexpr double kCopyCycles = 3.0;      // 1 to store a slab of the window; the other 2 empirical
  constexpr double kHalfSpeedWarps = 4.0;  // few warps hide little latency: empirical
  constexpr double kAloneLoss = 1.2;  // no other block works while a window is copied: empirical
  constexpr int kSmThreads = 1024;    // at 64 registers each, they take all of an SM's
  constexpr int kWarpPixels = 32 / kPieces;

  const int pixels = a.y.tile * a.x.tile;
  const int64_t held = int64_t{a.y.extent} * a.x.extent;
  const int resident = std::min<int>(device.shared_per_block / shared, kSmThreads / threads);
  const int warps = resident * std::min(threads, round_up(pixels * kPieces, 32)) / 32;
  const double stalls = (1 + kHalfSpeedWarps / warps) * (resident == 1 ? kAloneLoss : 1.0);
  const double work = round_up(pixels, kWarpPixels) * a.p.taps * kSampleCycles + held * kCopyCycles;
  return ceil_div(blocks, device.sm_count) * work * stalls;
}

void add_window_plans(const AggregateProblem& p, const WindowTile& tile, const Device& device,
                      PlanList& plans) {
  const WindowArgs a = window_args(p, {}, tile);
  const dim3 grid = window_grid(a);
  const int64_t blocks = int64_t{grid.x} * grid.y * grid.z, held = int64_t{a.y.extent} * a.x.extent;
  if (int64_t{grid.x} * a.x.tiles >= int64_t{1} << 31) return;  // too many tiles for a Divisor
  const int registers = register_bound(window_threads(device.arch), window_resident(device.arch));
  for (const int threads : kBlockSizes) {
    const int64_t shared =
        held * kSlabBytes + threads / kPieces * a.row_bytes + kMostWindowTaps * sizeof(float2);
    if (threads > window_threads(device.arch)) continue;
    if (shared > device.shared_per_block || threads / kPieces > tile.height * tile.width) continue;
    const Variant variant{1, tile.tiling, log2_of(threads)};
    Plan plan{tile.name,   variant, threads, registers,
              int(shared), blocks,  0,       window_cost(a, threads, shared, blocks, device)};
    plans.add(plan);
    if (!suits_threes(p)) continue;
    constexpr double kThreesShare = 0.92;  // of the time: empirical
    plan.kernel = tile.name_by_threes, plan.variant.block += kByThrees, plan.cost *= kThreesShare;
    plans.add(plan);
  }
}

bool has_kernels(const AggregateProblem& p) {
  return RealTypes::has(p.type) && RealTypes::has(p.offset_type);
}

}  // namespace

void list_deform_aggregate_plans(const AggregateProblem& p, const Device& device, PlanList& plans) {
  if (!has_kernels(p)) return;
  const Slicing slicing(p.groups, p.group_size, p.type);
  for (const int threads : kBlockSizes) {
    for (const int splits : {1, 2, 4, 8}) {
      const dim3 grid = gather_grid(p, slicing, threads, splits);
      const int64_t blocks = int64_t{grid.x} * grid.z;
      // Splits shorten a small map's wait for one round of taps after another.
      const int team = slicing.lanes * splits;
      const bool is_small = blocks * threads <= int64_t{device.sm_count} * kMostSplitThreads &&
                            blocks * threads / team <= kMostSplitTeams;
      if (splits > 1 && (!is_small || team > 32 || team / 2 >= p.taps)) break;
      const Variant variant{splits, kGatherTiling, log2_of(threads)};
      plans.add({"gather", variant, threads, kGatherRegisters, 0, blocks, 0,
                 gather_cost(p, slicing, threads, splits, blocks, device)});
    }
  }
  // The window is copied by half vectors at least, and is not worth it if it is mostly padding.
  if (p.group_size % (vector_width(p.type) / 2) || 2 * p.group_size < padded_group(p)) return;
  if (p.y.size < 2 || p.x.size < 2) return;
  if (p.taps > kMostWindowTaps || !window_kernel(p)) return;
  for (const WindowTile& tile : kWindowTiles) add_window_plans(p, tile, device, plans);
}

cudaError_t launch_deform_aggregate(const AggregateProblem& p, const AggregateData& data,
                                    const Plan& plan, cudaStream_t stream) {
  if (!has_kernels(p)) return cudaErrorNotSupported;
  for (const WindowTile& tile : kWindowTiles) {
    if (tile.tiling != plan.variant.tiling) continue;
    const WindowArgs args = window_args(p, data, tile);
    const auto kernel = plan.variant.block > kByThrees
                            ? &deform_aggregate_window_kernel<__half, __half, false, true>
                            : window_kernel(p);
    return launch_kernel(kernel, window_grid(args), plan.block_size, plan.shared_bytes, stream,
                         args);
  }
  const Slicing slicing(p.groups, p.group_size, p.type);
  const int splits = plan.variant.splits;
  return launch_kernel(RealTypes::kernel(p.type, GatherKernels<Family>{slicing}),
                       gather_grid(p, slicing, plan.block_size, splits), plan.block_size,
                       plan.shared_bytes, stream,
                       GatherArgs{p, data, slicing.slices, p.groups * slicing.slices, p.x.out_size,
                                  log2_of(slicing.lanes * splits), p.y.kernel});
}

}  // namespace trt_deform
