// How the attention kernels deal out their work. A block takes neighbouring queries of a few heads.
//
//                  head 0            head 1
//             slice 0  slice 1  slice 0  slice 1   ...    a column is one slice of one head
//           +--------+--------+--------+--------+
//   query 0 |  team     team  |                 |         a team (gather.cuh) sums the P points
//   query 1 |  team     team  |     block       |         of one query in one column
//           +-----------------+-----------------+
//   query 2 |      block      |     block       |         grid: (queries, columns, images)
//
// A block first fills two tables in shared memory: each point's level, and each row's query.
#pragma once

#include "deform_attn.h"
#include "gather.cuh"

namespace trt_deform {
namespace attention {

struct Args {
  AttnProblem p;
  AttnData data;
  int slices, team_shift, column_shift;
};

// What a block works out once for each of the P points, since level sizes are on the GPU.
struct alignas(16) Point {
  float height, width;
  unsigned start;   // the level's first pixel
  unsigned anchor;  // where this point's reference is within a query's
  uint2 steps;
  float box_factor;
  float usable;  // 1, or 0 for a level that does not fit in the value tensor
};

TD_INLINE Point describe_point(const Args& a, int point) {
  const AttnProblem& p = a.p;
  // Each level's count is loaded once. With level_points indexed in the loop's test, its step and
  // after it, CUDA 11.2 copies all of the kernel's arguments to each thread's local memory.
  int level = 0, count = p.level_points[0];
  int64_t start = 0;
  for (; point >= count; point -= count, count = p.level_points[++level]) {
    start += int64_t{max(a.data.shapes[2 * level], 0)} * max(a.data.shapes[2 * level + 1], 0);
    start = min(start, int64_t{p.pixels});
  }
  int height = a.data.shapes[2 * level], width = a.data.shapes[2 * level + 1];
  const bool usable = height > 0 && width > 0 && start + int64_t{height} * width <= p.pixels;
  if (!usable) height = width = 1, start = 0;

  const unsigned pixel = p.pitch;
  unsigned anchor = p.reference_levels > 1 ? level * p.reference_width : 0;
  if (p.reference == Reference::kPoints) anchor += 2 * point % p.reference_width;
  return {float(height),
          float(width),
          unsigned(start),
          anchor,
          make_uint2(width > 1 ? pixel : 0, height > 1 ? width * pixel : 0),
          __fdividef(p.box_scale, count),
          usable ? 1.f : 0.f};
}

// In an encoder the queries are the levels' pixels, and are best taken patch by patch. This is a
// permutation whatever the shapes hold, so it cannot change the result.
TD_INLINE int query_at(const Args& a, int i) {
  if (a.p.queries != a.p.pixels) return i;
  for (int level = 0, start = 0; level < a.p.levels; ++level) {
    const int height = a.data.shapes[2 * level], width = a.data.shapes[2 * level + 1];
    if (height <= 0 || width <= 0 || width >= 1 << 28) break;
    if (int64_t{height} * width > a.p.queries - start) break;
    if (i < start + height * width) {
      const int2 place = strip_order(i - start, height, width);
      return start + place.y * width + place.x;
    }
    start += height * width;
  }
  return i;
}

TD_INLINE Span nearest_span(float fraction, float offset, float size, float last) {
  const float position = fmaf(fraction, size, offset + 0.5f);
  const float pixel = fminf(fmaxf(truncf(position), 0.f), last);
  return span_at_pixel(pixel, isfinite(position) ? 0.f : CUDART_NAN_F, size);
}

// What a point's offsets start from, and their unit in pixels.
struct Anchor {
  float2 fraction, scale;
};

// The samples of one query and head.
struct Source {
  const Args& a;
  const Point* points;
  unsigned locations, weights, reference;  // indices of this query's first ones

  TD_INLINE Reals location_data() const { return {a.data.locations, a.p.locations_type}; }
  TD_INLINE Reals weight_data() const { return {a.data.weights, a.p.weights_type}; }
  TD_INLINE float logit(int s) const { return weight_data()[weights + s]; }
  TD_INLINE float weight(const RawSample& raw) const { return weight_data().value(raw.weight); }
  TD_INLINE uint2 steps(int s) const { return points[s].steps; }

  TD_INLINE RawSample load(int s) const {
    const Reals data = location_data();
    return {data.bits(locations + 2 * s), data.bits(locations + 2 * s + 1),
            weight_data().bits(weights + s)};
  }

