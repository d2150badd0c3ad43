// Two launches. The first, over the whole GPU, lists each image's candidates above the threshold.
// In the second a block for each image takes them best first, a sorted chunk at a time, until it
// has enough boxes or none is left. So NMS sees every candidate that could matter, and no other.
#include <algorithm>

#include "decode.h"
#include "decode_ranking.cuh"

namespace trt_deform {
namespace {

constexpr int kListThreads = 128;
constexpr int kRowLanes = 8;          // share a row whose scores are adjacent: a sector of FP32
constexpr int kMostBuckets = 1024;    // every warp reads them all
constexpr int kMostKeptShared = 768;  // keeps a block within every board's 48 KB

struct Args {
  DecodeProblem p;
  DecodeData data;
  // In the workspace.
  int* listed;
  unsigned* buckets;  // null if a candidate may matter however many are better
  Key* keys;
  float4* kept;       // null if there is room in shared memory
  unsigned capacity;  // each image's keys
  int lanes;          // that share a row
};

TD_INLINE unsigned offset(const Table& t, unsigned row) {
  return t.first + blockIdx.y * t.image_stride + row * t.row_stride;
}

TD_INLINE float cell(const Args& a, const Table& t, unsigned row, unsigned column = 0) {
  const void* const* in = a.data.inputs;  // an index known only at run time would need a stack
  const Reals values{t.input == 0 ? in[0] : t.input == 1 ? in[1] : in[2], t.type};
  return values[offset(t, row) + column * t.column_stride];
}

TD_INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

TD_INLINE void list(const Args& a, float score, unsigned row, unsigned label) {
  if (!(score > a.p.threshold)) return;
  const int place = atomicAdd(a.listed + blockIdx.y, 1);
  a.keys[size_t{blockIdx.y} * a.capacity + place] = key_of(score, row * a.p.classes + label);
  if (a.buckets)
    atomicMax(a.buckets + blockIdx.y * a.p.most + place % a.p.most, __float_as_uint(score));
}

// With no NMS, the listed candidates are dealt into as many buckets as there can be detections, and
// each keeps its best score: what is below all of those has lost. It is zero until all have one.
TD_INLINE float worst_bucket(const Args& a) {
  if (!a.buckets) return 0;
  const volatile unsigned* buckets = a.buckets + blockIdx.y * a.p.most;
  unsigned worst = ~0u;
#pragma unroll 1
  for (int first = threadIdx.x % 32; first < a.p.most; first += 128) {
#pragma unroll
    for (int i = 0; i < 128; i += 32)
      worst = min(worst, unsigned(buckets[min(first + i, a.p.most - 1)]));
  }
#pragma unroll
  for (int step = 1; step < 32; step *= 2)
    worst = min(worst, __shfl_xor_sync(kWholeWarp, worst, step));
  return __uint_as_float(worst);
}

// No smaller value needs listing.
TD_INLINE float least_raw(const Args& a, float worst) {
  constexpr float kMargin = 1e-4f;  // for the sigmoid's rounding
  const float least = fmaxf(worst, a.p.threshold) * (1 - kMargin);
  return a.p.scoring == Scoring::kSigmoid ? logf(least / (1 - least)) : least;
}

// The steps to a cell's neighbours. At the map's edge a step is zero.
struct Steps {
  int left, right, up, down;
};

// Whether just one neighbour is level with the cell, and comes before it.
template <class T>
TD_INLINE bool is_second_of_pair(const T* own, float value, const Steps& to) {
  const auto level = [&](int step) { return int(to_float(own[step]) == value); };
  const auto line = [&](int step) {
    return level(step) + (to.left && level(step + to.left)) + (to.right && level(step + to.right));
  };
  const int earlier = (to.up ? line(to.up) : 0) + (to.left && level(to.left));
  return earlier == 1 && !(to.right && level(to.right)) && !(to.down && line(to.down));
}

template <class T>
TD_INLINE bool is_peak(const T* own, float value, const Steps& to) {
  const auto beside = [&](const T* at) {
    return fmaxf(to_float(at[to.left]), to_float(at[to.right]));
  };
  const auto line = [&](const T* at) { return fmaxf(to_float(*at), beside(at)); };
  const float around = fmaxf(beside(own), fmaxf(line(own + to.up), line(own + to.down)));
  return around == value ? !is_second_of_pair(own, value, to) : !(around > value);
}

template <class T>
TD_INLINE void list_every_class(const Args& a, const T* scores, int row, int lane, bool lists) {
  constexpr int kAtOnce = 4;  // loads in flight
  constexpr int kRounds = 4;  // of those between looks at the buckets, once they have filled
  const DecodeProblem& p = a.p;
  Steps to{};
  if (p.candidates == Candidates::kPeaks) {
    const int x = row % p.map_width, across = p.scores.row_stride, line = across * p.map_width;
    to.left = x > 0 ? -across : 0, to.right = x + 1 < p.map_width ? across : 0;
    to.up = row >= p.map_width ? -line : 0, to.down = row < p.rows - p.map_width ? line : 0;
  }
  T coming[kAtOnce];
  const auto request = [&](int first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      coming[i] = scores[min(first + i * a.lanes, p.classes - 1) * p.scores.column_stride];
  };
  request(lane);
  float worst = 0, least = 0;
  for (int round = 0; round * kAtOnce * a.lanes < p.classes; ++round) {
    const int first = round * kAtOnce * a.lanes + lane;
    if (round % kRounds == 0 || (round < kRounds && worst == 0))
      worst = worst_bucket(a), least = least_raw(a, worst);
    float raw[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) raw[i] = to_float(coming[i]);
    request(first + kAtOnce * a.lanes);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int label = first + i * a.lanes;
      if (!lists || label >= p.classes || !(raw[i] >= least)) continue;
      const T* own = scores + label * p.scores.column_stride;
      if (p.candidates == Candidates::kPeaks && !is_peak(own, raw[i], to)) continue;
      list(a, p.scoring == Scoring::kSigmoid ? sigmoid(raw[i]) : raw[i], row, label);
    }
  }
}

template <class T>
TD_INLINE void list_best_class(const Args& a, const T* scores, int row, int lane, bool lists) {
  const DecodeProblem& p = a.p;
  const auto raw = [&](int label) { return to_float(scores[label * p.scores.column_stride]); };
  const float objectness = p.objectness.input < 0 ? 1 : cell(a, p.objectness, row);
  float best = -INFINITY;
  int label = 0;
#pragma unroll 8
  for (int each = lane; each < p.classes; each += a.lanes) {
    const float value = raw(each) * objectness;
    if (value > best) best = value, label = each;
  }
  for (int step = 1; step < a.lanes; step *= 2) {
    const float value = __shfl_xor_sync(kWholeWarp, best, step);
    const int each = __shfl_xor_sync(kWholeWarp, label, step);
    if (value > best || (value == best && each < label)) best = value, label = each;
  }
  if (p.scoring == Scoring::kSoftmax) {
    const float top = fmaxf(best, raw(p.classes));
    float sum = 0;
    for (int each = lane; each <= p.classes; each += a.lanes) sum += expf(raw(each) - top);
    for (int step = 1; step < a.lanes; step *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, step);
    best = expf(best - top) / sum;
  }
  if (lists && lane == 0)
    list(a, p.scoring == Scoring::kSigmoid ? sigmoid(best) : best, row, label);
}

template <class T>
__global__ void __launch_bounds__(kListThreads, 4) decode_list_kernel(const Args a) {
  const unsigned shift = __ffs(a.lanes) - 1;
  const unsigned own = blockIdx.x * (kListThreads >> shift) + (threadIdx.x >> shift);
  const int row = min(own, a.p.rows - 1u), lane = threadIdx.x & (a.lanes - 1);
  const T* scores = static_cast<const T*>(a.data.inputs[0]) + offset(a.p.scores, row);
  // The whole warp takes part in shuffles, so a lane beyond the last row repeats it unlisted.
  if (a.p.candidates == Candidates::kBestClass) {
    list_best_class(a, scores, row, lane, own == unsigned(row));
  } else {
    list_every_class(a, scores, row, lane, own == unsigned(row));
  }
}

struct alignas(16) Chunk {
  float4 boxes[kChunk];  // corners, in the network's pixels
  int labels[kChunk];
  Ranking ranking;
  unsigned open[kChunk / 32];  // a bit for each candidate that is neither kept nor suppressed yet
  // The best 32 of those, and for each a bit for every one of them that it overlaps.
  int tile[32];
  unsigned rivals[32];
};

TD_INLINE float4 box_of(const Args& a, unsigned row) {
  const DecodeProblem& p = a.p;
  const auto column = [&](int i) { return cell(a, p.boxes, row, i); };
  float4 b;
  if (p.candidates == Candidates::kPeaks) {
    const auto shift = [&](int i) { return p.shifts.input < 0 ? 0.5f : cell(a, p.shifts, row, i); };
    b = make_float4(row % p.map_width + shift(0), row / p.map_width + shift(1), column(0),
                    column(1));
  } else {
    b = make_float4(column(0), column(1), column(2), column(3));
  }
  if (!p.corners) b = make_float4(b.x - b.z / 2, b.y - b.w / 2, b.x + b.z / 2, b.y + b.w / 2);
  return make_float4(b.x * p.unit_x, b.y * p.unit_y, b.z * p.unit_x, b.w * p.unit_y);
}

// False if either box is empty, has its corners swapped, or is not finite.
TD_INLINE bool overlaps(const float4& a, const float4& b, float iou) {
  const float width = fminf(a.z, b.z) - fmaxf(a.x, b.x), height = fminf(a.w, b.w) - fmaxf(a.y, b.y);
  const float shared = width * height;
  const float both = (a.z - a.x) * (a.w - a.y) + (b.z - b.x) * (b.w - b.y);
  return width > 0 && height > 0 && shared > iou * (both - shared);
}

TD_INLINE void write_row(const Args& a, int rank, float4 box, float score, int label, int row) {
  const unsigned at = blockIdx.y * a.p.most + rank;
  reinterpret_cast<float4*>(a.data.boxes)[at] = box;
  a.data.scores[at] = score, a.data.labels[at] = label, a.data.rows[at] = row;
}

TD_INLINE void write_detection(const Args& a, const Chunk& s, int candidate, int rank) {
  float4 b = s.boxes[candidate];
  if (a.data.placements) {
    const Placement at = a.data.placements[blockIdx.y];
    const auto in_frame = [&](float value, float start, float span, float extent) {
      value = (value - start) * (extent / span);
      return !a.p.clip ? value : value < 0 ? 0 : value > extent ? extent : value;  // NaN shows
    };
    const float across = a.p.span_x ? a.p.span_x : at.columns;
    const float down = a.p.span_y ? a.p.span_y : at.rows;
    b = make_float4(
        in_frame(b.x, at.left, across, at.width), in_frame(b.y, at.top, down, at.height),
        in_frame(b.z, at.left, across, at.width), in_frame(b.w, at.top, down, at.height));
  }
  const Key key = s.ranking.keys[candidate];
  write_row(a, rank, b, score_of(key), s.labels[candidate], index_of(key) / a.p.classes);
}

struct Kept {
  float4* boxes;
  int* labels;
};

// The lanes whose `theirs` is this lane's `label`, in the lowest `bits` bits.
TD_INLINE unsigned lanes_with_label(int theirs, int label, int bits) {
  unsigned lanes = kWholeWarp;
#pragma unroll 1
  for (int bit = 1; bit < 1 << bits; bit *= 2)
    lanes &= __ballot_sync(kWholeWarp, theirs & bit) ^ (label & bit ? 0 : kWholeWarp);
  return lanes;
}

// Closes the candidates before `start`, and those that the kept boxes from `first` on suppress.
TD_INLINE void close_candidates(const Args& a, Chunk& s, Kept kept, int first, int end, int start) {
  const int lane = threadIdx.x % 32;
  const int bits = 32 - __clz(a.p.labels.input < 0 ? a.p.classes - 1 : kMostLabel);
#pragma unroll 1
  for (int i = threadIdx.x; i < kChunk; i += blockDim.x) {
    const unsigned word = s.open[i / 32];
    if (!word) continue;
    bool open = word >> lane & 1 && i >= start;
    const int label = open ? s.labels[i] : -1;
    const float4 box = s.boxes[open ? i : 0];
#pragma unroll 1
    for (int lead = first; lead < end; lead += 32) {
      const bool exists = lead + lane < end;
      const int theirs = exists ? kept.labels[lead + lane] : 0;
      const unsigned kin =
          __ballot_sync(kWholeWarp, exists) & lanes_with_label(theirs, label, bits);
      for (unsigned left = kin; left && open; left &= left - 1)
        if (overlaps(kept.boxes[lead + __ffs(left) - 1], box, a.p.iou)) open = false;
    }
    const unsigned left = __ballot_sync(kWholeWarp, open);
    __syncwarp();
    if (lane == 0) s.open[i / 32] = left;
  }
}

// Lists the best open candidates in s.tile, and says how many.
TD_INLINE int fill_tile(Chunk& s) {
  const int lane = threadIdx.x % 32, own = __popc(s.open[lane]), sum = running_sum(own);
#pragma unroll 1
  for (int i = threadIdx.x; i < kChunk; i += blockDim.x) {
    const unsigned word = s.open[i / 32];
    const int place = __shfl_sync(kWholeWarp, sum - own, i / 32) + __popc(word & lanes_before());
    if (word >> lane & 1 && place < 32) s.tile[place] = i;
  }
  return min(__shfl_sync(kWholeWarp, sum, 31), 32);
}

// Greedy NMS of a sorted chunk, after `count` boxes; gives their new number. It settles the best 32
// open candidates among themselves, and then holds all the others against those that it kept.
template <bool kInWorkspace>
TD_INLINE int suppress(const Args& a, Chunk& s, int count) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  Kept kept{reinterpret_cast<float4*>(&s + 1)};
  kept.labels = reinterpret_cast<int*>(kept.boxes + a.p.most);
  if (kInWorkspace) kept = {a.kept + blockIdx.y * a.p.most, a.data.labels + blockIdx.y * a.p.most};
  int* chosen = s.ranking.bins;  // this chunk's kept candidates; the ranking is done with them
  const int earlier = count;
#pragma unroll 1
  for (int tested = 0, start = 0; count < a.p.most;) {
    close_candidates(a, s, kept, tested, count, start);
    __syncthreads();
    const int size = fill_tile(s);
    if (!size) break;
    __syncthreads();

    const int own = s.tile[min(lane, size - 1)], label = s.labels[own];
    const float4 box = s.boxes[own];
#pragma unroll 1
    for (int i = warp; i < size; i += warps) {
      const int other = s.tile[i];
      const unsigned rivals = __ballot_sync(
          kWholeWarp, s.labels[other] == label && overlaps(box, s.boxes[other], a.p.iou));
      if (lane == 0) s.rivals[i] = rivals;
    }
    __syncthreads();

    // Each round settles at least one more lane, and usually all.
    const unsigned better = lane < size ? s.rivals[lane] & lanes_before() : 0;
    unsigned keep = 0, before;
    do {
      before = keep;
      keep = __ballot_sync(kWholeWarp, lane < size && !(better & before));
    } while (keep != before);
    const int rank = count + __popc(keep & lanes_before());
    if (warp == 0 && keep >> lane & 1 && rank < a.p.most)
      kept.boxes[rank] = box, kept.labels[rank] = label, chosen[rank - earlier] = own;
    tested = count, count = min(count + __popc(keep), a.p.most), start = s.tile[size - 1] + 1;
    __syncthreads();
  }
  for (int i = threadIdx.x; i < count - earlier; i += blockDim.x)
    write_detection(a, s, chosen[i], earlier + i);
  __syncthreads();
  return count;
}

