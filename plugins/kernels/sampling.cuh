// Bilinear sampling, for every operator.
//
//              x.first   x.first + 1
//   y.first       c[0] ------- c[1]    y.near      c[0] is the origin. The others lie `right`
//                  |    *       |                  and `down` elements from it.
//   y.first + 1   c[2] ------- c[3]    y.far
//                x.near       x.far
//
// A sample's four corners are moved inside the map, and each is weighted by the tent function of
// its distance from the sample. Corners that the sample does not touch get zero, so no load needs
// a bounds test, and far, infinite and NaN coordinates need no case of their own.
#pragma once

#include "memory.cuh"

namespace trt_deform {

// One axis of a sample's corners: the first pixel, and the weights of that pixel and the next.
struct Span {
  int first;
  float near, far;
};

TD_INLINE Span make_span(int first, float distance, float size) {
  const float far = __saturatef(1.f - fabsf(distance - 1.f));  // saturating turns NaN into zero
  return {first, __saturatef(1.f - fabsf(distance)), size > 1.f ? far : 0.f};
}

// At pixel + offset. The whole numbers cancel before the offset is added, which keeps its digits
// on large maps.
TD_INLINE Span span_at_pixel(float pixel, float offset, float size) {
  // Around this number floats are whole, so a sum that is rounded down is a floor, and its bits
  // count pixels. Both are cheaper than converting.
  constexpr float kOrigin = (1 << 23) + (1 << 21);
  const float from = pixel + kOrigin;
  const float start = fmaxf(fminf(__fadd_rd(from, offset), size + (kOrigin - 2.f)), kOrigin);
  return make_span(__float_as_int(start) - __float_as_int(kOrigin), (from - start) + offset, size);
}

// At fraction * size - 0.5 + offset, with the same care.
TD_INLINE Span span_at_fraction(float fraction, float offset, float size) {
  const float start = fmaxf(fminf(floorf(fmaf(fraction, size, offset - 0.5f)), size - 2.f), 0.f);
  return make_span(start, fmaf(fraction, size, -0.5f - start) + offset, size);
}

// The weights of the top left, top right, bottom left and bottom right pixels.
template <class T>
struct Weights;

template <>
struct alignas(16) Weights<float> {
  float w[4];

  static TD_INLINE Weights of(const Span& y, const Span& x, float scale) {
    const float top = y.near * scale, bottom = y.far * scale;
    return {{top * x.near, top * x.far, bottom * x.near, bottom * x.far}};
  }
  TD_INLINE Weights from_lane(int lane, int width) const {
    Weights other;
#pragma unroll
    for (int i = 0; i < 4; ++i) other.w[i] = __shfl_sync(kWholeWarp, w[i], lane, width);
    return other;
  }
  TD_INLINE unsigned blend(unsigned a, unsigned b, unsigned c, unsigned d) const {
    return __float_as_uint(w[0] * __uint_as_float(a) + w[1] * __uint_as_float(b) +
                           w[2] * __uint_as_float(c) + w[3] * __uint_as_float(d));
  }
};

template <>
struct alignas(8) Weights<__half> {
  unsigned top, bottom;

