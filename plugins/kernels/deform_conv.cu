// DCNv1 and DCNv2: the plans, and the implicit GEMM's split-K reduction. A problem has up to
// three routes.
//
//   as given    groups of whole vectors?
//                 yes  x -> [transpose, if planar] -> implicit GEMM -> [reduce, for split-K]
//                 no   x -> direct
//   repacked    x, filters -> repack, to wider groups of whole vectors -> implicit GEMM -> [reduce]
//   in pieces   x, filters -> repack, to a map for each piece of channels -> warp kernel
#include "deform_conv.h"

#include <algorithm>

#include "deform_conv_cost.cuh"
#include "deform_conv_route.cuh"
#include "transpose.h"

namespace trt_deform {
namespace {

constexpr int kMostSplits = 9;                // it divides the steps of any 3x3 kernel
constexpr int64_t kPartialsLimit = 18 << 20;  // split-K is for problems with few pixels
constexpr int64_t kRepackedImageLimit = 128 << 20, kRepackedFiltersLimit = 16 << 20;
constexpr int kHelperThreads = 256;

// The split-K reduction. A thread adds up one run's partial sums, in a fixed order, and then runs
// the GEMM's epilogue.
//
//   partials   split 0   | run | run | ...
//              split 1   | run | run | ...
//                           +
//                           '-> bias, activation -> output
template <class T>
__global__ void __launch_bounds__(kHelperThreads, 2) deform_conv_reduce_kernel(const ConvArgs a) {
  const unsigned thread = blockIdx.x * kHelperThreads + threadIdx.x, runs = output_runs(a.p);
  const unsigned pixels = output_pixels(a.p), threads = pixels * runs;
  if (thread >= threads) return;
  // Neighbouring threads write neighbouring outputs.
  const unsigned pixel = a.p.channels_last ? thread / runs : thread % pixels;
  const unsigned run = a.p.channels_last ? thread % runs : thread / pixels;
  float low[4] = {}, high[4] = {};
#pragma unroll 4
  for (int split = 0; split < a.splits; ++split) {
    const float* from = a.partials + (split * threads + pixel * runs + run) * 8;
    add_scaled(low, 1.f, load16(from));
    add_scaled(high, 1.f, load16(from + 4));
  }
  float sums[] = {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
  const Outputs out(a.p, pixel, run);
  write_outputs<T>(a, out.image, out.place, out.group, out.first, sums);
}

struct ReduceKernels {
  template <class T>
  auto kernel() const {
    return &deform_conv_reduce_kernel<T>;
  }
};

using GemmTypes = ElementTypes<float, __half, int8_t>;

// The GEMM loads 16 bytes of channels at a time, which must lie in one group of each kind.
bool suits_gemm(const ConvProblem& p) {
  const int vector = vector_width(p.type);
  return p.group_inputs % vector == 0 && p.offset_inputs % vector == 0;
}

// INT8 comes from deform_conv_int8.cu, and has only the GEMM as given.
bool has_kernels(const ConvProblem& p) {
  constexpr int kMostProducts = (1 << 17) - 1;  // of up to 2^14 each, in a 32-bit sum
  if (!RealTypes::has(p.offset_type)) return false;
  if (p.type != Element::kInt8) return RealTypes::has(p.type);
  return p.channels_last && suits_gemm(p) && p.group_outputs % 8 == 0 &&
         p.taps * p.group_inputs <= kMostProducts;
}

// Whether a route serves these channels, on a small enough map.
bool serves(const Route& route, const ConvProblem& p) {
  if (route.tiling == kAsGiven) return suits_gemm(p);
  if (p.type == Element::kInt8) return false;
  if (route.filter_bytes > kRepackedFiltersLimit || !route.repacking.fits) return false;
  if (route.tiling == kRepacked) return !suits_gemm(p) || route.part.groups != p.groups;
  // The warp kernel locates a sample again for each piece, so it is for those of few channels.
  constexpr int kMostCellBytes = 32;
  return route.repacking.cell * element_bytes(p.type) <= kMostCellBytes;
}

// A larger image is not repacked. The limit is lower where the GEMM can do without.
int64_t image_limit(ConvTiling tiling, const ConvProblem& p) {
  return tiling == kAsGiven ? INT64_MAX : suits_gemm(p) ? kStagedLimit : kRepackedImageLimit;
}

dim3 gemm_grid(const ConvProblem& part, const ConvTile& tile, int splits) {
  return dim3(ceil_div(int64_t{output_pixels(part)}, tile.pixels),
              part.groups * ceil_div(part.group_outputs, tile.outputs), splits);
}

void add_tile_plans(const Route& route, const ConvTile& tile, const Device& device,
                    PlanList& plans) {
  const ConvProblem& part = route.part;
  const int steps = Walk(part, tile).steps;
  const dim3 tiles = gemm_grid(part, tile, 1);
  const int64_t unsplit = int64_t{tiles.x} * tiles.y;
  for (int splits = 1; splits <= kMostSplits; ++splits) {
    // Besides the usual ones, the most that leave all blocks resident at once.
    const int64_t blocks = unsplit * splits,
                  places = device.sm_count * resident_blocks(tile, device);
    const bool usual = splits <= 2 || splits == 4 || splits == kMostSplits;
    if (!usual && (blocks > places || blocks + unsplit <= places)) continue;
    const int64_t partials = partial_bytes(part, splits);
    if (partials > kPartialsLimit || (splits > 1 && steps < 2 * splits)) continue;
    const Variant variant{splits, route.tiling, tile.id};
    plans.add({route.tiling == kAsGiven ? tile.name : tile.repacked_name, variant, tile.threads,
               register_bound(tile.threads, tile.resident), tile.shared_bytes, blocks,
               route.staged_bytes() + partials,
               staging_cost(route, device) + gemm_cost(part, tile, splits, blocks, device),
               route.tiling == kAsGiven ? 1 : kRepackingSince});
  }
}

template <class Visitor>
void for_each_tile(Visitor visitor) {
  for (const ConvTiles& tiles : {simt_tiles(), tensor_core_tiles()}) {
    for (const ConvTile& tile : tiles) visitor(tile);
  }
}

void add_plans(const Route& route, const Device& device, PlanList& plans) {
  if (route.tiling == kInPieces) {
    Plan staging{};
    staging.workspace_bytes = route.staged_bytes();
    staging.cost = staging_cost(route, device);
    return list_warp_plans(route.part, staging, device, plans);
  }
  for_each_tile([&](const ConvTile& tile) {
    if (tile.type == route.part.type && device.arch >= tile.first_arch &&
        device.arch <= tile.last_arch)
      add_tile_plans(route, tile, device, plans);
  });
}

// Brings the images of `part` to where its kernel reads them, and with `first` the filters too.
cudaError_t stage(const Route& route, bool first, ConvProblem& part, ConvData& data,
                  cudaStream_t stream) {
  const ConvData given = data;
  void* filters = data.workspace;
  void* images = static_cast<char*>(data.workspace) + route.filter_bytes;
  if (route.filter_bytes) data.weight = filters;
  if (route.image_bytes) data.input = images;
  if (route.tiling != kAsGiven) {
    return launch_repack(route.repacking, given, route.image_bytes ? part.batch : 0, images,
                         first ? filters : nullptr, stream);
  }
  if (!route.image_bytes) return cudaSuccess;
  const unsigned channels = part.channels, pixels = part.y.size * part.x.size;
  part.input = {channels * pixels, 1, channels};
  return launch_transpose(part.type, given.input, images, part.batch, channels, pixels, stream);
}

cudaError_t launch_gemm(const ConvProblem& p, const ConvData& data, const Variant& variant,
                        float* partials, cudaStream_t stream) {
  const ConvTile* tile = nullptr;
  for_each_tile([&](const ConvTile& each) {
    if (each.id == variant.block && each.type == p.type) tile = &each;
  });
  if (!tile) return cudaErrorInvalidConfiguration;
  const Walk walk(p, *tile);
  const ConvArgs a{p,
                   data,
                   set_shift(p, *tile),
                   variant.splits,
                   ceil_div(walk.steps, variant.splits),
                   walk.span_steps,
                   ceil_div(p.group_outputs, tile->outputs),
                   p.offset_inputs,
                   p.x.kernel,
                   partials};
  const cudaError_t status = launch_kernel(tile->kernel, gemm_grid(p, *tile, variant.splits),
                                           tile->threads, tile->shared_bytes, stream, a);
  if (status || variant.splits == 1) return status;
  return launch_kernel(GemmTypes::kernel(p.type, ReduceKernels{}),
                       ceil_div(output_threads(p), kHelperThreads), kHelperThreads, 0, stream, a);
}

ConvData from_image(const ConvProblem& p, ConvData data, int64_t image) {
  const auto skip = [&](const void* tensor, const Strides& strides, Element type) {
    return static_cast<char*>(const_cast<void*>(tensor)) +
           image * strides.image * element_bytes(type);
  };
  data.input = skip(data.input, p.input, p.type);
  data.offset = skip(data.offset, p.offset, p.offset_type);
  if (data.mask) data.mask = skip(data.mask, p.mask, p.offset_type);
  data.output = skip(data.output, p.output, p.type);
  return data;
}

}  // namespace

int64_t deform_conv_workspace(const ConvProblem& p) {
  int64_t most = 0;
  for (const ConvTiling tiling : {kAsGiven, kRepacked, kInPieces}) {
    const Route route(p, tiling);
    if (!serves(route, p)) continue;
    // A map that is too large to repack must still leave room for a smaller one.
    const int64_t image = std::min(route.image_bytes, image_limit(tiling, p));
    const int64_t images = std::min(p.batch * image, std::max(kStagedLimit, image));
    ConvProblem whole = route.part;
    whole.batch = p.batch;
    const int64_t partials =
        tiling == kInPieces ? 0 : std::min(partial_bytes(whole, kMostSplits), kPartialsLimit);
    most = std::max(most, route.filter_bytes + round_up(images, 256) + partials);
  }
  return most;
}

void list_deform_conv_plans(const ConvProblem& p, const Device& device, PlanList& plans) {
  if (!has_kernels(p)) return;
  if (!suits_gemm(p)) list_direct_plans(p, device, plans);
  for (const ConvTiling tiling : {kAsGiven, kRepacked, kInPieces}) {
    const Route route(p, tiling);
    if (!serves(route, p) || route.image_bytes > image_limit(tiling, p)) continue;
    Plan* plan = plans.end();
    add_plans(route, device, plans);
    // Their costs are of one part of the batch.
    for (; plan != plans.end() && p.batch; ++plan)
      plan->cost *= ceil_div(p.batch, route.part.batch);
  }
}

cudaError_t launch_deform_conv(const ConvProblem& p, const ConvData& data, const Plan& plan,
                               cudaStream_t stream) {
  if (!has_kernels(p)) return cudaErrorNotSupported;
  const ConvTiling tiling = ConvTiling(plan.variant.tiling);
  if (tiling == kAsGiven && !suits_gemm(p)) return launch_direct(p, data, plan, stream);

  const Route route(p, tiling);
  float* partials =
      reinterpret_cast<float*>(static_cast<char*>(data.workspace) + route.staged_bytes());
  for (int image = 0; image < p.batch; image += route.part.batch) {
    ConvProblem part = route.part;
    part.batch = std::min(part.batch, p.batch - image);
    ConvData own = from_image(p, data, image);
    cudaError_t status = stage(route, image == 0, part, own, stream);
    if (status) return status;
    status = tiling == kInPieces ? launch_warp(part, own, plan, stream)
                                 : launch_gemm(part, own, plan.variant, partials, stream);
    if (status) return status;
  }
  return cudaSuccess;
}

}  // namespace trt_deform
