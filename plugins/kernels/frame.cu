// A block makes a band of the output's rows, two at a time, and a thread makes one column of it.
// The vertical pass treats a row of the frame as plain bytes, so it serves every format, and leaves
// a word for each byte in shared memory: its results for both rows, in 8.8 fixed point. The
// horizontal pass reads pixels from those words. Colours are converted last, on the fewer pixels.
#include <algorithm>

#include "frame_geometry.cuh"

namespace trt_deform {
namespace {

constexpr int kBand = 8;               // rows, which share a block's setup
constexpr int kMostTabledTaps = 32;    // shrinks 16 times; more weights would need more bits
constexpr int kWeightSum = 65535;      // of a row's vertical weights, which dp2a takes in 16 bits
constexpr int kVectorBytes = 8;        // with 16, the stores to shared memory would conflict 4 ways
constexpr int kWordsPerThread = 20;    // a block's part of an RGB row, shrunk 6 times, in one piece
constexpr int kMostWords = 10 * 1024;  // keeps a block within every board's 48 KB
constexpr float kFixedOne = kWeightSum / 256.f;

constexpr float power_of_two(int n) { return n ? 2 * power_of_two(n - 1) : 1; }
// The bits of a small integer, read as a float, are that integer times 2^-149. The horizontal pass
// multiplies those as they are, since a conversion runs at an eighth of the rate. Its weights are
// lifted so that the products are normal floats, and the rest is made up at the end.
constexpr float kLift = power_of_two(90), kRestOfLift = power_of_two(149 - 90);

struct Args {
  FrameProblem p;
  FrameData data;
  int capacity;  // words of shared memory for the vertical pass's results
};

struct Plane {
  unsigned start;  // in the frame
  int last_row;
  int pairs;         // of taps that each output row has in the table
  int first[kBand];  // the row of its first tap
  unsigned weights[kBand][kMostTabledTaps / 2];
};

// What is read from here after a barrier holds no register during the vertical pass.
struct alignas(16) Setup {
  float4 colours[3];
  FrameLayout layout;
  Filter y, x;
  int first, end;         // the frame's columns that the block reads
  int left;               // the block's first column of the output
  int step, most_pixels;  // a pixel's samples in the first plane, and a piece's pixels
  // Where a pixel's other two samples are. Grey has the one sample three times.
  int shared_mask, second, next;
  bool tabled, aligned;
  Plane planes[2];
};

// The weights of one output row. A row of NV12's chroma has those of two rows of pixels.
TD_INLINE void tabulate(Plane& plane, int row, const Filter& y, int halved, int pairs) {
  unsigned* weights = plane.weights[row];
  for (int i = 0; i < pairs; ++i) weights[i] = 0;
  plane.first[row] = 0;
  const int output = blockIdx.y * kBand + row;
  if (!y.covers(output)) return;

  const int centre = y.centre(output), first = y.first(centre), end = y.end(centre);
  int total = 0, sum = 0, given = 0;
  for (int i = first; i < end; ++i) total += y.weight(i, centre);
  const float factor = __fdividef(kWeightSum, total);
  // Rounding the running sum keeps the total exact, so a flat frame stays flat.
  for (int i = first; i < end; ++i) {
    sum += y.weight(i, centre);
    const int tap = (i >> halved) - (first >> halved), due = __float2int_rn(sum * factor);
    weights[tap / 2] += unsigned(due - given) << 16 * (tap % 2);
    given = due;
  }
  plane.first[row] = first >> halved;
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
    if (tabled) tabulate(plane, threadIdx.x % kBand, y, halved, pairs);
    if (threadIdx.x % kBand == 0) {
      plane.start = halved ? f.chroma : 0;
      plane.last_row = (y.source - 1) >> halved;
      plane.pairs = pairs;
    }
  }
  if (threadIdx.x < 3)
    s.colours[threadIdx.x] = colour_row(f, p.bgr ? 2 - threadIdx.x : threadIdx.x);
  if (threadIdx.x) return;

