// A block makes a band of the output's rows, two at a time, and a thread makes one column of it.
// The vertical pass treats a row of the frame as plain bytes, so it serves every format, and leaves
// a word for each byte in shared memory: its results for both rows, in 8.8 fixed point. The
// horizontal pass reads pixels from those words. Colours are converted last, on the fewer pixels.
#include <algorithm>

#include "frame_setup.cuh"

namespace trt_deform {
namespace {

constexpr int kWordsPerThread = 20;    // a block's part of an RGB row, shrunk 6 times, in one piece
constexpr int kMostWords = 10 * 1024;  // keeps a block within every board's 48 KB
constexpr float kFixedOne = kWeightSum / 256.f;

constexpr float power_of_two(int n) { return n ? 2 * power_of_two(n - 1) : 1; }
// The bits of a small integer, read as a float, are that integer times 2^-149. The horizontal pass
// multiplies those as they are, since a conversion runs at an eighth of the rate. Its weights are
// lifted so that the products are normal floats, and the rest is made up at the end.
constexpr float kLift = power_of_two(90), kRestOfLift = power_of_two(149 - 90);

// Eight bytes from any offset. Those beyond the frame's words are never used.
TD_INLINE uint2 load_unaligned(const unsigned* frame, int words, unsigned offset) {
  const unsigned word = offset / 4, last = words - 1, shift = offset % 4 * 8;
  const unsigned a = __ldg(frame + word), b = __ldg(frame + min(word + 1, last));
  const unsigned c = __ldg(frame + min(word + 2, last));
  return make_uint2(__funnelshift_r(a, b, shift), __funnelshift_r(b, c, shift));
}

// Adds four bytes of each of two rows to four sums, with a weight for each row.
TD_INLINE void add_taps(unsigned* sums, unsigned weights, unsigned upper, unsigned lower) {
#if TD_ARCH >= 61
  const unsigned low = __byte_perm(upper, lower, 0x5140), high = __byte_perm(upper, lower, 0x7362);
  sums[0] = __dp2a_lo(weights, low, sums[0]), sums[1] = __dp2a_hi(weights, low, sums[1]);
  sums[2] = __dp2a_lo(weights, high, sums[2]), sums[3] = __dp2a_hi(weights, high, sums[3]);
#else
#pragma unroll
  for (int i = 0; i < 4; ++i)
    sums[i] +=
        (weights & 65535) * (upper >> 8 * i & 255) + (weights >> 16) * (lower >> 8 * i & 255);
#endif
}

// A piece of the frame's rows, which fits in shared memory. NV12's chroma goes in the second half.
struct Piece {
  unsigned start;       // within a row of the frame, in samples
  int samples, planes;  // how many of each

