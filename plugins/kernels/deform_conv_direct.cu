// The convolution with no workspace and no tensor cores, for any shape.
#include "deform_conv_common.cuh"
#include "deform_conv_cost.cuh"

namespace trt_deform {
namespace {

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

struct DirectKernels {
  template <class T>
  auto kernel() const {
    return &deform_conv_direct_kernel<T>;
  }
};

}  // namespace

void list_direct_plans(const ConvProblem& p, const Device& device, PlanList& plans) {
  int id = 0;
  for (const int threads : kBlockSizes) {
    const int64_t blocks = ceil_div(output_threads(p), threads);
    plans.add({"direct", Variant{1, kAsGiven, ++id}, threads, register_bound(1024, 1), 0, blocks, 0,
               direct_cost(p, threads, blocks, device)});
  }
}

cudaError_t launch_direct(const ConvProblem& p, const ConvData& data, const Plan& plan,
                          cudaStream_t stream) {
  return launch_kernel(RealTypes::kernel(p.type, DirectKernels{}), plan.blocks, plan.block_size, 0,
                       stream, ConvArgs{p, data, 0, 1, 0, 0, 1, 1, 1, nullptr});
}

}  // namespace trt_deform
