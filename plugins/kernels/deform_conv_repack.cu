#include "deform_conv_repack.h"

#include <algorithm>

#include "deform_conv_common.cuh"
#include "mma.cuh"

namespace trt_deform {
namespace {

constexpr int kThreads = 256;
constexpr int kStrip = 8;  // pixels that neighbouring threads take: a line of whole vectors

int common_divisor(int a, int b) { return b ? common_divisor(b, a % b) : a; }

// The number of weight groups to merge: the one with the least sampling, by the smallest tiles.
int best_merge(const ConvProblem& p) {
  constexpr int kMost = 128, kDepth = 32, kOutputs = 64;
  int best = 1;
  int64_t least = INT64_MAX;
  for (int merged = 1; merged <= std::min(p.groups, kMost); ++merged) {
    if (p.groups % merged) continue;
    const int inputs = merged * p.group_inputs, cell = common_divisor(inputs, p.offset_inputs);
    const int64_t padded = inputs / cell * round_up(cell, vector_width(p.type));
    const int64_t work =
        p.groups / merged * round_up(padded, kDepth) * ceil_div(merged * p.group_outputs, kOutputs);
    // Of equals the widest fills the cache lines best, but no merging at all may save a launch.
    if (work < least || (work == least && best > 1)) best = merged, least = work;
  }
  return best;
}

struct Args {
  Repacking r;
  const void *input, *weight;
  void *images, *filters;
  unsigned image_blocks, image_threads, filter_elements;
};

// The given channel that a padded one holds, or -1.
TD_INLINE int source_channel(const Repacking& r, int padded) {
  const int within = padded % r.padded_cell;
  return within < r.cell ? padded / r.padded_cell * r.cell + within : -1;
}

// A warp takes 4 pieces of 8 pixels, which suits both the layouts that it reads and writes.
template <class T, class Piece>
TD_INLINE void repack_piece(const Args& a, unsigned thread) {
  constexpr int kCount = sizeof(Piece) / sizeof(T);
  const ConvProblem &from = a.r.from, &to = a.r.to;
  const unsigned pieces = to.channels / kCount, pixels = to.y.size * to.x.size;
  const unsigned piece = thread / kStrip % pieces, strip = thread / kStrip / pieces;
  const unsigned strips = ceil_div(pixels, kStrip);
  const unsigned image = strip / strips, pixel = strip % strips * kStrip + thread % kStrip;
  if (pixel >= pixels) return;

  const int left = a.r.cell - int(piece * kCount) % a.r.padded_cell;
  const T* source =
      static_cast<const T*>(a.input) + (image * from.input.image + pixel * from.input.pixel +
                                        source_channel(a.r, piece * kCount) * from.input.channel);
  alignas(sizeof(Piece)) T values[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = i < left ? source[i * from.input.channel] : T(0.f);
  const unsigned at = image * to.input.image + pixel * to.input.pixel +
                      piece * (a.r.planes ? to.input.channel : kCount);
  *reinterpret_cast<Piece*>(static_cast<T*>(a.images) + at) = *reinterpret_cast<Piece*>(values);
}

// Where an element of the repacked filters belongs, within its merged group.
struct FilterPlace {
  int group, output, tap, channel;
};

// [groups, outputs, taps, channels]
TD_INLINE FilterPlace gemm_place(const ConvProblem& p, int i) {
  const int row = i / p.group_inputs, output = row / p.taps;
  return {output / p.group_outputs, output % p.group_outputs, row % p.taps, i % p.group_inputs};
}

// [groups, tiles of outputs, steps, fragments, 8 outputs, 4 taps of pieces, channels of a piece]
TD_INLINE FilterPlace warp_place(const ConvProblem& p, int i) {
  const int piece = p.input.pixel, width = 8 * warp_fragments(p), steps = warp_steps(p);
  const int load = i / piece, row = load / 4 % width, step = load / 4 / width;
  const int unit = step % steps * 4 + load % 4;
  const int tile = step / steps, tiles = ceil_div(p.group_outputs, width);
  return {tile / tiles, tile % tiles * width + fragment_output(row), unit % p.taps,
          unit / p.taps * piece + i % piece};
}

template <class T>
TD_INLINE void repack_filter(const Args& a, int i) {
  const ConvProblem &from = a.r.from, &to = a.r.to;
  const FilterPlace at = a.r.planes ? warp_place(to, i) : gemm_place(to, i);
  const int output = at.group * to.group_outputs + at.output;
  const int channel = source_channel(a.r, at.group * to.group_inputs + at.channel);
  const bool exists = at.output < to.group_outputs && at.channel < to.group_inputs &&
                      channel >= 0 && channel / from.group_inputs == output / from.group_outputs;
  const unsigned source =
      (output * from.taps + at.tap) * from.group_inputs + channel % from.group_inputs;
  static_cast<T*>(a.filters)[i] = exists ? static_cast<const T*>(a.weight)[source] : T(0.f);
}

// The first blocks take the images, and the rest the filters.
template <class T>
__global__ void __launch_bounds__(kThreads, 4) deform_conv_repack_kernel(const Args a) {
  const unsigned thread = blockIdx.x * kThreads + threadIdx.x;
  if (blockIdx.x >= a.image_blocks) {
    const unsigned element = thread - a.image_blocks * kThreads;
    if (element < a.filter_elements) repack_filter<T>(a, element);
  } else if (thread < a.image_threads) {
    if (a.r.piece * sizeof(T) == sizeof(uint4)) return repack_piece<T, uint4>(a, thread);
    repack_piece<T, uint2>(a, thread);
  }
}

struct Kernels {
  template <class T>
  auto kernel() const {
    return &deform_conv_repack_kernel<T>;
  }
};

}  // namespace

Repacking::Repacking(const ConvProblem& p, bool in_planes) : from(p), to(p), planes(in_planes) {
  constexpr int kMostChannels = 32768;  // for the kernels' Divisors
  const int merged = best_merge(p), vector = vector_width(p.type);
  cell = common_divisor(merged * p.group_inputs, p.offset_inputs);
  piece = planes && cell <= vector / 2 ? vector / 2 : vector;
  padded_cell = round_up(cell, piece);

  to.groups = p.groups / merged;
  to.channels = p.channels / cell * padded_cell;
  to.group_inputs = to.channels / to.groups;
  to.group_outputs = merged * p.group_outputs;
  to.offset_inputs = to.channels / p.offset_groups;
  const unsigned channels = to.channels, pixels = p.y.size * p.x.size, width = piece;
  to.input = planes ? Strides{channels * pixels, width * pixels, width}
                    : Strides{channels * pixels, 1, channels};
  fits = to.channels <= kMostChannels;
}

int64_t Repacking::filter_elements() const {
  if (!planes) return int64_t{to.groups} * to.group_outputs * to.taps * to.group_inputs;
  const int64_t outputs = to.groups * round_up(to.group_outputs, 8 * warp_fragments(to));
  return outputs * warp_steps(to) * 4 * piece;
}

cudaError_t launch_repack(const Repacking& r, const ConvData& data, int batch, void* images,
                          void* filters, cudaStream_t stream) {
  const unsigned threads =
      batch * round_up(r.to.y.size * r.to.x.size, kStrip) * (r.to.channels / r.piece);
  const unsigned elements = filters ? r.filter_elements() : 0, blocks = ceil_div(threads, kThreads);
  return launch_kernel(
      RealTypes::kernel(r.to.type, Kernels{}), blocks + ceil_div(elements, kThreads), kThreads, 0,
      stream, Args{r, data.input, data.weight, images, filters, blocks, threads, elements});
}

}  // namespace trt_deform
