// Ordinary attention. A warp takes a tile of 16 queries of one head through all the keys, a few at
// a time, and shrinks its sums whenever a larger score turns up. Keys and values come from L1.
//
//   channels of a chunk   0..7   8..15  16..23  24..31
//   queries 0 and 8     | lane 0 | lane 1 | lane 2 | lane 3 |   a quad
//   queries 1 and 9     | lane 4 | lane 5 | lane 6 | lane 7 |
//
// A lane reads those channels of the queries and writes those of the output. A head has one chunk
// or two, and the lanes past its end hold zeros.
#include "approximate.cuh"
#include "dense_attn.h"
#include "mma.cuh"
#include "norm_common.cuh"

namespace trt_deform {
namespace {

constexpr int kTileQueries = 16, kChunk = 32, kMostThreads = 256;
enum Product { kSimt, kMma, kMmaTwice };  // a variant's tiling

// With one chunk, the 152 warps of a DETR's decoder are resident on 8 SMs all at once.
// Thor, and mma's loads ahead of time, need more registers than three blocks leave.
TD_HOST_DEVICE constexpr int resident_blocks(Product product, int chunks, int arch = TD_ARCH) {
  return chunks > 1 || product == kMmaTwice ? 1 : product == kSimt && arch < 100 ? 3 : 2;
}

struct Args {
  DenseAttnProblem p;
  DenseAttnData data;
  unsigned warps;  // of a head
  float factor;    // from a product to a power of two
};

// Where a lane's rows start, in elements.
struct Place {
  unsigned quad, member, head, first, stride;

  TD_INLINE Place(const Args& a, int tiles) : quad(threadIdx.x % 32 / 4), member(threadIdx.x % 4) {
    const unsigned warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    head = warp / a.warps, first = warp % a.warps * tiles * kTileQueries + quad;
    stride = a.p.heads * a.p.head_size;
  }
  // A row past the last is read as the last.
  TD_INLINE unsigned row(const Args& a, unsigned index, unsigned rows) const {
    return (blockIdx.y * rows + min(index, rows - 1)) * stride + head * a.p.head_size;
  }
  TD_INLINE unsigned query(const Args& a, int r) const {
    return row(a, first + 8 * r, a.p.queries);
  }
  TD_INLINE unsigned key(const Args& a, unsigned index) const { return row(a, index, a.p.keys); }
  TD_INLINE unsigned channel(int chunk) const { return chunk * kChunk + member * 8; }
};

// A channel past the head's end is read as the first.
TD_INLINE unsigned inside(const Args& a, unsigned channel) {
  return channel < a.p.head_size ? channel : 0;
}

// An online softmax, whose scores arrive in parts.
struct Softmax {
  float top = -INFINITY, total = 0.f;

