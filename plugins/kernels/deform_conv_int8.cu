// The INT8 convolution's two routes, and the kernels that convert for them.
//
//   integer   x -> pair -> implicit GEMM on integer tensor cores
//   in FP16   x, filters -> dequantize -> any FP16 plan -> quantize
//
// The second is for GPUs before Orin, and for channels that are not whole vectors.
//
// CHW32 gives a load 32 bytes of a cache line, and L1 serves a line in a cycle however little of it
// is used. So the integer route first puts channels last, each beside that of the pixel to its
// right:
//
//   CHW32    pixel 0: a0 b0 c0 ...   pixel 1: a1 b1 c1 ...
//   paired   pixel 0: a0 a1 b0 b1 c0 c1 ...
//
// A sample of 64 channels is then two lines, not four, in the order that dp2a multiplies.
#include "deform_conv_int8.h"

#include <algorithm>

#include "deform_conv_common.cuh"

namespace trt_deform {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 8;  // the channels that a thread converts

struct Args {
  ConvProblem p;  // as given
  ConvData data;
  void *images, *filters, *results;  // in the workspace
  unsigned image_threads, filter_words;
};

// A run of a channels-last map, which is that map's `thread`-th, and where it lies in CHW32.
struct Place {
  unsigned pixel, channel, at;

  TD_INLINE Place(unsigned thread, unsigned runs, unsigned pixels, const Strides& strides)
      : pixel(thread / runs % pixels),
        channel(thread % runs * kRun),
        at(thread / runs / pixels * strides.image + plane_index(strides, pixel, channel)) {}
};

TD_INLINE Place input_place(const ConvProblem& p, unsigned thread) {
  return {thread, ceil_div(unsigned(p.channels), kRun), unsigned(p.y.size * p.x.size), p.input};
}

__global__ void __launch_bounds__(kThreads, 4) deform_conv_pair_kernel(const Args a) {
  const unsigned thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= a.image_threads) return;
  const Place place = input_place(a.p, thread);
  const int8_t* from = static_cast<const int8_t*>(a.data.input) + place.at;
  // No sample starts in the last column, unless it is the only one: then its right has no weight.
  const bool last = place.pixel + 1 == a.p.y.size * a.p.x.size;
  const uint2 left = load8(from), right = load8(last ? from : from + kPlaneChannels);
  static_cast<uint4*>(a.images)[thread] =
      make_uint4(first_pairs(left.x, right.x), last_pairs(left.x, right.x),
                 first_pairs(left.y, right.y), last_pairs(left.y, right.y));
}

TD_INLINE void unpack(unsigned word, float scale, float* to) {
#pragma unroll
  for (int i = 0; i < 4; ++i) to[i] = scale * int8_t(word >> 8 * i);
}

// x keeps its integers. The filters take all three scales, so results are at the output's scale.
__global__ void __launch_bounds__(kThreads, 4) deform_conv_dequantize_kernel(const Args a) {
  const unsigned thread = blockIdx.x * kThreads + threadIdx.x;
  float values[kRun];
  if (thread < a.image_threads) {
    const uint2 run = load8(static_cast<const int8_t*>(a.data.input) + input_place(a.p, thread).at);
    unpack(run.x, 1.f, values), unpack(run.y, 1.f, values + 4);
    store16(static_cast<__half*>(a.images) + size_t{thread} * kRun, values);
  }
  if (thread < a.filter_words) {
    const float scale = __ldg(a.data.weight_scale + thread / (a.p.taps * a.p.group_inputs / 4));
    unpack(__ldg(static_cast<const unsigned*>(a.data.weight) + thread),
           scale * a.p.input_scale / a.p.output_scale, values);
    store8(static_cast<__half*>(a.filters) + size_t{thread} * 4, values);
  }
}

