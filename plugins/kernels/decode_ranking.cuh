// A block takes the next best keys from an unordered list, and sorts them in shared memory.
#pragma once

#include "memory.cuh"

namespace trt_deform {

// A candidate: the bits of its score, which is positive, above its inverted index. No two are
// equal, and the larger is the better, or of equal scores the earlier.
using Key = unsigned long long;

TD_INLINE Key key_of(float score, unsigned index) {
  return Key{__float_as_uint(score)} << 32 | ~index;
}
TD_INLINE float score_of(Key key) { return __uint_as_float(key >> 32); }
TD_INLINE unsigned index_of(Key key) { return ~unsigned(key); }

constexpr int kChunk = 1024;  // the most keys that are sorted at once
constexpr int kBinBits = 10;  // a warp searches the bins in two steps of 32

struct Ranking {
  Key keys[kChunk];
  int bins[1 << kBinBits];
  int count, full_bin, before_it;
};

TD_INLINE unsigned lanes_before() { return (1u << threadIdx.x % 32) - 1; }

// Over the warp's lanes, up to this one.
TD_INLINE int running_sum(int sum) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, sum, step);
    if (lane >= step) sum += earlier;
  }
  return sum;
}

// The first lane at which the lanes' running sum exceeds `room`, which loses the sum before it.
TD_INLINE int first_beyond(int count, int& room) {
  const int sum = running_sum(count);
  const int found = __ffs(__ballot_sync(kWholeWarp, sum > room)) - 1;
  room -= __shfl_sync(kWholeWarp, sum - count, found);
  return found;
}

// Calls use(key) for those from `low` to `high`, each in one thread of the block.
template <class Use>
TD_INLINE void for_keys(const Key* keys, unsigned count, Key low, Key high, Use use) {
  constexpr int kAtOnce = 4;  // loads in flight
#pragma unroll 1
  for (unsigned first = threadIdx.x; first < count; first += kAtOnce * blockDim.x) {
    Key own[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) own[i] = __ldg(keys + min(first + i * blockDim.x, count - 1));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * blockDim.x < count && high - own[i] <= high - low) use(own[i]);
    }
  }
}

// A radix select. More than `most` keys lie from `low` to `high`. It raises `low` until at most
// that many do, and at least half as many.
TD_INLINE Key raised_bound(Ranking& s, const Key* keys, int count, Key low, Key high, int most) {
  for (int above = 0;;) {
    const int shift = max(64 - __clzll(high - low) - kBinBits, 0);
    for (int i = threadIdx.x; i < 1 << kBinBits; i += blockDim.x) s.bins[i] = 0;
    __syncthreads();
    for_keys(keys, count, low, high,
             [&](Key key) { atomicAdd(s.bins + ((high - key) >> shift), 1); });
    __syncthreads();
    if (threadIdx.x < 32) {
      const int lane = threadIdx.x;
      int sum = 0, room = most - above;
#pragma unroll 8
      for (int i = 0; i < 32; ++i) sum += s.bins[32 * lane + (i + lane) % 32];  // a bank each
      const int group = 32 * first_beyond(sum, room);
      const int bin = group + first_beyond(s.bins[group + lane], room);
      if (lane == 0) s.full_bin = bin, s.before_it = most - room;
    }
    __syncthreads();
    above = s.before_it;
    high -= Key(s.full_bin) << shift;
    if (2 * above >= most) return high + 1;
    low = high - min(high - low, (Key{1} << shift) - 1);
  }
}

// Leaves the keys from `low` to `high` in s.keys, best first, and says how many they are.
TD_INLINE int sort_range(Ranking& s, const Key* keys, int count, Key low, Key high) {
  if (threadIdx.x == 0) s.count = 0;
  for (int i = threadIdx.x; i < kChunk; i += blockDim.x) s.keys[i] = 0;
  __syncthreads();
  for_keys(keys, count, low, high, [&](Key key) { s.keys[atomicAdd(&s.count, 1)] = key; });
  __syncthreads();
  // A bitonic sort, up to the next power of two.
  const int found = s.count, pairs = found > 1 ? 1 << (31 - __clz(found - 1)) : 0;
  const auto order = [&](int pair, int run, int gap) {
    const int i = 2 * pair - (pair & (gap - 1));
    const Key a = s.keys[i], b = s.keys[i + gap];
    if ((a < b) == !(pair & run)) s.keys[i] = b, s.keys[i + gap] = a;
  };
  for (int run = 1; run <= pairs; run *= 2) {
    for (int gap = run; gap > 32; gap /= 2) {
      for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) order(pair, run, gap);
      __syncthreads();
    }
    // From a gap of 32 down, a warp's pairs are the same 64 keys.
    for (int pair = threadIdx.x; pair < max(pairs, 32); pair += blockDim.x) {
#pragma unroll
      for (int gap = 32; gap; gap /= 2) {
        if (gap > run) continue;
        order(pair, run, gap);
        __syncwarp();
      }
    }
    if (run >= 32 || run == pairs) __syncthreads();
  }
  return found;
}

}  // namespace trt_deform