  // Returns the factor by which all earlier weights shrink.
  TD_INLINE float raise(float score) {
    const float before = top;
    top = fmaxf(top, score);
    const float shrink = power_of_two(before - top);
    total *= shrink;
    return shrink;
  }
  TD_INLINE float weigh(float score) {
    const float weight = power_of_two(score - top);
    total += weight;
    return weight;
  }
};

template <class T>
TD_INLINE void store(const Args& a, const Place& at, int r, int chunk, Run<8> sums, float total) {
  if (at.first + 8 * r >= a.p.queries || at.channel(chunk) >= a.p.head_size) return;
  const float inverse = __fdividef(1.f, total);
  T* to = static_cast<T*>(a.data.output) + (at.query(a, r) + at.channel(chunk));
#pragma unroll
  for (float& sum : sums.v) sum *= inverse;
#pragma unroll
  for (int i = 0; i < 8; i += 16 / sizeof(T)) store16(to + i, sums.v + i);
}

// Each lane of a quad has a part of every product, and all four compute the same softmax.
template <class T, int kChunks>
__global__ void __launch_bounds__(kMostThreads, resident_blocks(kSimt, kChunks))
    simt_kernel(const Args a) {
  constexpr int kKeys = 4 / kChunks;  // for each rescaling
  const Place at(a, 1);
  if (at.head >= a.p.heads) return;
  const auto load = [&](const void* tensor, unsigned row, int c) {
    return Run<8>::load(static_cast<const T*>(tensor) + (row + inside(a, at.channel(c))));
  };
  Run<8> query[2][kChunks] = {}, sums[2][kChunks] = {};
#pragma unroll
  for (int i = 0; i < 2 * kChunks; ++i) {
    if (at.channel(i / 2) < a.p.head_size)
      query[i % 2][i / 2] = load(a.data.query, at.query(a, i % 2), i / 2);
  }

  Softmax softmax[2];
#pragma unroll 1
  for (unsigned first = 0; first < a.p.keys; first += kKeys) {
    float scores[2][kKeys] = {};
#pragma unroll
    for (int k = 0; k < kKeys; ++k) {
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        const Run<8> key = load(a.data.key, at.key(a, first + k), c);
#pragma unroll
        for (int i = 0; i < 16; ++i) scores[i / 8][k] += query[i / 8][c].v[i % 8] * key.v[i % 8];
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float top = -INFINITY;
#pragma unroll
      for (int k = 0; k < kKeys; ++k) {
        const float score = warp_sum(scores[r][k], 1, 4) * a.factor;
        scores[r][k] = first + k < a.p.keys ? score : -INFINITY;
        top = fmaxf(top, scores[r][k]);
      }
      const float shrink = softmax[r].raise(top);
#pragma unroll
      for (int i = 0; i < 8 * kChunks; ++i) sums[r][i / 8].v[i % 8] *= shrink;
    }
#pragma unroll
    for (int k = 0; k < kKeys; ++k) {
      const float weights[] = {softmax[0].weigh(scores[0][k]), softmax[1].weigh(scores[1][k])};
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        const Run<8> value = load(a.data.value, at.key(a, first + k), c);
#pragma unroll
        for (int i = 0; i < 16; ++i) sums[i / 8][c].v[i % 8] += weights[i / 8] * value.v[i % 8];
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kChunks; ++i)
    store<T>(a, at, i % 2, i / 2, sums[i % 2][i / 2], softmax[i % 2].total);
}

// A product's terms may come in any order, so the fragments take the channels as they are loaded.
// Column n of the values' fragment f is channel 4n + f, which leaves a lane its own eight.
// With two tiles of queries a warp loads the keys and values half as often, which L1 limits.
template <int kChunks, int kTiles>
__global__ void __launch_bounds__(kMostThreads, resident_blocks(Product(kTiles), kChunks))
    mma_kernel(const Args a) {
#if TD_ARCH >= 80
  constexpr int kFragments = 4, kKeys = 8 * kFragments;  // for each rescaling
  constexpr int kRows = 2 * kTiles;                      // of a lane
  const Place at(a, kTiles);
  if (at.head >= a.p.heads) return;
  uint4 query[kRows][kChunks] = {};
#pragma unroll
  for (int i = 0; i < kRows * kChunks; ++i) {
    const int r = i % kRows, c = i / kRows;
    const __half* row = static_cast<const __half*>(a.data.query) + at.query(a, r);
    if (at.channel(c) < a.p.head_size) query[r][c] = load16(row + at.channel(c));
  }
  uint4 keys[kFragments][kChunks];
  const auto load_keys = [&](unsigned first) {
#pragma unroll
    for (int i = 0; i < kFragments * kChunks; ++i) {
      const int n = i / kChunks, c = i % kChunks;
      keys[n][c] = load16(static_cast<const __half*>(a.data.key) +
                          (at.key(a, first + 8 * n + at.quad) + inside(a, at.channel(c))));
    }
  };
  load_keys(0);

  Softmax softmax[kRows];
  float sums[kTiles][kChunks][4][4] = {};
#pragma unroll 1
  for (unsigned first = 0; first < a.p.keys; first += kKeys) {
    float scores[kTiles][kFragments][4] = {};
#pragma unroll
    for (int i = 0; i < kTiles * kFragments * kChunks; ++i) {
      const int t = i % kTiles, n = i / kTiles % kFragments, c = i / (kTiles * kFragments);
      const uint4 upper = query[2 * t][c], lower = query[2 * t + 1][c], key = keys[n][c];
      mma(__half{}, scores[t][n], {upper.x, lower.x, upper.y, lower.y}, key.x, key.y);
      mma(__half{}, scores[t][n], {upper.z, lower.z, upper.w, lower.w}, key.z, key.w);
    }
    const unsigned own = first + 2 * at.member;  // the lane's first key
    uint2 values[2 * kFragments][kChunks];
#pragma unroll
    for (int i = 0; i < 2 * kFragments * kChunks; ++i) {
      const int k = i / kChunks, c = i % kChunks;
      values[k][c] =
          load8(static_cast<const __half*>(a.data.value) +
                (at.key(a, own + k / 2 * 8 + k % 2) + inside(a, c * kChunk + 4 * at.quad)));
    }
    // The score of the lane's row r and its key k.
    const auto score = [&](int r, int k) -> float& {
      return scores[r / 2][k / 2][r % 2 * 2 + k % 2];
    };
#pragma unroll
    for (int i = 0; i < kRows * 2 * kFragments; ++i) score(i % kRows, i / kRows) *= a.factor;
    if (first + kKeys > a.p.keys) {
#pragma unroll
      for (int i = 0; i < kRows * 2 * kFragments; ++i) {
        const int k = i / kRows;
        if (own + k / 2 * 8 + k % 2 >= a.p.keys) score(i % kRows, k) = -INFINITY;
      }
    }
    unsigned weights[kTiles][kFragments / 2][4];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float top = score(r, 0);
#pragma unroll
      for (int k = 1; k < 2 * kFragments; ++k) top = fmaxf(top, score(r, k));
      warp_reduce<MaxOp>(top, 1, 4);
      const float shrink = softmax[r].raise(top);
#pragma unroll
      for (int i = 0; i < 8 * kChunks; ++i)
        sums[r / 2][i / 8][i % 4][r % 2 * 2 + i % 8 / 4] *= shrink;
#pragma unroll
      for (int n = 0; n < kFragments; ++n) {
        const float low = softmax[r].weigh(score(r, 2 * n));
        weights[r / 2][n / 2][n % 2 * 2 + r % 2] =
            pack_halves(low, softmax[r].weigh(score(r, 2 * n + 1)));
      }
    }
    load_keys(first + kKeys);
#pragma unroll
    for (int i = 0; i < kFragments / 2 * kChunks * 4; ++i) {
      const int f = i % 4, c = i / 4 % kChunks, n = i / (4 * kChunks);
      const auto both = [&](int k) {
        const uint2 even = values[4 * n + k][c], odd = values[4 * n + k + 1][c];
        return __byte_perm(f < 2 ? even.x : even.y, f < 2 ? odd.x : odd.y, f % 2 ? 0x7632 : 0x5410);
      };
#pragma unroll
      for (int t = 0; t < kTiles; ++t)
        mma(__half{}, sums[t][c][f], weights[t][n], both(0), both(2));
    }
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const float total = warp_sum(softmax[r].total, 1, 4);
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      Run<8> run;
#pragma unroll
      for (int i = 0; i < 8; ++i) run.v[i] = sums[r / 2][c][i % 4][r % 2 * 2 + i / 4];
      store<__half>(a, at, r, c, run, total);
    }
  }
#endif
}

int chunks(const DenseAttnProblem& p) { return ceil_div(p.head_size, kChunk); }
int tiles_of(int product) { return product == kMmaTwice ? 2 : 1; }
int head_warps(const DenseAttnProblem& p, int product) {
  return ceil_div(int64_t{p.queries}, tiles_of(product) * kTileQueries);
}

struct SimtKernels {
  int chunks;