// The epilogue, with a thread for each run of the output, those of CHW32's padding too.
__global__ void __launch_bounds__(kThreads, 4) deform_conv_quantize_kernel(const Args a) {
  const ConvProblem& p = a.p;
  const unsigned outputs = p.groups * p.group_outputs,
                 runs = round_up(outputs, kPlaneChannels) / kRun;
  const unsigned thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= output_pixels(p) * runs) return;
  const Place place(thread, runs, p.y.out_size * p.x.out_size, p.output);
  float values[kRun] = {};
  if (place.channel < outputs) {
    const __half* row =
        static_cast<const __half*>(a.results) + thread / runs * round_up(outputs, 8);
    add_scaled(values, p.output_scale, load16(row + place.channel));
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (a.data.bias && place.channel + i < outputs) values[i] += a.data.bias[place.channel + i];
  }
  p.activation.apply(values);
  store_quantized(static_cast<int8_t*>(a.data.output) + place.at, values, p.output_scale);
}

// The convolution between the conversions. Its workspace follows the converted tensors.
struct Inner {
  ConvProblem p;
  int64_t image_bytes, filter_bytes = 0, result_bytes = 0;

  Inner(const ConvProblem& given, Element type) : p(given) {
    const unsigned channels = round_up(p.channels, kRun), pixels = p.y.size * p.x.size;
    p.type = type;
    p.channels_last = true;
    p.input = {channels * pixels, 1, channels};
    image_bytes = round_up(int64_t{2} * p.batch * p.input.image, 256);
    if (type == Element::kInt8) return;
    const unsigned outputs = p.groups * p.group_outputs, pitch = round_up(outputs, kRun);
    p.output = {pitch * p.y.out_size * p.x.out_size, 1, pitch};
    p.activation = {};
    filter_bytes = round_up(int64_t{2} * outputs * p.taps * p.group_inputs, 256);
    result_bytes = round_up(int64_t{2} * p.batch * p.output.image, 256);
  }

  int64_t bytes() const { return image_bytes + filter_bytes + result_bytes; }
};

}  // namespace

int64_t deform_conv_int8_workspace(const ConvProblem& p) {
  const Inner integer(p, Element::kInt8), half(p, Element::kHalf);
  return std::max(integer.bytes() + deform_conv_workspace(integer.p),
                  half.bytes() + deform_conv_workspace(half.p));
}

void list_deform_conv_int8_plans(const ConvProblem& p, const Device& device, PlanList& plans) {
  for (const Element type : {Element::kInt8, Element::kHalf}) {
    const Inner inner(p, type);
    list_deform_conv_plans(inner.p, device, plans);
    for (Plan& plan : plans) plan.workspace_bytes += inner.bytes();
    if (plans.size()) return;
  }
}

cudaError_t launch_deform_conv_int8(const ConvProblem& p, const ConvData& data, const Plan& plan,
                                    cudaStream_t stream) {
  const bool integer = plan.variant.block >= kFirstIntegerTile;
  const Inner inner(p, integer ? Element::kInt8 : Element::kHalf);
  char* images = static_cast<char*>(data.workspace);
  const Args a{p,
               data,
               images,
               images + inner.image_bytes,
               images + inner.image_bytes + inner.filter_bytes,
               p.batch * (inner.p.input.image / kRun),
               integer ? 0u : unsigned(p.groups * p.group_outputs) * p.taps * (p.group_inputs / 4)};
  cudaError_t status = launch_kernel(
      integer ? deform_conv_pair_kernel : deform_conv_dequantize_kernel,
      ceil_div(std::max(a.image_threads, a.filter_words), kThreads), kThreads, 0, stream, a);
  if (status) return status;

  ConvData own = data;
  own.input = images;
  own.workspace = images + inner.bytes();
  if (integer) return launch_deform_conv(inner.p, own, plan, stream);
  own.weight = a.filters, own.bias = nullptr, own.output = a.results;
  status = launch_deform_conv(inner.p, own, plan, stream);
  if (status) return status;
  return launch_kernel(deform_conv_quantize_kernel,
                       ceil_div(p.batch * (p.output.image / kRun), kThreads), kThreads, 0, stream,
                       a);
}

}  // namespace trt_deform