  TD_INLINE Piece(const Setup& s, int from, int to)
      : start(from * s.step), samples((to - from) * s.step), planes(1 + is_nv12(s.layout)) {
    // An odd row of NV12 has one more sample of chroma than of luma.
    if (planes > 1) samples += samples & 1;
  }
};

// Makes the band's `row` and the next. A step takes kPairs pairs of taps of each.
template <bool kAligned, int kPairs>
TD_INLINE void filter_bytes(const Args& a, const Setup& s, const Piece& piece, int row,
                            unsigned* results) {
  const unsigned* frame = static_cast<const unsigned*>(a.data.frames) + blockIdx.z * a.p.words;
  const int bytes = round_up(unsigned(piece.samples), kVectorBytes), end = bytes * piece.planes;
#pragma unroll 1
  for (int i = threadIdx.x * kVectorBytes; i < end; i += blockDim.x * kVectorBytes) {
    const bool second = i >= bytes;
    const unsigned byte = second ? i - bytes : i, column = piece.start + byte;
    const Plane& plane = s.planes[second];
    const char* top = reinterpret_cast<const char*>(frame) + column;
    uint2 taps[2][2 * kPairs];
    unsigned weights[2][kPairs];
    const auto load = [&](unsigned pair) {
      const unsigned first = kPairs == 2 ? 0 : pair % 2;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const Taps& own = plane.taps[row + r][pair / 2];
#pragma unroll
        for (int t = 0; t < 2 * kPairs; ++t) {
          const unsigned start = own.rows[2 * first + t];
          taps[r][t] =
              kAligned ? load8(top + start) : load_unaligned(frame, a.p.words, column + start);
          weights[r][t / 2] = own.weights[first + t / 2];
        }
      }
    };
    // With the loads at the top of the loop, ptxas would put each just before its use.
    load(0);
    unsigned sums[2][kVectorBytes];
#pragma unroll
    for (int j = 0; j < kVectorBytes; ++j) sums[0][j] = sums[1][j] = 128;  // to round
#pragma unroll 1
    for (int pair = kPairs;; pair += kPairs) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
#pragma unroll
        for (int t = 0; t < kPairs; ++t) {
          add_taps(sums[r], weights[r][t], taps[r][2 * t].x, taps[r][2 * t + 1].x);
          add_taps(sums[r] + 4, weights[r][t], taps[r][2 * t].y, taps[r][2 * t + 1].y);
        }
      }
      if (pair >= plane.pairs) break;
      load(pair);
    }
    const auto both = [&](int j) { return __byte_perm(sums[0][j], sums[1][j], 0x6521); };
    // Indexed as vectors, or the compiler stores them word by word.
    uint4* to = reinterpret_cast<uint4*>(results) + ((second ? a.capacity / 2u : 0) + byte) / 4;
    to[0] = make_uint4(both(0), both(1), both(2), both(3));
    to[1] = make_uint4(both(4), both(5), both(6), both(7));
  }
}

// The same with no table, for floats and for any number of taps. T is a sample's type.
template <class T>
TD_INLINE void filter_samples(const Args& a, const Setup& s, const Piece& piece, int row,
                              unsigned* results) {
  constexpr int kAtOnce = 4;  // samples of a thread, a warp apart
  const size_t words = a.p.words ? a.p.words : s.layout.height * s.layout.pitch;
  const T* frame =
      reinterpret_cast<const T*>(static_cast<const float*>(a.data.frames) + blockIdx.z * words);
#pragma unroll 1
  for (int turn = 0; turn < 2 * piece.planes; ++turn) {
    const int r = turn % 2, second = turn / 2, output = blockIdx.y * kBand + row + r;
    const bool covered = s.y.covers(output);
    const int centre = s.y.centre(covered ? output : s.y.start);
    const int first = s.y.first(centre), end = covered ? s.y.end(centre) : 0;
#pragma unroll 1
    for (int i = threadIdx.x / 32 * 32 * kAtOnce + threadIdx.x % 32; i < piece.samples;
         i += blockDim.x * kAtOnce) {
      const T* top = frame + s.planes[second].start + piece.start + i;
      float sums[kAtOnce] = {}, total = 0, distance = s.y.distance(first, centre);
#pragma unroll 2
      for (int y = first; y < end; ++y, distance += 2 * s.y.length) {
        const float weight = s.y.reach - fabsf(distance);
        const T* line = top + unsigned(y >> second) * s.layout.pitch;
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) {
          const float level = i + 32 * j < piece.samples ? __ldg(line + 32 * j) : 0;
          sums[j] = fmaf(weight, __saturatef(level * (1 / 255.f)), sums[j]);
        }
        total += weight;
      }
      const float factor = covered ? __fdividef(255 * kFixedOne, total) : 0;
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        if (i + 32 * j >= piece.samples) break;
        const unsigned result = __float2int_rn(sums[j] * factor);
        unsigned& word = results[second * (a.capacity / 2) + i + 32 * j];
        word = r ? word | result << 16 : result;
      }
    }
  }
}

// The pixels of a piece that a thread's column is made from.
struct Window {
  int first, count;
  float distance;  // of the first, lifted

  TD_INLINE Window(const Filter& x, int centre, int from, int begin, int end)
      : first(begin - from), count(end - begin), distance(x.distance(begin, centre) * kLift) {}
};