  template <class T>
  auto kernel() const {
    return chunks == 1 ? &simt_kernel<T, 1> : &simt_kernel<T, 2>;
  }
};

}  // namespace

void list_dense_attn_plans(const DenseAttnProblem& p, const Device& device, PlanList& plans) {
  if (!RealTypes::has(p.type)) return;
  const auto add = [&](const char* name, Product product) {
    constexpr double kSecondTile = 0.6;  // its time, beside the first's: empirical
    const int tiles = tiles_of(product);
    for (int threads = kBlockSizes[0]; threads <= kMostThreads; threads *= 2) {
      const int warps = threads / 32;
      const int64_t blocks = ceil_div(int64_t{head_warps(p, product)} * p.heads, warps) * p.batch;
      // The rounds of the busiest SM's four schedulers. Smaller blocks even them out better.
      const double rounds = ceil_div(ceil_div(blocks, device.sm_count) * warps, 4);
      plans.add({name,
                 {1, product, log2_of(threads)},
                 threads,
                 register_bound(kMostThreads, resident_blocks(product, chunks(p), device.arch)),
                 0,
                 blocks,
                 0,
                 rounds * (1 + (tiles - 1) * kSecondTile) + 0.01 * warps});
    }
  };
  if (p.type != Element::kHalf || device.arch < 80) return add("simt", kSimt);
  add("mma", kMma);
  if (chunks(p) == 1) add("mma, 32 queries", kMmaTwice);
}

cudaError_t launch_dense_attn(const DenseAttnProblem& p, const DenseAttnData& data,
                              const Plan& plan, cudaStream_t stream) {
  const int product = plan.variant.tiling;
  auto kernel = RealTypes::kernel(p.type, SimtKernels{chunks(p)});
  if (product == kMma) kernel = chunks(p) == 1 ? &mma_kernel<1, 1> : &mma_kernel<2, 1>;
  if (product == kMmaTwice) kernel = &mma_kernel<1, 2>;
  return launch_kernel(kernel, dim3(plan.blocks / p.batch, p.batch), plan.block_size, 0, stream,
                       Args{p, data, unsigned(head_warps(p, product)), p.scale * kLog2E});
}

}  // namespace trt_deform
