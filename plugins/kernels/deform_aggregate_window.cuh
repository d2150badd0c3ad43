// Aggregation from a window of the input that is held in shared memory.
//
// A group is often only 32 bytes wide, and L1 serves few such scattered pieces in a cycle, where
// shared memory serves four. A block takes a tile of output pixels and a 128-byte slab of channels.
//
//   the input map                            one pixel's slab
//   +------------------------------+         +---------+---------+---------+---------+
//   |   window, in shared memory   |         | piece 0 | piece 1 | piece 2 | piece 3 |
//   |   +------------------+       |         +---------+---------+---------+---------+
//   |   |       halo       |       |         a thread each: 32 bytes, or two vectors
//   |   |   +----------+   |   x   |
//   |   | o | the tile |   |       |         shared memory
//   |   |   +----------+   |       |         +------+--------+-------------------------+
//   |   +------------------+       |         | taps | window | a staging row per pixel |
//   +------------------------------+         +------+--------+-------------------------+
//
// The block copies the window once, and takes its tile in passes of threads / 4 pixels. A pass
// stages its pixels' offsets and weights, sums the samples inside the window (o), and then those
// that left it (x), from global memory.
//
// Groups that are no whole pieces are padded to such in the window, and copied by half vectors.
// The padding is never written there, and its sums are never stored.
//
// Issue slots limit the kernel, and converting each FP16 sample and adding it in FP32 takes a
// quarter of them. So DCNv4 has a form "by threes", which first sums three taps in FP16.
#pragma once

#include <type_traits>

#include "deform_aggregate.h"
#include "gather.cuh"

namespace trt_deform {

constexpr int kSlabBytes = 128;
constexpr int kSlabVectors = kSlabBytes / 16;
constexpr int kPieceBytes = 32;
constexpr int kPieces = kSlabBytes / kPieceBytes;
constexpr int kMostWindowTaps = 32;  // one bit each

// Before Orin the kernel needs more than 64 registers, and there is little shared memory anyway.
// On Thor it needs a few more too: 896 threads leave it 72.
TD_HOST_DEVICE constexpr int window_threads(int arch) {
  return arch >= 100 ? 896 : arch >= 80 ? 1024 : 256;
}
TD_HOST_DEVICE constexpr int window_resident(int arch) { return arch >= 80 ? 1 : 2; }

// The k-th tap's number in the whole kernel, which is counted column by column.
TD_INLINE int tap_number(const AggregateProblem& p, int k) {
  return k + (p.remove_center && k >= p.taps / 2);
}

// A tap's place (x, y) relative to the kernel's centre.
TD_INLINE float2 tap_place(const AggregateProblem& p, int column, int row) {
  return make_float2(p.offset_scale * (column * p.x.dilation - p.x.half_extent()),
                     p.offset_scale * (row * p.y.dilation - p.y.half_extent()));
}

TD_INLINE void fill_taps(const AggregateProblem& p, float2* taps) {
  for (int k = threadIdx.x; k < p.taps; k += blockDim.x) {
    const int tap = tap_number(p, k);
    taps[k] = tap_place(p, tap / p.y.kernel, tap % p.y.kernel);
  }
}

struct WindowAxis {
  int tile, tiles;   // a tile's side in output pixels, and how many cover the output
  int halo, extent;  // in input pixels: the window's border around a tile, and its whole side
};

struct WindowArgs {
  AggregateProblem p;
  AggregateData data;
  WindowAxis y, x;
  Divisor tiles_across, group_size;  // the latter with its padding
  int offset_bytes, row_bytes;  // of a pixel's staging row: its offsets, and those with its weights
};

// Exact for a below 2^20, and far cheaper than an integer division.
TD_INLINE int small_quotient(int a, int b) { return __fdividef(a + 0.5f, b); }

// T is the type of the data, and O that of the offsets and weights. Channels count padding too.
template <class T, class O, bool kPadded, bool kByThrees>
class Window {
 public:
  TD_INLINE Window(const WindowArgs& args, uint4* shared) : a_(args), p_(args.p), shared_(shared) {
    top_ = max(min(p_.y.centre(tile_y()) - a_.y.halo, p_.y.size - a_.y.extent), 0);
    left_ = max(min(p_.x.centre(tile_x()) - a_.x.halo, p_.x.size - a_.x.extent), 0);
  }

