// Aggregation from a window of the input that is held in shared memory.
//
// A group is often only 32 bytes wide, and L1 serves few such scattered pieces in a cycle, where
// shared memory serves four. A block takes a tile of output pixels and a 128-byte slab of channels.
// Four threads share a pixel, 32 bytes each. A sample that leaves the window reads global memory.
#pragma once

#include "deform_aggregate.h"
#include "gather.cuh"

namespace trt_deform {

constexpr int kSlabBytes = 128;
constexpr int kPieceBytes = 32;
constexpr int kPieces = kSlabBytes / kPieceBytes;

// Each tap's place (x, y) relative to the kernel's centre.
TD_INLINE void fill_taps(const AggregateProblem& p, float2* taps) {
  for (int k = threadIdx.x; k < p.taps; k += blockDim.x) {
    const int tap = k + (p.remove_center && k >= p.taps / 2);
    taps[k] = make_float2(p.offset_scale * (tap / p.y.kernel * p.x.dilation - p.x.half_extent()),
                          p.offset_scale * (tap % p.y.kernel * p.y.dilation - p.y.half_extent()));
  }
}

struct WindowAxis {
  int tile, tiles, halo, extent;
};

struct WindowArgs {
  AggregateProblem p;
  AggregateData data;
  WindowAxis y, x;
  int offset_bytes, row_bytes;  // of a pixel's staging row: its offsets, and those with its weights
};

// Copies `count` elements from tensor[first] in aligned 16-byte chunks, shared among a pixel's
// threads, and returns where the first one lands. Loading them one by one would cost more L1
// cycles than the sampling does.
template <class O>
TD_INLINE const O* stage(char* row, const void* tensor, unsigned first, int count) {
  const unsigned skipped = first % (16 / sizeof(O));
  const char* from = reinterpret_cast<const char*>(static_cast<const O*>(tensor) + (first - skipped));
  const int bytes = (skipped + count) * sizeof(O);
  for (int at = threadIdx.x % kPieces * 16; at < bytes; at += kPieces * 16) {
    copy16(row + at, from + at, min(16, bytes - at));
  }
  return reinterpret_cast<const O*>(row) + skipped;
}

template <class T, class O>
__global__ void TD_GATHER_BOUNDS deform_aggregate_window_kernel(const WindowArgs a) {
  constexpr int kVector = 16 / sizeof(T), kSlab = kSlabBytes / sizeof(T);
  const AggregateProblem& p = a.p;
  extern __shared__ uint4 shared[];
  char* window = reinterpret_cast<char*>(shared);
  char* rows = window + a.y.extent * a.x.extent * kSlabBytes;
  float2* taps = reinterpret_cast<float2*>(rows + blockDim.x / kPieces * a.row_bytes);

  const int channels = p.groups * p.group_size, slab = blockIdx.y * kSlab;
  const int tile_y = blockIdx.x / a.x.tiles * a.y.tile, tile_x = blockIdx.x % a.x.tiles * a.x.tile;
  const int top = max(min(p.y.centre(tile_y) - a.y.halo, p.y.size - a.y.extent), 0);
  const int left = max(min(p.x.centre(tile_x) - a.x.halo, p.x.size - a.x.extent), 0);
  const T* image = static_cast<const T*>(a.data.input) + blockIdx.z * p.y.size * p.x.size * channels;

  const int chunk = threadIdx.x % 8;
  if (slab + chunk * kVector < channels) {
    const T* from = image + ((top * p.x.size + left) * channels + slab + chunk * kVector);
    const float per_row = __fdividef(1.f, a.x.extent);
    for (int i = threadIdx.x / 8; i < a.y.extent * a.x.extent; i += blockDim.x / 8) {
      const int y = (i + 0.5f) * per_row;
      copy16(window + i * kSlabBytes + chunk * 16, from + (i + y * (p.x.size - a.x.extent)) * channels);
    }
  }
  fill_taps(p, taps);

  // Neighbouring pixels read the halves of their pieces in opposite orders: no bank conflicts.
  const int slot = threadIdx.x / kPieces, swap = slot % 2;
  const int wanted = slab + threadIdx.x % kPieces * 2 * kVector;
  const int channel = min(wanted, channels - 2 * kVector);
  const int first_group = slab / p.group_size, group = channel / p.group_size - first_group;
  const int groups = (min(slab + kSlab, channels) - 1) / p.group_size - first_group + 1;
  const int height = min(a.y.tile, p.y.out_size - tile_y), width = min(a.x.tile, p.x.out_size - tile_x);
  const unsigned piece = (channel - slab) * sizeof(T) + swap * 16;
  const int down = a.x.extent * kSlabBytes;

  for (int pass = 0; pass < height * width; pass += blockDim.x / kPieces) {
    const bool busy = pass + slot < height * width;
    const int y = (pass + slot + 0.5f) * __fdividef(1.f, width);
    const int oy = tile_y + y, ox = tile_x + pass + slot - y * width;
    const unsigned pixel = (blockIdx.z * p.y.out_size + oy) * p.x.out_size + ox;
    const O *offsets = nullptr, *weights = nullptr;
    if (busy) {
      char* row = rows + slot * a.row_bytes;
      const int each = (p.packed ? 3 : 2) * p.taps;
      offsets = stage<O>(row, a.data.offset, pixel * p.offset_row + first_group * each, groups * each) +
                group * each;
      weights = p.packed ? offsets + 2 * p.taps
                         : stage<O>(row + a.offset_bytes, a.data.mask,
                                    (pixel * p.groups + first_group) * p.taps, groups * p.taps) +
                               group * p.taps;
    }
    finish_copies();
    if (pass == 0) __syncthreads();
    __syncwarp();

    if (busy && wanted < channels) {
      float largest = -CUDART_INF_F, total = 0.f;
      if (p.softmax) {
        for (int k = 0; k < p.taps; ++k) largest = fmaxf(largest, to_float(weights[k]));
      }
      const float centre_y = p.y.centre(oy), centre_x = p.x.centre(ox);
      float sums[2][kVector] = {};
#pragma unroll 1
      for (int k = 0; k < p.taps; ++k) {
        const float2 tap = taps[k];
        const Span sx = span_at_pixel(centre_x, fmaf(p.offset_scale, to_float(offsets[2 * k]), tap.x), p.x.size);
        const Span sy = span_at_pixel(centre_y, fmaf(p.offset_scale, to_float(offsets[2 * k + 1]), tap.y), p.y.size);
        float weight = to_float(weights[k]);
        if (p.softmax) total += weight = __expf(weight - largest);
        const auto w = BlendWeights<T>::of(sy, sx, weight);

        const unsigned wy = sy.first - top, wx = sx.first - left;
        const bool held = wy < a.y.extent - 1 && wx < a.x.extent - 1;
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          uint4 corners[4];
          if (held) {
            const char* at = window + ((wy * a.x.extent + wx) * kSlabBytes + (piece ^ h * 16));
            corners[0] = *reinterpret_cast<const uint4*>(at);
            corners[1] = *reinterpret_cast<const uint4*>(at + kSlabBytes);
            corners[2] = *reinterpret_cast<const uint4*>(at + down);
            corners[3] = *reinterpret_cast<const uint4*>(at + down + kSlabBytes);
          } else {
            load_window(corners, image,
                        (sy.first * p.x.size + sx.first) * channels + channel + (h ^ swap) * kVector,
                        channels, p.x.size * channels);
          }
          add_sample(sums[h], w, corners);
        }
      }
      const float scale = p.softmax ? __fdividef(1.f, total) : 1.f;
#pragma unroll
      for (int h = 0; h < 2; ++h) {
#pragma unroll
        for (float& sum : sums[h]) sum *= scale;
        store16(static_cast<T*>(a.data.output) + (pixel * channels + channel + (h ^ swap) * kVector), sums[h]);
      }
    }
    __syncwarp();
  }
}

}  // namespace trt_deform