  s.layout = f, s.y = y, s.x = x, s.tabled = tabled;
  const bool nv12 = is_nv12(f);
  s.step = samples_per_pixel(f);
  s.most_pixels = a.capacity / (nv12 ? 2 : s.step) / kVectorBytes * kVectorBytes;
  s.shared_mask = nv12 ? ~1 : ~0, s.next = nv12 || s.step > 1;
  s.second = nv12 ? a.capacity / 2 : s.next;
  const unsigned strides = 4u * p.words | f.pitch | (nv12 ? f.chroma : 0);
  s.aligned = (reinterpret_cast<uintptr_t>(a.data.frames) | strides) % kVectorBytes == 0;
  s.left = blockIdx.x * blockDim.x;
  const int left = max(s.left, x.start);
  const int right = min(int((blockIdx.x + 1) * blockDim.x), x.start + x.length) - 1;
  s.first = left <= right ? x.first(x.centre(left)) / kVectorBytes * kVectorBytes : 0;
  s.end = left <= right ? x.end(x.centre(right)) : 0;
  if (blockIdx.x || blockIdx.y) return;
  const float height = valid ? f.height : f.height ? -1 : 0;
  a.data.placements[blockIdx.z] = {float(y.start),  float(x.start), float(y.length),
                                   float(x.length), height,         float(x.source)};
}

// Eight bytes from any offset. Those beyond the frame's words are never used.
template <bool kAligned>
TD_INLINE uint2 load_bytes(const unsigned* frame, int words, unsigned offset) {
  if (kAligned) return load8(reinterpret_cast<const char*>(frame) + offset);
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
  int row;              // the first of the band's two that are made from it
  unsigned start;       // within a row of the frame, in samples
  int samples, planes;  // how many of each
};

template <bool kAligned>
TD_INLINE void filter_bytes(const Args& a, const Setup& s, const Piece& piece, unsigned* results) {
  const unsigned* frame = static_cast<const unsigned*>(a.data.frames) + blockIdx.z * a.p.words;
  const int vectors = ceil_div(piece.samples, kVectorBytes);
  const unsigned pitch = s.layout.pitch;
#pragma unroll 1
  for (int i = threadIdx.x; i < vectors * piece.planes; i += blockDim.x) {
    const int second = i >= vectors, byte = (i - second * vectors) * kVectorBytes;
    const Plane& plane = s.planes[second];
    const unsigned start = plane.start + piece.start + byte;
    unsigned sums[2][kVectorBytes];
#pragma unroll
    for (int j = 0; j < kVectorBytes; ++j) sums[0][j] = sums[1][j] = 128;  // to round
#pragma unroll 1
    for (int pair = 0; pair < plane.pairs; ++pair) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const auto load = [&](int tap) {
          const unsigned row = min(plane.first[piece.row + r] + tap, plane.last_row);
          return load_bytes<kAligned>(frame, a.p.words, start + row * pitch);
        };
        const uint2 upper = load(2 * pair), lower = load(2 * pair + 1);
        const unsigned weights = plane.weights[piece.row + r][pair];
        add_taps(sums[r], weights, upper.x, lower.x);
        add_taps(sums[r] + 4, weights, upper.y, lower.y);
      }
    }
    const auto both = [&](int j) { return __byte_perm(sums[0][j], sums[1][j], 0x6521); };
    uint4* to = reinterpret_cast<uint4*>(results + second * (a.capacity / 2) + byte);
    to[0] = make_uint4(both(0), both(1), both(2), both(3));
    to[1] = make_uint4(both(4), both(5), both(6), both(7));
  }
}

// The same, a sample at a time and with no table: for floats, and for any number of taps.
TD_INLINE void filter_samples(const Args& a, const Setup& s, const Piece& piece,
                              unsigned* results) {
  const size_t words = a.p.words ? a.p.words : s.layout.height * s.layout.pitch;
  const float* frame = static_cast<const float*>(a.data.frames) + blockIdx.z * words;
  const auto load = [&](unsigned at) -> float {
    if (a.p.words) return __ldg(reinterpret_cast<const uint8_t*>(frame) + at);
    return fminf(fmaxf(__ldg(frame + at), 0), 255);
  };
#pragma unroll 1
  for (int r = 0; r < 2; ++r) {
    const int output = blockIdx.y * kBand + piece.row + r;
    const bool covered = s.y.covers(output);
    const int centre = s.y.centre(covered ? output : s.y.start);
    const int first = s.y.first(centre), end = covered ? s.y.end(centre) : 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < piece.samples * piece.planes; i += blockDim.x) {
      const int second = i >= piece.samples, sample = i - second * piece.samples;
      const unsigned start = s.planes[second].start + piece.start + sample;
      float sum = 0, total = 0, distance = s.y.distance(first, centre);
#pragma unroll 4
      for (int row = first; row < end; ++row, distance += 2 * s.y.length) {
        const float weight = s.y.reach - fabsf(distance);
        sum += weight * load(start + unsigned(row >> second) * s.layout.pitch);
        total += weight;
      }
      const unsigned result = covered ? __float2int_rn(__fdividef(sum, total) * kFixedOne) : 0;
      unsigned& word = results[second * (a.capacity / 2) + sample];
      word = r ? word | result << 16 : result;
    }
  }
}

TD_INLINE void store_pixel(const Args& a, unsigned y, unsigned x, const float (&v)[4]) {
  const FrameProblem& p = a.p;
  const unsigned area = p.y.size * p.x.size, pixel = y * p.x.size + x;
  if (p.vector == 1) {
#pragma unroll
    for (int c = 0; c < 3; ++c) {
      const unsigned at = (blockIdx.z * 3 + c) * area + pixel;
      if (p.type == Element::kFloat) {
        store_one(static_cast<float*>(a.data.image) + at, v[c]);
      } else if (p.type == Element::kHalf) {
        store_one(static_cast<__half*>(a.data.image) + at, v[c]);
      } else {
        static_cast<uint8_t*>(a.data.image)[at] = pack_bytes(v) >> 8 * c;
      }
    }
    return;
  }
  const unsigned at = blockIdx.z * area + pixel;
  if (p.type == Element::kHalf) {
    const unsigned low = pack_halves(v[0], v[1]), high = pack_halves(v[2], 0);
    if (p.vector == 4) static_cast<uint2*>(a.data.image)[at] = make_uint2(low, high);
    if (p.vector == 8) static_cast<uint4*>(a.data.image)[at] = make_uint4(low, high, 0, 0);
  } else if (p.vector == 4) {
    static_cast<unsigned*>(a.data.image)[at] = pack_bytes(v);
  } else {
    static_cast<uint4*>(a.data.image)[2 * at] = make_uint4(pack_bytes(v), 0, 0, 0);
    static_cast<uint4*>(a.data.image)[2 * at + 1] = make_uint4(0, 0, 0, 0);
  }
}