  TD_INLINE void run() const {
    copy_window();
    fill_taps(p_, taps());
    const int height = min(a_.y.tile, p_.y.out_size - tile_y());
    const int width = min(a_.x.tile, p_.x.out_size - tile_x());
#pragma unroll 1
    for (int pass = 0; pass < height * width; pass += blockDim.x / kPieces) {
      const unsigned thread = fresh_thread_index();
      const int i = pass + thread / kPieces, y = small_quotient(i, width);
      Piece piece{tile_y() + y, tile_x() + i - y * width,
                  int(slab() + thread % kPieces * 2 * kVector), int(thread / kPieces % 2)};
      if (y < height) stage_inputs(thread, piece);
      finish_copies();
      if (pass == 0) __syncthreads();
      __syncwarp();
      if (y < height && piece.channel < channels()) sum(piece);
      __syncwarp();
    }
  }

 private:
  static constexpr int kVector = 16 / sizeof(T), kSlab = kSlabBytes / sizeof(T);

  // One thread's 32 bytes of one output pixel.
  struct Piece {
    int oy, ox, channel;
    int swap;  // neighbouring pixels read their halves in opposite orders: no bank conflicts
    const O *offsets, *weights;
  };

  TD_INLINE int channels() const { return kPadded ? p_.groups * a_.group_size.value : p_.channels; }
  // The tensors' own channel, and how many of its group's are left from there.
  TD_INLINE int2 unpadded(int channel) const {
    const int group = a_.group_size.quotient(channel),
              within = channel - group * a_.group_size.value;
    return make_int2(group * p_.group_size + within, p_.group_size - within);
  }

  // The grid is (tiles, slabs, images).
  TD_INLINE int slab() const { return blockIdx.y * kSlab; }
  TD_INLINE int tile_y() const { return a_.tiles_across.quotient(blockIdx.x) * a_.y.tile; }
  TD_INLINE int tile_x() const {
    return (blockIdx.x - a_.tiles_across.quotient(blockIdx.x) * a_.x.tiles) * a_.x.tile;
  }
  TD_INLINE unsigned pixel(const Piece& piece) const {
    return (blockIdx.z * p_.y.out_size + piece.oy) * p_.x.out_size + piece.ox;
  }
  TD_INLINE const T* input_at(int y, int x, int channel) const {
    return static_cast<const T*>(a_.data.input) +
           (((blockIdx.z * p_.y.size + y) * p_.x.size + x) * p_.channels + channel);
  }

  // Shared memory holds the taps, the window, and a staging row for each pixel of a pass.
  TD_INLINE float2* taps() const { return reinterpret_cast<float2*>(shared_); }
  TD_INLINE uint4* window() const { return reinterpret_cast<uint4*>(taps() + kMostWindowTaps); }
  TD_INLINE char* rows() const {
    return reinterpret_cast<char*>(window() + a_.y.extent * a_.x.extent * kSlabVectors);
  }

  TD_INLINE void copy_padded_window() const {
    constexpr int kHalves = 2 * kSlabVectors;
    const int channel = slab() + threadIdx.x % kHalves * (kVector / 2);
    const int2 own = unpadded(channel);
    if (channel >= channels() || own.y <= 0) return;
    for (int i = threadIdx.x; i < a_.y.extent * a_.x.extent * kHalves; i += blockDim.x) {
      const int at = unsigned(i) / kHalves, y = small_quotient(at, a_.x.extent);
      copy8(reinterpret_cast<uint2*>(window()) + i,
            input_at(top_ + y, left_ + at - y * a_.x.extent, own.x));
    }
  }

  // The corners of the vector at channel first + more, from global memory.
  TD_INLINE void load_missed(uint4 (&corners)[4], int y, int x, int first, int more) const {
    const unsigned right = p_.channels, down = p_.x.size * p_.channels;
    if (!kPadded) return load_corners(corners, input_at(y, x, first), more, right, down);
    const int2 own = unpadded(first + more);
    const T* origin = input_at(y, x, own.y > 0 ? own.x : 0);
    const int second = own.y > kVector / 2 ? kVector / 2 : 0;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const T* corner = origin + (c / 2 * down + c % 2 * right);
      const uint2 low = load8(corner), high = load8(corner + second);
      corners[c] = make_uint4(low.x, low.y, high.x, high.y);
    }
  }