// Adds the window's pixels to both rows' sums.
TD_INLINE void filter_pixels(const Args& a, const Setup& s, Window w, const unsigned* results,
                             float (&sums)[2][3]) {
  const float reach = s.x.reach * kLift, spacing = s.x.length * (2 * kLift);
  const auto add = [&](unsigned first, unsigned second, unsigned third) {
    const float weight = reach - fabsf(w.distance);
    const unsigned samples[] = {first, second, third};
#pragma unroll
    for (int c = 0; c < 3; ++c) {
      sums[0][c] = fmaf(weight, __uint_as_float(samples[c] & 65535), sums[0][c]);
      sums[1][c] = fmaf(weight, __uint_as_float(samples[c] >> 16), sums[1][c]);
    }
    w.distance += spacing;
  };
  const int step = s.step, end = w.first + w.count;
  if (step > 1) {
#pragma unroll 1
    for (int i = w.first * step; i < end * step; i += step)
      add(results[i], results[i + 1], results[i + 2]);
    return;
  }
  // Grey has no chroma, and its colours take nothing from the second and third samples.
  const uint2* chroma =
      reinterpret_cast<const uint2*>(results) + (is_nv12(s.layout) ? a.capacity / 4u : 0);
#pragma unroll 1
  for (int i = w.first; i < end; ++i) {
    const uint2 shared = chroma[i / 2u];
    add(results[i], shared.x, shared.y);
  }
}

// A pixel of each of two rows, or with `rows` of 1 only the first.
TD_INLINE void store_pixels(const Args& a, unsigned y, unsigned x, int rows,
                            const float (&v)[2][4]) {
  const FrameProblem& p = a.p;
  const unsigned width = p.x.size, area = p.y.size * width;
  const unsigned vectors = p.vector == 1 ? 3 : p.vector == 2 ? 2 : 1;  // of a pixel
  const unsigned first = blockIdx.z * vectors * area + y * width + x;
  const auto both = [&](auto* image, auto store) {
    store(image + first, v[0]);
    if (rows > 1) store(image + (first + width), v[1]);
  };
  const auto planes = [&](auto* to, const float* own) {
    store_one(to, own[0]), store_one(to + area, own[1]), store_one(to + 2 * area, own[2]);
  };
  void* image = a.data.image;
  if (p.type == Element::kHalf) {
    if (p.vector == 1) {
      both(static_cast<__half*>(image), planes);
    } else if (p.vector == 2) {
      both(static_cast<unsigned*>(image), [&](unsigned* to, const float* own) {
        to[0] = pack_halves(own[0], own[1]), to[area] = pack_halves(own[2], 0);
      });
    } else if (p.vector == 4) {
      both(static_cast<uint2*>(image), [](uint2* to, const float* own) {
        *to = make_uint2(pack_halves(own[0], own[1]), pack_halves(own[2], 0));
      });
    } else {
      both(static_cast<uint4*>(image), [](uint4* to, const float* own) {
        *to = make_uint4(pack_halves(own[0], own[1]), pack_halves(own[2], 0), 0, 0);
      });
    }
  } else if (p.type == Element::kFloat) {
    both(static_cast<float*>(image), planes);
  } else if (p.vector == 1) {
    both(static_cast<uint8_t*>(image), [&](uint8_t* to, const float* own) {
      const unsigned bytes = pack_bytes(own);
      to[0] = bytes, to[area] = bytes >> 8, to[2 * area] = bytes >> 16;
    });
  } else {
    both(static_cast<unsigned*>(image),
         [](unsigned* to, const float* own) { *to = pack_bytes(own); });
  }
}

