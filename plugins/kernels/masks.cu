// Masks in three launches. The blocks of a detection that is not kept end at once, so the host
// can queue all three behind the engine, before it knows what was found.
//
//   logits    coefficients x prototypes, at the prototypes' size; a thread has a cell of 8 masks
//   windows   the rectangle of the frame in which a mask can be set; a block has a mask
//   bits      each window's pixels; a thread has a word, which is 32 pixels of a row
#include "masks.h"

#include "memory.cuh"

namespace trt_deform {
namespace {

constexpr int kLogitThreads = 128;  // small blocks, since a map has only some thousand cells
constexpr int kTogether = 8;        // the masks that share a read of the prototypes
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kBands = 64;          // blocks that share a mask's words
constexpr int kLineWords = 32;      // a mask starts at a multiple, so a warp writes one whole line
constexpr float kMaxLogit = 1e30f;  // resizing then gives no NaN

// The indices from `begin` to before `end`. It starts empty.
struct Span {
  int begin = 1 << 30, end = 0;

  TD_INLINE void add(int index) { begin = min(begin, index), end = max(end, index + 1); }
  TD_INLINE int length() const { return max(end - begin, 0); }
};

struct Area {
  Span y, x;

  TD_INLINE int pitch() const { return ceil_div(x.length(), 32); }
  TD_INLINE int words() const { return y.length() * pitch(); }
};

struct Args {
  MaskProblem p;
  MaskData d;
  Area* areas;
  float* logits;

  TD_INLINE bool is_kept(int mask) const {
    return mask < p.most && mask < __ldg(d.count) && __ldg(d.scores + mask) >= p.threshold;
  }
  TD_INLINE float* logits_of(int mask) const { return logits + int64_t{mask} * p.cells(); }
};

// Two neighbouring points, and the second one's weight.
struct Taps {
  int first, second;
  float share;

  TD_INLINE float mix(float a, float b) const { return (1 - share) * a + share * b; }
};

TD_INLINE float place_of(const Resampling& r, float point) {
  return fminf(fmaxf(fmaf(point, r.step, r.origin), 0.f), r.last);
}

TD_INLINE Taps taps_of(const Resampling& r, int point) {
  const float place = place_of(r, point);
  const int first = place;
  return r.nearest ? Taps{first, first, 0} : Taps{first, min(first + 1, r.last), place - first};
}

template <class T>
__global__ void __launch_bounds__(kLogitThreads, 4) mask_logits_kernel(const Args a) {
  const int groups = ceil_div(a.p.most, kTogether), cells = a.p.cells();
  // Blocks that run at the same time read the same prototypes.
  const int first = blockIdx.x % groups * kTogether;
  const int cell = blockIdx.x / groups * kLogitThreads + threadIdx.x;
  if (!a.is_kept(first)) return;

  float* factors = dynamic_shared<float>();  // [channels, kTogether]
  for (int i = threadIdx.x; i < a.p.channels * kTogether; i += kLogitThreads) {
    const int mask = min(first + i % kTogether, a.p.most - 1);
    factors[i] = __ldg(a.d.coefficients + mask * a.p.channels + i / kTogether);
  }
  __syncthreads();
  if (cell >= cells) return;

  float sums[kTogether] = {};
  const T* prototypes = static_cast<const T*>(a.d.prototypes) + cell;
#pragma unroll 16
  for (int c = 0; c < a.p.channels; ++c) {
    const float value = to_float(prototypes[c * cells]);
#pragma unroll
    for (int i = 0; i < kTogether; i += 4) {
      const float4 f = dynamic_shared<float4>()[(c * kTogether + i) / 4];
      sums[i] += f.x * value, sums[i + 1] += f.y * value;
      sums[i + 2] += f.z * value, sums[i + 3] += f.w * value;
    }
  }
#pragma unroll
  for (int i = 0; i < kTogether; ++i) {
    // fmaxf makes NaN the least value.
    const float logit = fminf(fmaxf(sums[i] + a.p.bias, -kMaxLogit), kMaxLogit);
    if (first + i < a.p.most) a.logits_of(first + i)[cell] = logit;
  }
}

// What holds every thread's span. Each call of a block needs its own `parts`, one for each warp.
TD_INLINE Span joined(Span own, Span* parts) {
  for (int step = 16; step > 0; step /= 2) {
    own.begin = min(own.begin, __shfl_xor_sync(kWholeWarp, own.begin, step));
    own.end = max(own.end, __shfl_xor_sync(kWholeWarp, own.end, step));
  }
  if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = own;
  __syncthreads();
  for (int warp = 0; warp < kWarps; ++warp)
    own.begin = min(own.begin, parts[warp].begin), own.end = max(own.end, parts[warp].end);
  return own;
}

// Of this thread's share of the pixels, those that read one of `cells` and lie in the box.
TD_INLINE Span pixels_near(const MaskAxis& axis, Span cells, bool crop, const float* box) {
  const float low = crop ? __ldg(box) * axis.box_scale : 0;
  const float high = crop ? __ldg(box + 2) * axis.box_scale : axis.pixels;
  Span near;
  for (int pixel = threadIdx.x; pixel < axis.pixels; pixel += kThreads) {
    const Taps grid = taps_of(axis.to_grid, pixel);
    const bool reads = taps_of(axis.to_cells, grid.second).second >= cells.begin &&
                       taps_of(axis.to_cells, grid.first).first < cells.end;
    if (reads && pixel >= low && pixel < high) near.add(pixel);
  }
  return near;
}

__global__ void __launch_bounds__(kThreads, 2) mask_windows_kernel(const Args a) {
  const int mask = blockIdx.x;
  Area area;
  if (a.is_kept(mask)) {
    const float* logits = a.logits_of(mask);
    const unsigned cells = a.p.cells(), columns = a.p.columns();
    Area set;
#pragma unroll 8
    for (unsigned cell = threadIdx.x; cell < cells; cell += kThreads)
      if (__ldg(logits + cell) > 0) set.y.add(cell / columns), set.x.add(cell % columns);
    Span* parts = dynamic_shared<Span>();
    set.y = joined(set.y, parts), set.x = joined(set.x, parts + kWarps);
    const float* box = a.d.boxes + 4 * mask;
    area.y = joined(pixels_near(a.p.y, set.y, a.p.crop, box + 1), parts + 2 * kWarps);
    area.x = joined(pixels_near(a.p.x, set.x, a.p.crop, box), parts + 3 * kWarps);
  }
  if (threadIdx.x > 0) return;
  a.areas[mask] = area;
  a.d.windows[mask] =
      area.words() ? MaskWindow{area.y.begin, area.x.begin, area.y.length(), area.x.length(), 0, 0}
                   : MaskWindow{};
}

// One row of a mask in the frame, at any of the grid's columns.
struct Row {
  const float* logits;
  int columns;
  Taps grid, upper, lower;

