// What the convolution kernels share: where a tap samples, and the epilogue.
#pragma once

#include "deform_conv.h"
#include "sampling.cuh"

namespace trt_deform {

struct ConvArgs {
  ConvProblem p;
  ConvData data;
  int set_shift;         // log2 of the number of offset groups that make up a chunk of channels
  int splits;            // split-K: the parts of the sum over taps and channels
  int split_steps;       // the most steps that one of them takes
  int span_steps;        // and that the channels of one table take, with all their taps
  Divisor output_tiles;  // of each group
  Divisor offset_inputs, kernel_width;
  float* partials;  // of split-K: [splits, N * Ho * Wo, Co rounded up to 8 in each group]
};

constexpr int kTableSlots = 9;  // of the GEMM's table, for each pixel: a whole 3x3 kernel

// A compiled threadblock tile of the implicit GEMM.
struct ConvTile {
  int id;  // the variant's `block`
  char name[24], repacked_name[36];
  Element type;
  int first_arch, last_arch;
  int pixels, outputs, depth;           // the tile's M, N and K
  int threads, resident, shared_bytes;  // `resident` blocks share an SM's registers
  double step_cycles;                   // an estimate for one step along K, but for tensor cores
  bool on_tensor_cores;
  void (*kernel)(ConvArgs);
};

constexpr int kFirstIntegerTile = 60;  // the ids from here on are INT8's

struct ConvTiles {
  const ConvTile *first, *last;
  const ConvTile* begin() const { return first; }
  const ConvTile* end() const { return last; }
};

ConvTiles simt_tiles();
ConvTiles tensor_core_tiles();

// A variant's `tiling`: how x and the filters reach a kernel.
enum ConvTiling { kAsGiven, kRepacked, kInPieces };

// Engines whose stored data is older than this have no workspace to repack in.
constexpr int kRepackingSince = 2;

void list_direct_plans(const ConvProblem& p, const Device& device, PlanList& plans);
cudaError_t launch_direct(const ConvProblem& p, const ConvData& data, const Plan& plan,
                          cudaStream_t stream);

// For a problem in pieces. `staging` has the workspace and the cost that each plan starts from.
void list_warp_plans(const ConvProblem& p, const Plan& staging, const Device& device,
                     PlanList& plans);
cudaError_t launch_warp(const ConvProblem& p, const ConvData& data, const Plan& plan,
                        cudaStream_t stream);

// The warp kernel's outputs are a tile of this many fragments of 8.
TD_HOST_DEVICE inline int warp_fragments(const ConvProblem& p) {
  return p.group_outputs > 32 ? 8 : 4;
}
// The steps along K, in each of which four lanes take one tap of one piece each.
TD_HOST_DEVICE inline int warp_steps(const ConvProblem& p) {
  return ceil_div(p.group_inputs / int(p.input.pixel) * p.taps, 4);
}

// Which 8 outputs a thread of the direct kernel or of the split-K reduction owns.
struct Outputs {
  unsigned image, place;
  int group, first;

