// What the convolution kernels share: where a tap samples, and how outputs are written.
#pragma once

#include "deform_conv.h"
#include "sampling.cuh"

namespace trt_deform {

struct ConvArgs {
  ConvProblem p;
  ConvData data;
  int set_shift;         // log2 of the number of offset groups that make up a chunk of channels
  Divisor splits;        // of the sum over taps and channels
  Divisor output_tiles;  // of each group
  Divisor offset_inputs, kernel_width;
  float* partials;  // [splits, N * Ho * Wo, Co rounded up to 8 in each group]
};

// A compiled tile of the implicit GEMM.
struct ConvTile {
  int id;  // the variant's `block`
  char name[24];
  Element type;
  int first_arch, last_arch;
  int pixels, outputs, depth;           // the tile's M, N and K
  int threads, resident, shared_bytes;  // `resident` blocks share an SM's registers
  double step_cycles;                   // an estimate for one step along K
  void (*kernel)(ConvArgs);
};

struct ConvTiles {
  const ConvTile *first, *last;
  const ConvTile* begin() const { return first; }
  const ConvTile* end() const { return last; }
};

ConvTiles simt_tiles();
ConvTiles tensor_core_tiles();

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

// Adds the bias to 8 sums, applies the ReLU and writes those that exist, from output `first` of
// a group.
template <class T>
TD_INLINE void write_outputs(const ConvArgs& a, unsigned image, unsigned place, int group,
                             int first, float (&sums)[8]) {
  constexpr bool kMayBeHwc8 = ElementOf<T>::kValue == Element::kHalf;
  const ConvProblem& p = a.p;
  const int channel = group * p.group_outputs + first, count = p.group_outputs - first;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (a.data.bias && i < count) sums[i] += __ldg(a.data.bias + channel + i);
    if (p.relu && sums[i] < 0.f) sums[i] = 0.f;
  }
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

}  // namespace trt_deform