__global__ void TD_ANY_BLOCK decode_select_kernel(const Args a) {
  Chunk& s = *dynamic_shared<Chunk>();
  const DecodeProblem& p = a.p;
  const float height = a.data.placements ? a.data.placements[blockIdx.y].height : 1;
  const int listed = height > 0 ? a.listed[blockIdx.y] : 0;
  const Key* keys = a.keys + size_t{blockIdx.y} * a.capacity;
  const Key lowest = key_of(fabsf(p.threshold), ~0u);
  Key high = key_of(INFINITY, 0);
  int kept = 0;
  for (int left = listed; left && kept < p.most;) {
    const int most = p.iou < 1 ? kChunk : min(2 * (p.most - kept), kChunk);
    const Key low =
        left > most ? raised_bound(s.ranking, keys, listed, lowest, high, most) : lowest;
    const int count = sort_range(s.ranking, keys, listed, low, high);
    left -= count, high = low - 1;

    const int needed = p.iou < 1 ? count : min(count, p.most - kept);
    for (int i = threadIdx.x; i < needed; i += blockDim.x) {
      const unsigned index = index_of(s.ranking.keys[i]), row = index / p.classes;
      s.boxes[i] = box_of(a, row);
      s.labels[i] = p.labels.input < 0 ? index - row * p.classes
                                       : int(fminf(fmaxf(cell(a, p.labels, row), 0), kMostLabel));
      if (p.iou >= 1) write_detection(a, s, i, kept + i);
    }
    if (threadIdx.x < kChunk / 32) {
      const int beyond = count - 32 * int(threadIdx.x);
      s.open[threadIdx.x] = beyond >= 32 ? ~0u : beyond > 0 ? (1u << beyond) - 1 : 0;
    }
    __syncthreads();
    kept = p.iou >= 1 ? kept + needed
           : a.kept   ? suppress<true>(a, s, kept)
                      : suppress<false>(a, s, kept);
  }
  for (int i = kept + threadIdx.x; i < p.most; i += blockDim.x)
    write_row(a, i, make_float4(0, 0, 0, 0), 0, 0, 0);
  if (threadIdx.x == 0) a.data.counts[blockIdx.y] = height < 0 ? -1 : kept;
}

