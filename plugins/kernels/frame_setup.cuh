// What a block of the frame kernel works out once: its part of the frame, and its rows' taps.
#pragma once

#include "frame_geometry.cuh"

namespace trt_deform {
namespace {

constexpr int kBand = 8;             // rows, which share a block's setup
constexpr int kMostTabledTaps = 32;  // shrinks 16 times; more weights would need more bits
constexpr int kWeightSum = 65535;    // of a row's vertical weights, which dp2a takes in 16 bits
constexpr int kVectorBytes = 8;      // with 16, the stores to shared memory would conflict 4 ways

struct Args {
  FrameProblem p;
  FrameData data;
  int capacity;  // words of shared memory for the vertical pass's results
};

// Four taps of an output row.
struct alignas(16) Taps {
  unsigned rows[4];     // where each starts in the frame
  unsigned weights[2];  // 16 bits each
};

struct Plane {
  unsigned start;  // in the frame
  int pairs;       // of taps that each output row has in the table
  Taps taps[kBand][kMostTabledTaps / 4];
};

// How the vertical pass goes. kUsual is kAligned with over two taps, and rows of a single piece.
enum class Way { kUsual, kAligned, kUnaligned, kNoTable };

// What is read from here after a barrier holds no register during the vertical pass.
struct alignas(16) Setup {
  float4 colours[3];  // the offsets are over 255
  FrameLayout layout;
  Filter y, x;
  int first, end;         // the frame's columns that the block reads
  int left;               // the block's first column of the output
  int step, most_pixels;  // a pixel's samples in the first plane, and a piece's pixels
  Way way;
  Plane planes[2];
};

// The taps of one output row. A row of NV12's chroma has the weights of two rows of pixels.
TD_INLINE void tabulate(Taps* taps, int output, const Filter& y, int halved, int pairs,
                        unsigned start, unsigned pitch) {
  const bool covered = y.covers(output);
  const int centre = y.centre(covered ? output : y.start), first = y.first(centre);
  const int end = covered ? y.end(centre) : first, last_row = (y.source - 1) >> halved;
#pragma unroll 1
  for (int tap = 0; tap < 2 * pairs; tap += 4) {
    Taps& own = taps[tap / 4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      own.rows[i] = start + min((first >> halved) + tap + i, last_row) * pitch;
    own.weights[0] = own.weights[1] = 0;
  }
  int total = 0, sum = 0, given = 0;
#pragma unroll 1
  for (int i = first; i < end; ++i) total += y.weight(i, centre);
  const float factor = __fdividef(kWeightSum, total);
  // Rounding the running sum keeps the total exact, so a flat frame stays flat.
#pragma unroll 1
  for (int i = first; i < end; ++i) {
    sum += y.weight(i, centre);
    const unsigned tap = (i >> halved) - (first >> halved);
    const int due = __float2int_rn(sum * factor);
    taps[tap / 4].weights[tap / 2 % 2] += unsigned(due - given) << 16 * (tap % 2);
    given = due;
  }
}

// By a thread for each row of each plane.
TD_INLINE void set_up(const Args& a, Setup& s) {
  const FrameProblem& p = a.p;
  const FrameLayout f = p.words ? a.data.layouts[blockIdx.z] : p.floats;
  const bool valid = !p.words || lies_within(f, p.words);
  Filter y{}, x{};
  if (valid) {
    y = filter_of(p, p.y, f.height, p.x, f.width);
    x = filter_of(p, p.x, f.width, p.y, f.height);
  }
  const int taps = valid ? y.most_taps() : 0, halved = threadIdx.x / kBand;
  const int pairs = ceil_div(halved ? taps / 2 + 1 : taps, 2);
  const bool tabled = p.words && taps <= kMostTabledTaps;
  if (!halved || is_nv12(f)) {
    Plane& plane = s.planes[halved];
    const unsigned row = threadIdx.x % kBand, start = halved ? f.chroma : 0;
    if (tabled && valid)
      tabulate(plane.taps[row], blockIdx.y * kBand + row, y, halved, pairs, start, f.pitch);
    if (row == 0) plane.start = start, plane.pairs = pairs;
  }
  if (threadIdx.x < 3) {
    const float4 m = colour_row(f, p.bgr ? 2 - threadIdx.x : threadIdx.x);
    s.colours[threadIdx.x] = make_float4(m.x, m.y, m.z, m.w / 255);
  }
  if (threadIdx.x) return;

  s.layout = f, s.y = y, s.x = x;
  const bool nv12 = is_nv12(f);
  s.step = samples_per_pixel(f);
  s.most_pixels = a.capacity / (nv12 ? 2 : s.step) / kVectorBytes * kVectorBytes;
  const unsigned strides = 4u * p.words | f.pitch | (nv12 ? f.chroma : 0);
  const bool aligned = (reinterpret_cast<uintptr_t>(a.data.frames) | strides) % kVectorBytes == 0;
  s.left = blockIdx.x * blockDim.x;
  const int left = max(s.left, x.start);
  const int right = min(int((blockIdx.x + 1) * blockDim.x), x.start + x.length) - 1;
  s.first = left <= right ? x.first(x.centre(left)) / kVectorBytes * kVectorBytes : 0;
  s.end = left <= right ? x.end(x.centre(right)) : 0;
  const bool usual = pairs > 1 && s.end - s.first <= s.most_pixels;
  s.way = !tabled    ? Way::kNoTable
          : !aligned ? Way::kUnaligned
          : usual    ? Way::kUsual
                     : Way::kAligned;
  if (blockIdx.x || blockIdx.y) return;
  const float height = valid ? f.height : f.height ? -1 : 0;
  a.data.placements[blockIdx.z] = {float(y.start),  float(x.start), float(y.length),
                                   float(x.length), height,         float(x.source)};
}

}  // namespace
}  // namespace trt_deform