__global__ void TD_ANY_BLOCK frame_kernel(const Args a) {
  Setup& s = *dynamic_shared<Setup>();
  unsigned* results = reinterpret_cast<unsigned*>(&s + 1);
  if (threadIdx.x < 2 * kBand) set_up(a, s);
  __syncthreads();

  const FrameProblem& p = a.p;
  const bool inside = s.x.covers(s.left + threadIdx.x);
  const int centre = inside ? s.x.centre(s.left + threadIdx.x) : 0;
  const int first = inside ? s.x.first(centre) : 0, end = inside ? s.x.end(centre) : 0;

#pragma unroll 1
  for (int row = 0, y = blockIdx.y * kBand; row < kBand && y < p.y.size; row += 2, y += 2) {
    float sums[2][3] = {}, total = 0;
    const int stop = s.y.covers(y) || s.y.covers(y + 1) ? s.end : 0;
#pragma unroll 1
    for (int from = s.first; from < stop; from += s.most_pixels) {
      const int to = min(from + s.most_pixels, stop);
      const bool nv12 = is_nv12(s.layout);
      // An odd row of NV12 has one more sample of chroma than of luma.
      const int samples = nv12 ? round_up(to - from, 2) : (to - from) * s.step;
      const Piece piece{row, unsigned(from * s.step), samples, 1 + nv12};
      if (!s.tabled) {
        filter_samples(a, s, piece, results);
      } else if (s.aligned) {
        filter_bytes<true>(a, s, piece, results);
      } else {
        filter_bytes<false>(a, s, piece, results);
      }
      __syncthreads();

      const float reach = s.x.reach * kLift, spacing = 2 * s.x.length * kLift;
      float distance = s.x.distance(max(first, from), centre) * kLift;
#pragma unroll 2
      for (int i = max(first, from) - from; i < min(end, to) - from; ++i, distance += spacing) {
        const float weight = reach - fabsf(distance);
        const unsigned* others = results + (i & s.shared_mask) * s.step + s.second;
        const unsigned words[3] = {results[i * s.step], others[0], others[s.next]};
#pragma unroll
        for (int c = 0; c < 3; ++c) {
          sums[0][c] = fmaf(weight, __uint_as_float(words[c] & 65535), sums[0][c]);
          sums[1][c] = fmaf(weight, __uint_as_float(words[c] >> 16), sums[1][c]);
        }
        total += weight;
      }
      __syncthreads();
    }

    const int x = s.left + threadIdx.x;
    const float factor = __fdividef(kLift, total) * (kRestOfLift / kFixedOne);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float v[4] = {};
#pragma unroll
      for (int c = 0; c < 3; ++c) {
        const float4 m = s.colours[c];
        const float level = (m.x * sums[r][0] + m.y * sums[r][1] + m.z * sums[r][2]) * factor + m.w;
        v[c] = inside && s.y.covers(y + r) ? fminf(fmaxf(level, 0), 255) * p.scale[c] + p.bias[c]
                                           : p.fill[c];
      }
      if (x < p.x.size && y + r < p.y.size) store_pixel(a, y + r, x, v);
    }
  }
}

int capacity(int threads) { return std::min(threads * kWordsPerThread, kMostWords); }

dim3 grid(const FrameProblem& p, int threads) {
  return dim3(ceil_div(p.x.size, threads), ceil_div(p.y.size, kBand), p.batch);
}

}  // namespace

void list_frame_plans(const FrameProblem& p, const Device&, PlanList& plans) {
  constexpr int kSetupThreads = 32;  // a guess at what a block's setup costs, in threads' work
  for (const int threads : kBlockSizes) {
    const dim3 blocks = grid(p, threads);
    plans.add({"bands",
               {1, 0, log2_of(threads)},
               threads,
               register_bound(1024, 1),
               int(sizeof(Setup)) + 4 * capacity(threads),
               int64_t{blocks.x} * blocks.y * blocks.z,
               0,
               // Past 256 threads, too few blocks are resident to hide one another's barriers.
               double(blocks.x) * (threads + kSetupThreads) * (threads > 256 ? 2 : 1)});
  }
}

cudaError_t launch_frame(const FrameProblem& p, const FrameData& data, const Plan& plan,
                         cudaStream_t stream) {
  return launch_kernel(&frame_kernel, grid(p, plan.block_size), plan.block_size, plan.shared_bytes,
                       stream, Args{p, data, capacity(plan.block_size)});
}

}  // namespace trt_deform