  TD_INLINE float across(int row, const Taps& x) const {
    return x.mix(__ldg(logits + row * columns + x.first), __ldg(logits + row * columns + x.second));
  }
  TD_INLINE float at(const Taps& x) const {
    return grid.mix(upper.mix(across(upper.first, x), across(upper.second, x)),
                    lower.mix(across(lower.first, x), across(lower.second, x)));
  }
};

// The pixels between two of the grid's columns share their two values.
TD_INLINE unsigned word_of(const Row& row, const MaskAxis& axis, int begin, int count) {
  unsigned word = 0;
  int known = -1;
  float right = 0;
  for (int bit = 0; bit < count;) {
    Taps taps = taps_of(axis.to_grid, begin + bit);
    const float left = taps.first == known ? right : row.at(taps_of(axis.to_cells, taps.first));
    right = taps.second == taps.first ? left : row.at(taps_of(axis.to_cells, taps.second));
    known = taps.second;
    float pixel = begin + bit;
    do {
      word |= unsigned(taps.mix(left, right) > 0) << bit;
      taps.share = place_of(axis.to_grid, ++pixel) - taps.first;
    } while (++bit < count && taps.share < 1);
  }
  return word;
}

__global__ void __launch_bounds__(kThreads, 2) mask_bits_kernel(const Args a) {
  const int mask = blockIdx.y;
  const Area area = a.areas[mask];
  const int words = area.words(), pitch = area.pitch();
  if (int(blockIdx.x) * kThreads >= words) return;

  // A lane's sum has 32 bits: it counts lines, of which a mask has at most 2^18.
  unsigned lines = 0;
  for (int earlier = threadIdx.x % 32; earlier < mask; earlier += 32)
    lines += ceil_div(a.areas[earlier].words(), kLineWords);
  int64_t offset = 0;
  for (int lane = 0; lane < min(mask, 32); ++lane)
    offset += int64_t{kLineWords} * __shfl_sync(kWholeWarp, lines, lane);
  if (blockIdx.x == 0 && threadIdx.x == 0) a.d.windows[mask].offset = offset;
  if (offset + words > a.p.word_capacity) return;

  unsigned any = 0;
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < words; i += kBands * kThreads) {
    const Taps grid = taps_of(a.p.y.to_grid, area.y.begin + i / pitch);
    const Row row{a.logits_of(mask), a.p.columns(), grid, taps_of(a.p.y.to_cells, grid.first),
                  taps_of(a.p.y.to_cells, grid.second)};
    const int begin = area.x.begin + i % pitch * 32;
    const unsigned word = word_of(row, a.p.x, begin, min(area.x.end - begin, 32));
    a.d.words[offset + i] = word;
    any |= word;
  }
  // One write for the block, since each one may cross the bus.
  unsigned* votes = dynamic_shared<unsigned>();
  const unsigned vote = __ballot_sync(kWholeWarp, any != 0);
  if (threadIdx.x % 32 == 0) votes[threadIdx.x / 32] = vote;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 0; warp < kWarps; ++warp) any |= votes[warp];
  if (any) a.d.windows[mask].filled = 1;
}

struct LogitKernels {
  template <class T>
  auto kernel() const {
    return &mask_logits_kernel<T>;
  }
};

}  // namespace

int64_t mask_workspace(const MaskProblem& p) {
  return p.most * int64_t(sizeof(Area) + sizeof(float) * p.cells());
}

cudaError_t launch_masks(const MaskProblem& p, const MaskData& data, cudaStream_t stream) {
  Area* areas = static_cast<Area*>(data.workspace);
  const Args args{p, data, areas, reinterpret_cast<float*>(areas + p.most)};
  const int blocks = ceil_div(p.cells(), kLogitThreads) * ceil_div(p.most, kTogether);
  cudaError_t status =
      launch_kernel(RealTypes::kernel(p.type, LogitKernels{}), blocks, kLogitThreads,
                    p.channels * kTogether * sizeof(float), stream, args);
  if (!status) {
    status = launch_kernel(&mask_windows_kernel, p.most, kThreads, 4 * kWarps * sizeof(Span),
                           stream, args);
  }
  if (status) return status;
  const int needed = ceil_div(p.y.pixels * ceil_div(p.x.pixels, 32), kThreads);
  return launch_kernel(&mask_bits_kernel, dim3(needed < kBands ? needed : kBands, p.most), kThreads,
                       kWarps * sizeof(unsigned), stream, args);
}

}  // namespace trt_deform