  TD_INLINE void store(const Piece& piece, int more, const float* sums) const {
    T* output = static_cast<T*>(a_.data.output);
    const unsigned start = pixel(piece) * p_.channels;
    if (!kPadded) return store16(output + (start + piece.channel) + more, sums);
    const int2 own = unpadded(piece.channel + more);
    if (own.y > 0) store8(output + (start + own.x), sums);
    if (own.y > kVector / 2) store8(output + (start + own.x) + kVector / 2, sums + kVector / 2);
  }

  TD_INLINE void copy_rows(int channel) const {
    for (int i = threadIdx.x; i < a_.y.extent * a_.x.extent * kSlabVectors; i += blockDim.x) {
      const int at = unsigned(i) / kSlabVectors, y = small_quotient(at, a_.x.extent);
      copy16(window() + i, input_at(top_ + y, left_ + at - y * a_.x.extent, channel));
    }
  }

  // A thread stays in its column, so that each copy's addresses are the last one's and a step.
  TD_INLINE void copy_columns(int channel) const {
    const int slots = blockDim.x / kSlabVectors, across = min(slots, a_.x.extent);
    const int slot = threadIdx.x / kSlabVectors, first = small_quotient(slot, across);
    const int down = small_quotient(slots, across);
    if (first >= down) return;
#pragma unroll 1
    for (int x = slot - first * across; x < a_.x.extent; x += across) {
      const T* from = input_at(top_ + first, left_ + x, channel);
      uint4* to = window() + (first * a_.x.extent + x) * kSlabVectors + threadIdx.x % kSlabVectors;
#pragma unroll 1
      for (int y = first; y < a_.y.extent; y += down) {
        copy16(to, from);
        from += unsigned(down) * p_.x.size * p_.channels, to += down * a_.x.extent * kSlabVectors;
      }
    }
  }

  TD_INLINE void copy_window() const {
    if (kPadded) return copy_padded_window();
    const int channel = slab() + threadIdx.x % kSlabVectors * kVector;
    if (channel >= p_.channels) return;
    kByThrees ? copy_columns(channel) : copy_rows(channel);
  }

  // Copies `count` elements from tensor[first] in aligned vectors, shared among a pixel's
  // threads, and returns where the first one lands. Loading them one by one would cost more L1
  // cycles than the sampling does.
  TD_INLINE const O* stage(unsigned thread, char* row, const void* tensor, unsigned pitch,
                           unsigned first, int count) const {
    const unsigned skipped = first % (16 / sizeof(O));
    const char* from =
        reinterpret_cast<const char*>(static_cast<const O*>(tensor) + (first - skipped));
    const int bytes = (skipped + count) * sizeof(O);
    // The last vector may reach past the end of the tensor, whose pixels have `pitch` elements.
    if (first + count + 16 / sizeof(O) > p_.batch * p_.y.out_size * p_.x.out_size * pitch) {
#pragma unroll 1
      for (int i = skipped + thread % kPieces; i < skipped + count; i += kPieces)
        reinterpret_cast<O*>(row)[i] = reinterpret_cast<const O*>(from)[i];
      return reinterpret_cast<const O*>(row) + skipped;
    }
#pragma unroll 1
    for (int at = thread % kPieces * 16; at < bytes; at += kPieces * 16) {
      copy16(row + at, from + at);
    }
    return reinterpret_cast<const O*>(row) + skipped;
  }

  TD_INLINE void stage_inputs(unsigned thread, Piece& piece) const {
    const int first = a_.group_size.quotient(slab());
    const int groups = a_.group_size.quotient(min(slab() + kSlab, channels()) - 1) - first + 1;
    const int own = a_.group_size.quotient(piece.channel) - first;
    const int each = (p_.packed ? 3 : 2) * p_.taps;
    char* row = rows() + thread / kPieces * a_.row_bytes;
    piece.offsets = stage(thread, row, a_.data.offset, p_.offset_row,
                          pixel(piece) * p_.offset_row + first * each, groups * each) +
                    own * each;
    piece.weights = p_.packed
                        ? piece.offsets + 2 * p_.taps
                        : stage(thread, row + a_.offset_bytes, a_.data.mask, p_.groups * p_.taps,
                                (pixel(piece) * p_.groups + first) * p_.taps, groups * p_.taps) +
                              own * p_.taps;
  }