struct ListKernels {
  template <class T>
  auto kernel() const {
    return &decode_list_kernel<T>;
  }
};

bool keeps_in_workspace(const DecodeProblem& p) { return p.iou < 1 && p.most > kMostKeptShared; }

bool has_buckets(const DecodeProblem& p) {
  return p.iou >= 1 && p.candidates != Candidates::kBestClass && p.most <= kMostBuckets;
}

// Where its parts start, in bytes.
struct Workspace {
  int64_t capacity, keys, kept, end;

  explicit Workspace(const DecodeProblem& p)
      : capacity(int64_t{p.rows} * (p.candidates == Candidates::kBestClass ? 1 : p.classes)),
        keys(round_up(int64_t{4} * p.batch * (1 + p.most * has_buckets(p)), 16)),
        kept(round_up(keys + int64_t{sizeof(Key)} * p.batch * capacity, 16)),
        end(kept + int64_t{sizeof(float4)} * p.batch * p.most * keeps_in_workspace(p)) {}
};

}  // namespace

int64_t decode_workspace(const DecodeProblem& p) { return Workspace(p).end; }

void list_decode_plans(const DecodeProblem& p, const Device&, PlanList& plans) {
  if (!RealTypes::has(p.scores.type)) return;
  const int kept = p.iou < 1 && !keeps_in_workspace(p) ? p.most : 0;
  for (const int threads : kBlockSizes) {
    plans.add({"chunks",
               {1, 0, log2_of(threads)},
               threads,
               register_bound(1024, 1),
               int(sizeof(Chunk) + kept * (sizeof(float4) + sizeof(int))),
               p.batch,
               decode_workspace(p),
               1.0 / threads});  // one block does an image's work
  }
}