  static TD_INLINE Weights of(const Span& y, const Span& x, float scale) {
    const Weights<float> exact = Weights<float>::of(y, x, scale);
    return {pack_halves(exact.w[0], exact.w[1]), pack_halves(exact.w[2], exact.w[3])};
  }
  TD_INLINE Weights from_lane(int lane, int width) const {
    return {__shfl_sync(kWholeWarp, top, lane, width),
            __shfl_sync(kWholeWarp, bottom, lane, width)};
  }
  TD_INLINE unsigned blend(unsigned a, unsigned b, unsigned c, unsigned d) const {
    return finish(__hmul2(__low2half2(as_half2(top)), as_half2(a)), b, c, d);
  }
  // The same, added to `sum`.
  TD_INLINE unsigned blend(unsigned a, unsigned b, unsigned c, unsigned d, unsigned sum) const {
    return finish(__hfma2(__low2half2(as_half2(top)), as_half2(a), as_half2(sum)), b, c, d);
  }
  TD_INLINE unsigned finish(__half2 sum, unsigned b, unsigned c, unsigned d) const {
    sum = __hfma2(__high2half2(as_half2(top)), as_half2(b), sum);
    sum = __hfma2(__low2half2(as_half2(bottom)), as_half2(c), sum);
    return as_bits(__hfma2(__high2half2(as_half2(bottom)), as_half2(d), sum));
  }
};

// The sample of 16 bytes of channels, in the data's own type.
template <class T>
TD_INLINE uint4 blend(const Weights<T>& w, const uint4 (&c)[4]) {
  return make_uint4(
      w.blend(c[0].x, c[1].x, c[2].x, c[3].x), w.blend(c[0].y, c[1].y, c[2].y, c[3].y),
      w.blend(c[0].z, c[1].z, c[2].z, c[3].z), w.blend(c[0].w, c[1].w, c[2].w, c[3].w));
}

TD_INLINE uint4 blend(const Weights<__half>& w, const uint4 (&c)[4], uint4 sum) {
  return make_uint4(w.blend(c[0].x, c[1].x, c[2].x, c[3].x, sum.x),
                    w.blend(c[0].y, c[1].y, c[2].y, c[3].y, sum.y),
                    w.blend(c[0].z, c[1].z, c[2].z, c[3].z, sum.z),
                    w.blend(c[0].w, c[1].w, c[2].w, c[3].w, sum.w));
}

// Adds to each sum a pair of signed bytes, times the two unsigned halves of `weights`.
TD_INLINE void add_pairs(int& first, int& second, unsigned weights, unsigned pairs) {
#if TD_ARCH >= 61
  asm("dp2a.lo.u32.s32 %0, %1, %2, %0;" : "+r"(first) : "r"(weights), "r"(pairs));
  asm("dp2a.hi.u32.s32 %0, %1, %2, %0;" : "+r"(second) : "r"(weights), "r"(pairs));
#else
  const int left = weights & 0xffff, right = weights >> 16;
  first += left * int8_t(pairs) + right * int8_t(pairs >> 8);
  second += left * int8_t(pairs >> 16) + right * int8_t(pairs >> 24);
#endif
}

// The first two or the last two channels of a word of each pixel, as such pairs.
TD_INLINE unsigned first_pairs(unsigned left, unsigned right) {
  return __byte_perm(left, right, 0x5140);
}
TD_INLINE unsigned last_pairs(unsigned left, unsigned right) {
  return __byte_perm(left, right, 0x7362);
}

// In 65,536ths, of a scale between 0 and 1.
template <>
struct alignas(8) Weights<int8_t> {
  unsigned top, bottom;

  static TD_INLINE Weights of(const Span& y, const Span& x, float scale) {
    const Weights<float> exact = Weights<float>::of(y, x, __saturatef(scale) * 65536.f);
    const auto pack = [](float left, float right) {
      return min(__float2uint_rn(left), 65535u) | min(__float2uint_rn(right), 65535u) << 16;
    };
    return {pack(exact.w[0], exact.w[1]), pack(exact.w[2], exact.w[3])};
  }
  TD_INLINE Weights from_lane(int lane, int width) const {
    return {__shfl_sync(kWholeWarp, top, lane, width),
            __shfl_sync(kWholeWarp, bottom, lane, width)};
  }
  // `upper` and `lower` hold two channels, each as a pair of its left and its right pixel.
  TD_INLINE void add(int& first, int& second, unsigned upper, unsigned lower) const {
    add_pairs(first, second, top, upper), add_pairs(first, second, bottom, lower);
  }
  // The same, rounded into the low two bytes.
  TD_INLINE unsigned blend(unsigned upper, unsigned lower) const {
    int first = 32768, second = 32768;
    add(first, second, upper, lower);
    return __byte_perm(first, second, 0x62);
  }
};

TD_INLINE void add_scaled(float (&sum)[4], float scale, uint4 v) {
  const unsigned words[] = {v.x, v.y, v.z, v.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) sum[i] += scale * __uint_as_float(words[i]);
}

TD_INLINE void add_scaled(float (&sum)[8], float scale, uint4 v) {
  const unsigned words[] = {v.x, v.y, v.z, v.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    sum[2 * i] += scale * __low2float(as_half2(words[i]));
    sum[2 * i + 1] += scale * __high2float(as_half2(words[i]));
  }
}

template <int kCount>
TD_INLINE void add_sample(float (&sum)[kCount], const Weights<float>& w, const uint4 (&c)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) add_scaled(sum, w.w[i], c[i]);
}