  TD_INLINE Outputs(const ConvProblem& p, unsigned pixel, unsigned run) {
    const unsigned map = p.y.out_size * p.x.out_size, runs = ceil_div(p.group_outputs, 8);
    image = pixel / map, place = pixel % map, group = run / runs, first = run % runs * 8;
  }
};

TD_HOST_DEVICE inline int output_runs(const ConvProblem& p) {
  return p.groups * ceil_div(p.group_outputs, 8);
}
TD_HOST_DEVICE inline int output_pixels(const ConvProblem& p) {
  return p.batch * p.y.out_size * p.x.out_size;
}
inline int64_t output_threads(const ConvProblem& p) {
  return int64_t{output_pixels(p)} * output_runs(p);
}

struct TapInputs {
  float dy, dx, mask;
};

// `sample` counts taps through all offset groups; `place` is oy * Wo + ox.
template <class O>
TD_INLINE TapInputs load_tap(const ConvArgs& a, unsigned image, unsigned place, unsigned sample) {
  const Strides &o = a.p.offset, &m = a.p.mask;
  const O* offset = static_cast<const O*>(a.data.offset);
  const O* mask = static_cast<const O*>(a.data.mask);
  const unsigned at = image * o.image + place * o.pixel + 2 * sample * o.channel;
  const O dy = __ldg(offset + at), dx = __ldg(offset + (at + o.channel));
  const O scale =
      mask ? __ldg(mask + (image * m.image + place * m.pixel + sample * m.channel)) : O(1.f);
  return {to_float(dy), to_float(dx), to_float(scale)};
}

// Returns the index of the sample's origin in channel 0.
template <class W>
TD_INLINE unsigned locate_tap(const ConvProblem& p, unsigned image, int oy, int ox, int i, int j,
                              const TapInputs& in, Weights<W>& weights) {
  const Span y = span_at_pixel(oy * p.y.stride - p.y.padding + i * p.y.dilation, in.dy, p.y.size);
  const Span x = span_at_pixel(ox * p.x.stride - p.x.padding + j * p.x.dilation, in.dx, p.x.size);
  weights =
      Weights<W>::of(y, x, p.mask_sigmoid ? __fdividef(1.f, 1.f + __expf(-in.mask)) : in.mask);
  return image * p.input.image + (y.first * p.x.size + x.first) * p.input.pixel;
}

TD_INLINE unsigned step_right(const ConvProblem& p) { return p.x.size > 1 ? p.input.pixel : 0; }
TD_INLINE unsigned step_down(const ConvProblem& p) {
  return p.y.size > 1 ? p.x.size * p.input.pixel : 0;
}

// Calls f(i, value) for 8 aligned floats.
template <class Visitor>
TD_INLINE void for_each_of_run(const float* run, Visitor f) {
#pragma unroll
  for (int i = 0; i < 8; i += 4) {
    const float4 v = __ldg(reinterpret_cast<const float4*>(run + i));
    f(i, v.x), f(i + 1, v.y), f(i + 2, v.z), f(i + 3, v.w);
  }
}

// The epilogue: adds the bias to 8 accumulators, applies the activation and writes those that
// exist, from output `first` of a group.
template <class T>
TD_INLINE void write_outputs(const ConvArgs& a, unsigned image, unsigned place, int group,
                             int first, float (&sums)[8]) {
  constexpr bool kMayBeHwc8 = ElementOf<T>::kValue == Element::kHalf;
  const ConvProblem& p = a.p;
  const int channel = group * p.group_outputs + first, count = p.group_outputs - first;
  if (a.data.bias && (p.group_outputs % 8 || !is_aligned(a.data.bias))) {
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += __ldg(a.data.bias + channel + min(i, count - 1));
  } else if (a.data.bias) {
    for_each_of_run(a.data.bias + channel, [&](int i, float bias) { sums[i] += bias; });
  }
  p.activation.apply(sums);
  T* to = static_cast<T*>(a.data.output) +
          (image * p.output.image + place * p.output.pixel + channel * p.output.channel);
  if (kMayBeHwc8 && p.channels_last && p.group_outputs % 8 == 0) return store16(to, sums);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (i < count) store_one(to + i * p.output.channel, sums[i]);
  }
  // The layer that follows multiplies HWC8's padding by zero, so it must not hold a NaN.
  if (kMayBeHwc8 && p.channels_last && count <= 8 && group == p.groups - 1) {
#pragma unroll 1
    for (int i = count; (channel + i) % 8; ++i) store_one(to + i, 0.f);
  }
}

// Within an image in CHW32.
TD_INLINE unsigned plane_index(const Strides& strides, unsigned pixel, unsigned channel) {
  return channel / kPlaneChannels * strides.channel + pixel * kPlaneChannels +
         channel % kPlaneChannels;
}

// INT8's epilogue also dequantizes the accumulators, and quantizes the results. A group's outputs
// are whole runs.
template <>
TD_INLINE void write_outputs<int8_t>(const ConvArgs& a, unsigned image, unsigned place, int group,
                                     int first, float (&sums)[8]) {
  const ConvProblem& p = a.p;
  const int channel = group * p.group_outputs + first;
  for_each_of_run(a.data.weight_scale + channel,
                  [&](int i, float scale) { sums[i] *= p.input_scale * scale; });
  if (a.data.bias)
    for_each_of_run(a.data.bias + channel, [&](int i, float bias) { sums[i] += bias; });
  p.activation.apply(sums);
  int8_t* to = static_cast<int8_t*>(a.data.output) +
               (image * p.output.image + plane_index(p.output, place, channel));
  store_quantized(to, sums, p.output_scale);
  if (channel + 8 != p.groups * p.group_outputs) return;
#pragma unroll 1
  for (int i = 8; (channel + i) % kPlaneChannels; i += 8) *reinterpret_cast<uint2*>(to + i) = {};
}

}  // namespace trt_deform