// With one piece no sums wait during the vertical pass, which leaves registers for more loads.
template <bool kUsual>
TD_INLINE void make_band(const Args& a, const Setup& s, unsigned* results) {
  const FrameProblem& p = a.p;
  const bool inside = s.x.covers(s.left + threadIdx.x);
  const int centre = inside ? s.x.centre(s.left + threadIdx.x) : 0;
  const int first = inside ? s.x.first(centre) : 0, end = inside ? s.x.end(centre) : 0;
  // From a sum to a level, in which 1 is white.
  const float factor =
      inside ? __fdividef(kRestOfLift / kFixedOne / 255, s.x.total(centre, first, end)) : 0;

  const Piece whole(s, s.first, s.end);
  const Window all(s.x, centre, s.first, first, end);
  const Filter rows = s.y;

#pragma unroll 1
  for (int row = 0, y = blockIdx.y * kBand; row < kBand && y < p.y.size; row += 2, y += 2) {
    float sums[2][3] = {};
    const bool covered = rows.covers(y) || rows.covers(y + 1);
    if (kUsual && covered) {
      filter_bytes<true, 2>(a, s, whole, row, results);
      __syncthreads();
      filter_pixels(a, s, all, results, sums);
      __syncthreads();
    }
#pragma unroll 1
    for (int from = s.first; !kUsual && covered && from < s.end; from += s.most_pixels) {
      const int to = min(from + s.most_pixels, s.end);
      const Piece piece(s, from, to);
      if (s.way == Way::kAligned) {
        filter_bytes<true, 1>(a, s, piece, row, results);
      } else if (s.way == Way::kUnaligned) {
        filter_bytes<false, 1>(a, s, piece, row, results);
      } else if (p.words) {
        filter_samples<uint8_t>(a, s, piece, row, results);
      } else {
        filter_samples<float>(a, s, piece, row, results);
      }
      __syncthreads();
      filter_pixels(a, s, Window(s.x, centre, from, max(first, from), min(end, to)), results, sums);
      __syncthreads();
    }

    const bool shown[] = {inside && rows.covers(y), inside && rows.covers(y + 1)};
    float v[2][4] = {};
#pragma unroll
    for (int c = 0; c < 3; ++c) {
      const float4 m = s.colours[c];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float sum = m.x * sums[r][0] + m.y * sums[r][1] + m.z * sums[r][2];
        const float value = __saturatef(sum * factor + m.w) * p.scale[c] + p.bias[c];
        v[r][c] = shown[r] ? value : p.fill[c];
      }
    }
    const int x = s.left + threadIdx.x;
    if (x < p.x.size) store_pixels(a, y, x, p.y.size - y, v);
  }
}

// Before Orin, ptxas needs over 64 registers for it.
__host__ __device__ constexpr int most_threads(int arch) { return arch >= 80 ? 1024 : 256; }
__host__ __device__ constexpr int least_blocks(int arch) { return arch >= 80 ? 1 : 2; }

__global__ void __launch_bounds__(most_threads(TD_ARCH), least_blocks(TD_ARCH))
    frame_kernel(const Args a) {
  Setup& s = *dynamic_shared<Setup>();
  unsigned* results = reinterpret_cast<unsigned*>(&s + 1);
  if (threadIdx.x < 2 * kBand) set_up(a, s);
  __syncthreads();
  s.way == Way::kUsual ? make_band<true>(a, s, results) : make_band<false>(a, s, results);
}

int capacity(int threads) { return std::min(threads * kWordsPerThread, kMostWords); }

dim3 grid(const FrameProblem& p, int threads) {
  return dim3(ceil_div(p.x.size, threads), ceil_div(p.y.size, kBand), p.batch);
}

}  // namespace

void list_frame_plans(const FrameProblem& p, const Device& device, PlanList& plans) {
  constexpr int kSetupThreads = 32;  // a guess at what a block's setup costs, in threads' work
  for (const int threads : kBlockSizes) {
    if (threads > most_threads(device.arch)) break;
    const dim3 blocks = grid(p, threads);
    plans.add({"bands",
               {1, 0, log2_of(threads)},
               threads,
               register_bound(most_threads(device.arch), least_blocks(device.arch)),
               int(sizeof(Setup)) + 4 * capacity(threads),
               int64_t{blocks.x} * blocks.y * blocks.z,
               0,
               // Past 256 threads, too few blocks are resident to hide one another's barriers.
               double(blocks.x) * (threads + kSetupThreads) * (threads > 256 ? 2 : 1)});
  }
}

cudaError_t launch_frame(const FrameProblem& p, const FrameData& data, const Plan& plan,
                         cudaStream_t stream) {
  Args args{p, data, capacity(plan.block_size)};
  for (float& scale : args.p.scale) scale *= 255;  // the kernel's levels run from 0 to 1
  return launch_kernel(&frame_kernel, grid(p, plan.block_size), plan.block_size, plan.shared_bytes,
                       stream, args);
}

}  // namespace trt_deform
