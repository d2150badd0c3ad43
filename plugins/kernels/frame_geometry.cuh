// What the frame kernel derives from a layout: the frame's place, its filter and its colours.
#pragma once

#include "frame.h"
#include "memory.cuh"

namespace trt_deform {

// Pillow's triangle filter along one axis. Coordinates are in units of 1 / (2 * length) of the
// frame's pixel, in which every centre and so every weight is a whole number.
struct Filter {
  int source;         // the frame's pixels
  int start, length;  // where they go in the output
  int reach;          // the triangle's half-width, and its height

  TD_INLINE bool covers(int output) const { return unsigned(output - start) < unsigned(length); }
  TD_INLINE int centre(int output) const { return (2 * (output - start) + 1) * source; }
  TD_INLINE int distance(int pixel, int centre) const { return (2 * pixel + 1) * length - centre; }
  TD_INLINE int weight(int pixel, int centre) const { return reach - abs(distance(pixel, centre)); }

  // The pixels whose weight is above zero.
  TD_INLINE int first(int centre) const {
    return unsigned(max(centre - reach + length, 0)) / (2 * length);
  }
  TD_INLINE int end(int centre) const {
    return min(int(unsigned(centre + reach + length - 1) / (2 * length)), source);
  }
  // The sum of those pixels' weights.
  TD_INLINE float total(int centre, int first, int end) const {
    float sum = 0;
#pragma unroll 1
    for (int pixel = first; pixel < end; ++pixel) sum += weight(pixel, centre);
    return sum;
  }
  TD_INLINE int most_taps() const { return ceil_div(unsigned(reach), length); }
};

TD_INLINE Filter filter_of(const FrameProblem& p, const FrameAxis& axis, unsigned own,
                           const FrameAxis& across, unsigned other) {
  int length = axis.fit;
  if (p.resize != Resize::kStretch) {
    const unsigned product = own * across.fit, whole = product / other;
    // A half goes to the even number, as in Python.
    const bool up = !axis.round_down && 2 * (product - whole * other) + whole % 2 > other;
    length = min(max(int(whole + up), 1), axis.fit);
  }
  const int start = p.resize == Resize::kLetterbox ? (axis.size - length) / 2 : 0;
  return {int(own), start, length, 2 * (p.antialias ? max(int(own), length) : length)};
}

TD_INLINE bool is_nv12(const FrameLayout& f) { return f.format >= int(PixelFormat::kNv12Bt601); }

// In the first plane.
TD_INLINE int samples_per_pixel(const FrameLayout& f) {
  return f.format <= int(PixelFormat::kBgr) ? 3 : f.format <= int(PixelFormat::kBgrx) ? 4 : 1;
}

// Whether the layout means something, and all of its pixels lie within so many words.
TD_INLINE bool lies_within(const FrameLayout& f, int words) {
  const auto has_plane = [&](int start, int rows) {
    const int bytes = is_nv12(f) ? round_up(f.width, 2) : f.width * samples_per_pixel(f);
    return start >= 0 && f.pitch >= bytes &&
           start + int64_t{f.pitch} * (rows - 1) + bytes <= int64_t{4} * words;
  };
  return f.height >= 1 && f.height <= kMaxFrameSide && f.width >= 1 && f.width <= kMaxFrameSide &&
         unsigned(f.format) <= unsigned(PixelFormat::kNv12Bt709Full) && has_plane(0, f.height) &&
         (!is_nv12(f) || has_plane(f.chroma, (f.height + 1) / 2));
}

// The factors of a pixel's three samples in red (0), green (1) or blue (2), and an offset.
TD_INLINE float4 colour_row(const FrameLayout& f, int colour) {
  const PixelFormat format = PixelFormat(f.format);
  if (!is_nv12(f)) {
    const bool reversed = format == PixelFormat::kBgr || format == PixelFormat::kBgrx;
    const int sample = format == PixelFormat::kGrey ? 0 : reversed ? 2 - colour : colour;
    return make_float4(sample == 0, sample == 1, sample == 2, 0);
  }
  const bool bt709 = format >= PixelFormat::kNv12Bt709;
  const bool full = format == PixelFormat::kNv12Bt601Full || format == PixelFormat::kNv12Bt709Full;
  const float red = bt709 ? 0.2126f : 0.299f, blue = bt709 ? 0.0722f : 0.114f;  // shares of luma
  const float per_green = bt709 ? 1 / 0.7152f : 1 / 0.587f;
  const float luma = full ? 1 : 255 / 219.f, chroma = full ? 2 : 2 * 255 / 224.f;
  const float u = chroma * (1 - blue) * (colour == 1 ? -blue * per_green : colour == 2);
  const float v = chroma * (1 - red) * (colour == 1 ? -red * per_green : colour == 0);
  return make_float4(luma, u, v, (full ? 0 : -16 * luma) - 128 * (u + v));
}

}  // namespace trt_deform