cudaError_t launch_decode(const DecodeProblem& p, const DecodeData& data, const Plan& plan,
                          cudaStream_t stream) {
  const Workspace parts(p);
  char* workspace = static_cast<char*>(data.workspace);
  const int lanes = p.scores.column_stride == 1 && p.classes >= kRowLanes ? kRowLanes : 1;
  const Args args{
      p,
      data,
      reinterpret_cast<int*>(workspace),
      has_buckets(p) ? reinterpret_cast<unsigned*>(workspace) + p.batch : nullptr,
      reinterpret_cast<Key*>(workspace + parts.keys),
      keeps_in_workspace(p) ? reinterpret_cast<float4*>(workspace + parts.kept) : nullptr,
      unsigned(parts.capacity),
      lanes};
  cudaError_t status = cudaMemsetAsync(workspace, 0, parts.keys, stream);
  if (!status)
    status = launch_kernel(RealTypes::kernel(p.scores.type, ListKernels{}),
                           dim3(ceil_div(int64_t{p.rows}, kListThreads / lanes), p.batch),
                           kListThreads, 0, stream, args);
  return status ? status
                : launch_kernel(&decode_select_kernel, dim3(1, p.batch), plan.block_size,
                                plan.shared_bytes, stream, args);
}

}  // namespace trt_deform
