// DCNv1 and DCNv2: the plans, the implicit GEMM's two helpers, and a direct kernel for odd shapes.
//
//   groups of whole vectors?
//     yes   x -> [transpose, if planar] -> implicit GEMM -> [reduce, if K is split] -> output
//     no    x -> direct -> output
#include "deform_conv.h"

#include <algorithm>

#include "deform_conv_common.cuh"

namespace trt_deform {
namespace {

constexpr int kSplits[] = {1, 2, 4, 9};  // 9 divides the steps of any 3x3 kernel
constexpr int kMostSplits = 9;
constexpr int64_t kPartialsLimit = 18 << 20;    // splitting is for problems with few pixels
constexpr int64_t kTransposedLimit = 32 << 20;  // a larger planar batch is taken in parts
constexpr int kHelperThreads = 256;

// Which 8 outputs a thread of the direct or the reducing kernel owns.
struct Outputs {
  unsigned image, place;
  int group, first;

  TD_INLINE Outputs(const ConvProblem& p, unsigned pixel, unsigned run) {
    const unsigned map = p.y.out_size * p.x.out_size, runs = ceil_div(p.group_outputs, 8);
    image = pixel / map, place = pixel % map, group = run / runs, first = run % runs * 8;
  }
};

TD_HOST_DEVICE int output_runs(const ConvProblem& p) {
  return p.groups * ceil_div(p.group_outputs, 8);
}
TD_HOST_DEVICE int output_pixels(const ConvProblem& p) {
  return p.batch * p.y.out_size * p.x.out_size;
}
int64_t output_threads(const ConvProblem& p) { return int64_t{output_pixels(p)} * output_runs(p); }

// A thread makes one run of one pixel, and samples its group's channels one at a time.
//
//   threads   | pixel 0 | pixel 1 | ... | pixel 0 | pixel 1 | ...
//             |<------- run 0 --------->|<------- run 1 ------ ...
template <class T>
__global__ void __launch_bounds__(TD_ARCH >= 70 ? 1024 : 512, TD_ARCH >= 70 ? 1 : 2)
    deform_conv_direct_kernel(const ConvArgs a) {
  const ConvProblem& p = a.p;
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, pixels = output_pixels(p);
  if (thread / pixels >= output_runs(p)) return;
  const Outputs out(p, thread % pixels, thread / pixels);
  const int width = p.group_inputs, offset_width = p.offset_inputs;
  const int outputs = p.group_outputs, taps = p.taps;
  const T* input = static_cast<const T*>(a.data.input);
  const T* filters =
      static_cast<const T*>(a.data.weight) + (out.group * outputs + out.first) * taps * width;

  float sums[8] = {};
  for (int begin = out.group * width, end; begin < (out.group + 1) * width; begin = end) {
    end = min((begin / offset_width + 1) * offset_width, (out.group + 1) * width);
#pragma unroll 1
    for (int tap = 0; tap < taps; ++tap) {
      const unsigned sample = begin / offset_width * taps + tap;
      const TapInputs in = is_half(p.offset_type)
                               ? load_tap<__half>(a, out.image, out.place, sample)
                               : load_tap<float>(a, out.image, out.place, sample);
      Weights<float> weights;
      const unsigned origin =
          locate_tap(p, out.image, out.place / p.x.out_size, out.place % p.x.out_size,
                     tap / p.x.kernel, tap % p.x.kernel, in, weights);
#pragma unroll 1
      for (int c = begin; c < end; ++c) {
        const float value =
            sample_one(weights, input, origin + c * p.input.channel, step_right(p), step_down(p));
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if (out.first + i >= outputs) break;
          sums[i] += value * to_float(filters[unsigned((i * taps + tap - out.group) * width + c)]);
        }
      }
    }
  }
  write_outputs<T>(a, out.image, out.place, out.group, out.first, sums);
}

// A thread adds up one run's partial sums, in a fixed order, and finishes it as the GEMM would.
//
//   partials   split 0   | run | run | ...
//              split 1   | run | run | ...
//                           +
//                           '-> bias, ReLU -> output
template <class T>
__global__ void __launch_bounds__(kHelperThreads, 2) deform_conv_reduce_kernel(const ConvArgs a) {
  const unsigned thread = blockIdx.x * kHelperThreads + threadIdx.x, runs = output_runs(a.p);
  const unsigned threads = output_pixels(a.p) * runs;
  if (thread >= threads) return;
  float low[4] = {}, high[4] = {};
#pragma unroll 4
  for (int split = 0; split < a.splits.value; ++split) {
    const float* from = a.partials + (split * threads + thread) * 8;
    add_scaled(low, 1.f, load16(from));
    add_scaled(high, 1.f, load16(from + 4));
  }
  float sums[] = {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
  const Outputs out(a.p, thread / runs, thread % runs);
  write_outputs<T>(a, out.image, out.place, out.group, out.first, sums);
}

struct TransposeArgs {
  const void* planar;
  void* channels_last;
  unsigned channels, pixels;
};

// A block turns 32 channels of 32 pixels, so that its loads and its stores are both contiguous.
//
//   planar     pixels ->                       channels last   channels ->
//   channels   a b c      ->  shared tile  ->  pixels          a d
//              d e f                                           b e
//                                                              c f
template <class T>
__global__ void __launch_bounds__(kHelperThreads, 2)
    deform_conv_transpose_kernel(const TransposeArgs a) {
  __shared__ T tile[32][32 + 4 / sizeof(T)];
  const unsigned image = blockIdx.z * a.channels * a.pixels, lane = threadIdx.x % 32;
  const unsigned pixel = blockIdx.x * 32, channel = blockIdx.y * 32;
  for (unsigned c = threadIdx.x / 32; c < 32; c += kHelperThreads / 32) {
    if (channel + c >= a.channels || pixel + lane >= a.pixels) break;
    tile[c][lane] =
        static_cast<const T*>(a.planar)[image + (channel + c) * a.pixels + pixel + lane];
  }
  __syncthreads();
  for (unsigned i = threadIdx.x / 32; i < 32; i += kHelperThreads / 32) {
    if (pixel + i >= a.pixels || channel + lane >= a.channels) break;
    static_cast<T*>(a.channels_last)[image + (pixel + i) * a.channels + channel + lane] =
        tile[lane][i];
  }
}

struct DirectKernels {
  template <class T>
  auto kernel() const {
    return &deform_conv_direct_kernel<T>;
  }
};

struct ReduceKernels {
  template <class T>
  auto kernel() const {
    return &deform_conv_reduce_kernel<T>;
  }
};

struct TransposeKernels {
  template <class T>
  auto kernel() const {
    return &deform_conv_transpose_kernel<T>;
  }
};

bool has_kernels(const ConvProblem& p) {
  return RealTypes::has(p.type) && RealTypes::has(p.offset_type);
}

// The GEMM loads 16 bytes of channels at a time, which must lie in one group of each kind.
bool suits_gemm(const ConvProblem& p) {
  const int vector = vector_width(p.type);
  return p.group_inputs % vector == 0 && p.offset_inputs % vector == 0;
}

int64_t image_bytes(const ConvProblem& p) {
  return int64_t{p.channels} * p.y.size * p.x.size * element_bytes(p.type);
}

// The images that one launch of the GEMM takes, in even parts.
ConvProblem first_part(ConvProblem p) {
  if (p.channels_last) return p;
  const int64_t most = std::max<int64_t>(kTransposedLimit / image_bytes(p), 1);
  p.batch = ceil_div(p.batch, ceil_div(p.batch, most));
  return p;
}

int64_t transposed_bytes(const ConvProblem& part) {
  return part.channels_last ? 0 : round_up(part.batch * image_bytes(part), 256);
}

int64_t partial_bytes(const ConvProblem& part, int splits) {
  return splits > 1 ? splits * output_threads(part) * 8 * sizeof(float) : 0;
}

// Narrow offset groups share a chunk if they fill it exactly.
int set_shift(const ConvProblem& p, const ConvTile& tile) {
  const bool shared = p.offset_groups > 1 && tile.depth % p.offset_inputs == 0 &&
                      p.group_inputs % p.offset_inputs == 0;
  return shared ? log2_of(tile.depth / p.offset_inputs) : 0;
}

dim3 gemm_grid(const ConvProblem& part, const ConvTile& tile, int splits) {
  return dim3(ceil_div(int64_t{output_pixels(part)}, tile.pixels),
              part.groups * ceil_div(part.group_outputs, tile.outputs), splits);
}

// In cycles of the SM with the most blocks. They share its throughput, and hide each other's
// latency while they are resident together.
double gemm_cost(const ConvTile& tile, int steps, int splits, int64_t blocks, int64_t partials,
                 const Device& device) {
  constexpr int kOverheadSteps = 3;       // the table, the first samples and the output: empirical
  constexpr double kStepLatency = 400.0;  // a step waits for loads and a barrier: empirical
  constexpr double kReduceCycles = 4000.0;        // launching the reducing kernel: empirical
  constexpr double kPartialBytesPerCycle = 12.0;  // for an SM to write and read back: empirical

  const int resident =
      std::max(std::min(tile.resident, device.shared_per_block / tile.shared_bytes), 1);
  const int64_t queue = ceil_div(blocks, device.sm_count);
  const double length = ceil_div(steps, splits) + kOverheadSteps;
  const double reduce = kReduceCycles + partials / (kPartialBytesPerCycle * device.sm_count);
  return length * (queue * tile.step_cycles + ceil_div(queue, resident) * kStepLatency) +
         (splits > 1 ? reduce : 0);
}

// In threads of the SM with the most.
double direct_cost(int threads, int64_t blocks, const Device& device) {
  // Block sizes differ little, so near ties go to this one: empirical.
  constexpr int kBestThreads = 256;
  constexpr double kOtherLoss = 1.05;
  return ceil_div(blocks, device.sm_count) * threads * (threads == kBestThreads ? 1.0 : kOtherLoss);
}

void add_tile_plans(const ConvProblem& part, const ConvTile& tile, const Device& device,
                    PlanList& plans) {
  const int width = std::min(part.group_inputs, part.offset_inputs << set_shift(part, tile));
  const int steps = part.taps * ceil_div(width, tile.depth) * ceil_div(part.group_inputs, width);
  for (const int splits : kSplits) {
    const int64_t partials = partial_bytes(part, splits);
    if (partials > kPartialsLimit || (splits > 1 && steps < 2 * splits)) continue;
    const dim3 grid = gemm_grid(part, tile, splits);
    const int64_t blocks = int64_t{grid.x} * grid.y * grid.z;
    const Variant variant{splits, 0, tile.id};
    plans.add({tile.name, variant, tile.threads, register_bound(tile.threads, tile.resident),
               tile.shared_bytes, blocks, transposed_bytes(part) + partials,
               gemm_cost(tile, steps, splits, blocks, partials, device)});
  }
}

template <class Visitor>
void for_each_tile(Visitor visitor) {
  for (const ConvTiles& tiles : {simt_tiles(), tensor_core_tiles()}) {
    for (const ConvTile& tile : tiles) visitor(tile);
  }
}

cudaError_t launch_part(ConvArgs a, const ConvTile& tile, cudaStream_t stream) {
  ConvProblem& p = a.p;
  cudaError_t status = cudaSuccess;
  if (!p.channels_last) {
    const unsigned channels = p.channels, pixels = p.y.size * p.x.size;
    status =
        launch_kernel(RealTypes::kernel(p.type, TransposeKernels{}),
                      dim3(ceil_div(pixels, 32), ceil_div(channels, 32), p.batch), kHelperThreads,
                      0, stream, TransposeArgs{a.data.input, a.data.workspace, channels, pixels});
    a.data.input = a.data.workspace;
    p.input = {channels * pixels, 1, channels};
  }
  if (status) return status;
  status = launch_kernel(tile.kernel, gemm_grid(p, tile, a.splits.value), tile.threads,
                         tile.shared_bytes, stream, a);
  if (status || a.splits.value == 1) return status;
  return launch_kernel(RealTypes::kernel(p.type, ReduceKernels{}),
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
  if (!suits_gemm(p)) return 0;
  const int64_t transposed =
      std::min(transposed_bytes(p), round_up(std::max(kTransposedLimit, image_bytes(p)), 256));
  return transposed + std::min(partial_bytes(p, kMostSplits), kPartialsLimit);
}

void list_deform_conv_plans(const ConvProblem& p, const Device& device, PlanList& plans) {
  if (!has_kernels(p)) return;
  if (suits_gemm(p)) {
    const ConvProblem part = first_part(p);
    return for_each_tile([&](const ConvTile& tile) {
      if (tile.type != p.type || device.arch < tile.first_arch || device.arch > tile.last_arch)
        return;
      add_tile_plans(part, tile, device, plans);
    });
  }
  int id = 0;
  for (const int threads : kBlockSizes) {
    const int64_t blocks = ceil_div(output_threads(p), threads);
    const Variant variant{1, 0, ++id};
    plans.add({"direct", variant, threads, register_bound(1024, 1), 0, blocks, 0,
               direct_cost(threads, blocks, device)});
  }
}

cudaError_t launch_deform_conv(const ConvProblem& p, const ConvData& data, const Plan& plan,
                               cudaStream_t stream) {
  if (!has_kernels(p)) return cudaErrorNotSupported;
  if (!suits_gemm(p)) {
    return launch_kernel(RealTypes::kernel(p.type, DirectKernels{}), plan.blocks, plan.block_size,
                         0, stream, ConvArgs{p, data, 0, 1, 1, 1, 1, nullptr});
  }
  const ConvTile* chosen = nullptr;
  for_each_tile([&](const ConvTile& tile) {
    if (tile.id == plan.variant.block && tile.type == p.type) chosen = &tile;
  });
  if (!chosen) return cudaErrorInvalidConfiguration;

  ConvProblem part = first_part(p);
  float* partials =
      reinterpret_cast<float*>(static_cast<char*>(data.workspace) + transposed_bytes(part));
  for (int image = 0; image < p.batch; image += part.batch) {
    part.batch = std::min(part.batch, p.batch - image);
    const ConvArgs args{part,
                        from_image(p, data, image),
                        set_shift(p, *chosen),
                        plan.variant.splits,
                        ceil_div(p.group_outputs, chosen->outputs),
                        p.offset_inputs,
                        p.x.kernel,
                        partials};
    if (const cudaError_t status = launch_part(args, *chosen, stream)) return status;
  }
  return cudaSuccess;
}

}  // namespace trt_deform