TD_INLINE void add_sample(float (&sum)[8], const Weights<__half>& w, const uint4 (&c)[4]) {
  add_scaled(sum, 1.f, blend(w, c));
}

TD_INLINE void add_sample(int (&sum)[16], const Weights<int8_t>& w, const uint4 (&c)[4]) {
  const auto add = [&](int i, unsigned a, unsigned b, unsigned c, unsigned d) {
    w.add(sum[i], sum[i + 1], first_pairs(a, b), first_pairs(c, d));
    w.add(sum[i + 2], sum[i + 3], last_pairs(a, b), last_pairs(c, d));
  };
  add(0, c[0].x, c[1].x, c[2].x, c[3].x), add(4, c[0].y, c[1].y, c[2].y, c[3].y);
  add(8, c[0].z, c[1].z, c[2].z, c[3].z), add(12, c[0].w, c[1].w, c[2].w, c[3].w);
}

// The corners whose origin is base[index]. `right` and `down` are in elements.
template <class T>
TD_INLINE void load_corners(uint4 (&c)[4], const T* base, unsigned index, unsigned right,
                            unsigned down) {
  const T *top = base + index, *bottom = top + down;
  c[0] = load16(top);
  c[1] = load16(top + right);
  c[2] = load16(bottom);
  c[3] = load16(bottom + right);
}

// A sample's corners for 16 bytes of channels, between their loads and their blending.
template <class T>
struct Corners {
  static constexpr int kChannels = 16 / sizeof(T);
  uint4 c[4];

  TD_INLINE void load(const void* map, unsigned index, unsigned right, unsigned down) {
    load_corners(c, static_cast<const T*>(map), index, right, down);
  }
  TD_INLINE void blend_into(T* to, const Weights<T>& w) const {
    *reinterpret_cast<uint4*>(to) = blend(w, c);
  }
};

// Of a paired map, whose elements are two bytes: see deform_conv_int8.cu.
template <>
struct Corners<int8_t> {
  static constexpr int kChannels = 8;
  uint4 upper, lower;

  TD_INLINE void load(const void* map, unsigned index, unsigned, unsigned down) {
    const uint16_t* top = static_cast<const uint16_t*>(map) + index;
    upper = load16(top), lower = load16(top + down);
  }
  TD_INLINE void blend_into(int8_t* to, const Weights<int8_t>& w) const {
    *reinterpret_cast<uint2*>(to) =
        make_uint2(__byte_perm(w.blend(upper.x, lower.x), w.blend(upper.y, lower.y), 0x5410),
                   __byte_perm(w.blend(upper.z, lower.z), w.blend(upper.w, lower.w), 0x5410));
  }
};

template <class T>
TD_INLINE float sample_one(const Weights<float>& w, const T* base, unsigned index, unsigned right,
                           unsigned down) {
  return w.w[0] * to_float(base[index]) + w.w[1] * to_float(base[index + right]) +
         w.w[2] * to_float(base[index + down]) + w.w[3] * to_float(base[index + down + right]);
}

// The i-th pixel of a map that is walked in strips of 8 rows, column by column. Any run of pixels
// is then a compact patch, whose samples share cache lines, and no map size needs padding.
TD_INLINE int2 strip_order(unsigned i, unsigned height, unsigned width) {
  const unsigned top = i / (8 * width) * 8, rest = i - top * width, rows = min(8u, height - top);
  return make_int2(rest / rows, top + rest % rows);
}

// The same strips, in patches of 8 columns that are each walked row by row. Neighbours are then
// neighbours in a planar map too.
TD_INLINE int2 patch_order(unsigned i, unsigned height, unsigned width) {
  const unsigned top = i / (8 * width) * 8, rows = min(8u, height - top);
  const unsigned left = (i - top * width) / (8 * rows) * 8, columns = min(8u, width - left);
  const unsigned rest = i - top * width - left * rows;
  return make_int2(left + rest % columns, top + rest / columns);
}

}  // namespace trt_deform