  TD_INLINE Anchor anchor(const Point& point) const {
    if (a.p.reference == Reference::kNone) return {};
    const float2* at = reinterpret_cast<const float2*>(a.data.reference + reference + point.anchor);
    const float2 fraction = __ldg(at);
    if (a.p.reference == Reference::kPoints) return {fraction, {1.f, 1.f}};
    const float2 box = __ldg(at + 1);
    return {fraction,
            {box.x * point.box_factor * point.width, box.y * point.box_factor * point.height}};
  }

  TD_INLINE Sample locate(const Point& point, const Anchor& from, float2 given,
                          int discrete) const {
    const bool absolute = a.p.reference == Reference::kNone;
    const float2 fraction = absolute ? given : from.fraction;
    const float2 offset =
        absolute ? float2{} : float2{given.x * from.scale.x, given.y * from.scale.y};
    Span y, x;
    if (discrete) {
      const float columns = discrete == 2 ? fminf(point.width, point.height) : point.width;
      y = nearest_span(fraction.y, offset.y, point.height, point.height - 1.f);
      x = nearest_span(fraction.x, offset.x, point.width, columns - 1.f);
    } else {
      y = span_at_fraction(fraction.y, offset.y, point.height);
      x = span_at_fraction(fraction.x, offset.x, point.width);
    }
    y.near *= point.usable;
    return {(point.start + x.first) * a.p.pitch + y.first * point.steps.y, y, x};
  }

  TD_INLINE Sample locate(int s, const RawSample& raw) const {
    const Point point = points[s];
    const Reals data = location_data();
    return locate(point, anchor(point), {data.value(raw.x), data.value(raw.y)}, a.p.discrete);
  }
};

// What one thread sums, and where.
template <class T>
struct Task {
  Source source;
  const T* values;
  unsigned at, own;  // as gather_sum takes them
};

// Every thread of a block must call this.
template <class Channels, int kLanes>
TD_INLINE Task<typename Channels::T> take_task(const Args& a) {
  using T = typename Channels::T;
  const AttnProblem& p = a.p;
  extern __shared__ uint4 shared[];
  Point* points = reinterpret_cast<Point*>(shared);
  int* queries = reinterpret_cast<int*>(points + p.points);

  // The two tables are filled from opposite ends of the block, so by different warps.
  const int block_queries = blockDim.x >> (a.team_shift + a.column_shift);
  const int first_query = blockIdx.x * block_queries;
  for (int i = blockDim.x - 1 - threadIdx.x; i < p.points; i += blockDim.x)
    points[i] = describe_point(a, i);
  if (threadIdx.x < block_queries) {
    queries[threadIdx.x] = query_at(a, min(first_query + threadIdx.x, p.queries - 1u));
  }
  __syncthreads();

  const int team = threadIdx.x >> a.team_shift, slot = team >> a.column_shift;
  const int column = (blockIdx.y << a.column_shift) + (team & ((1 << a.column_shift) - 1));
  int head = a.slices == 1 ? column : column / a.slices;
  const int index = (column - head * a.slices) * kLanes + threadIdx.x % kLanes;
  const bool exists = first_query + slot < p.queries && head < p.heads;
  head = min(head, p.heads - 1);
  const Share share = share_of<Channels>(index, head, p.head_size);

  const unsigned image = blockIdx.z, query = queries[slot];
  const unsigned row = (image * p.queries + query) * p.heads + head;
  const unsigned anchors = (p.reference_batch > 1 ? image * p.queries : 0) + query;
  const Source source{a, points, row * p.points * (p.packed ? 3 : 2),
                      (p.packed ? 3 * row + 2 : row) * p.points,
                      anchors * p.reference_levels * p.reference_width};
  const T* values =
      static_cast<const T*>(a.data.value) +
      (image * p.pixels * p.pitch + p.first_channel + head * p.head_size + share.first);
  return {source, values, exists && share.own ? row * p.head_size + share.first : kNowhere,
          share.own};
}

// Requantizes INT8's integer sums to the output's scale.
template <class T>
TD_INLINE float output_factor(const AttnProblem& p) {
  return std::is_integral<T>::value ? p.scale_ratio / 65536.f : 1.f;
}

}  // namespace attention
}  // namespace trt_deform