  // visit(k, use) calls use(h, weights, corners) for both vectors of tap k's sample.
  template <class Visit>
  TD_INLINE void sum_taps(float (&sums)[2][kVector], Visit visit, std::false_type) const {
#pragma unroll 1
    for (int k = 0; k < p_.taps; ++k)
      visit(k, [&](int h, const Weights<T>& w, const uint4(&c)[4]) { add_sample(sums[h], w, c); });
  }

  template <class Visit>
  TD_INLINE void sum_taps(float (&sums)[2][kVector], Visit visit, std::true_type) const {
#pragma unroll 1
    for (int k = 0; k < p_.taps; k += 3) {
      uint4 three[2];
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        visit(k + i, [&](int h, const Weights<T>& w, const uint4(&c)[4]) {
          three[h] = i ? blend(w, c, three[h]) : blend(w, c);
        });
      }
      add_scaled(sums[0], 1.f, three[0]), add_scaled(sums[1], 1.f, three[1]);
    }
  }

  TD_INLINE void sum(const Piece& piece) const {
    const bool softmax = !kByThrees && p_.softmax;
    float largest = -CUDART_INF_F, total = 0.f;
#pragma unroll 1
    for (int k = 0; softmax && k < p_.taps; ++k)
      largest = fmaxf(largest, to_float(piece.weights[k]));

    const float centre_y = p_.y.centre(piece.oy), centre_x = p_.x.centre(piece.ox);
    Span y, x;
    const auto locate = [&](int k) {
      const auto span = [&](float centre, O offset, float tap, int size) {
        // No map here is smaller. Saying so spares each sample the case of a single pixel.
        return span_at_pixel(centre, fmaf(p_.offset_scale, to_float(offset), tap),
                             kByThrees ? max(size, 2) : size);
      };
      x = span(centre_x, piece.offsets[2 * k], taps()[k].x, p_.x.size);
      y = span(centre_y, piece.offsets[2 * k + 1], taps()[k].y, p_.y.size);
      const float weight = to_float(piece.weights[k]);
      return softmax ? __expf(weight - largest) : weight;
    };

    float sums[2][kVector] = {};
    const unsigned vector = unsigned(piece.channel) % kSlab / kVector + piece.swap;
    unsigned missed = 0;  // the taps that left the window
    const auto visit = [&](int k, auto use) {
      const float weight = locate(k);
      total += weight;
      const unsigned row = y.first - top_, column = x.first - left_;
      const bool held = row < a_.y.extent - 1 && column < a_.x.extent - 1;
      if (!held) missed |= 1u << k;
      const auto w = Weights<T>::of(y, x, held ? weight : 0.f);
      const unsigned at = (held ? row * a_.x.extent + column : 0) * kSlabVectors + vector;
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const uint4 *upper = window() + (at ^ h), *lower = upper + a_.x.extent * kSlabVectors;
        const uint4 corners[] = {upper[0], upper[kSlabVectors], lower[0], lower[kSlabVectors]};
        use(h, w, corners);
      }
    };
    sum_taps(sums, visit, std::integral_constant<bool, kByThrees>{});
#pragma unroll 1
    for (; missed; missed &= missed - 1) {
      const float weight = locate(__ffs(missed) - 1);
      const auto w = Weights<T>::of(y, x, weight);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        uint4 corners[4];
        load_missed(corners, y.first, x.first, piece.channel, (h ^ piece.swap) * kVector);
        add_sample(sums[h], w, corners);
      }
    }

    const float scale = softmax ? __fdividef(1.f, total) : 1.f;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
      for (float& part : sums[h]) part *= scale;
      store(piece, (h ^ piece.swap) * kVector, sums[h]);
    }
  }

  const WindowArgs& a_;
  const AggregateProblem& p_;
  uint4* shared_;
  int top_, left_;  // the window's corner in the input
};

template <class T, class O, bool kPadded, bool kByThrees = false>
__global__ void __launch_bounds__(window_threads(TD_ARCH), window_resident(TD_ARCH))
    deform_aggregate_window_kernel(const WindowArgs args) {
  extern __shared__ uint4 shared[];
  Window<T, O, kPadded, kByThrees>(args, shared).run();
}

}  // namespace trt_deform
