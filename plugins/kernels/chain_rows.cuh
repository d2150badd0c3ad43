// A chain's steps other than products. Row r belongs to warp r mod warps in all of them, so they
// need no barrier between them. A thread works on quads: four neighbouring columns of a row.
#pragma once

#include "approximate.cuh"
#include "chain.h"
#include "warp_reduce.cuh"

namespace trt_deform {
namespace chain {

struct Args {
  ChainData data;
  int rows, block_rows;
  ChainProgram program;
};

// What a thread knows of its block.
struct Block {
  const Args& args;
  char* memory;
  int first, rows;  // those that exist
  int warp, warps, lane;

  // Keeps the addresses of a thread's many rows from being computed early, and held in registers.
  TD_INLINE void refresh() { lane = fresh_thread_index() % 32; }

  TD_INLINE char* at(Slot slot, int row, int column) const {
    return memory + (row * args.program.pitch + slot.offset + column * slot.bytes);
  }
  TD_INLINE const float* vectors(const Instruction& in) const {
    return args.data.vectors + in.vectors * kChainTile;
  }
};

TD_INLINE void unpack(float (&quad)[4], uint2 halves) {
  const float2 low = __half22float2(as_half2(halves.x)), high = __half22float2(as_half2(halves.y));
  quad[0] = low.x, quad[1] = low.y, quad[2] = high.x, quad[3] = high.y;
}
TD_INLINE void unpack(float (&quad)[4], float4 v) {
  quad[0] = v.x, quad[1] = v.y, quad[2] = v.z, quad[3] = v.w;
}
TD_INLINE void load_quad(float (&quad)[4], const float* constants) {
  unpack(quad, __ldg(reinterpret_cast<const float4*>(constants)));
}

// `Rows` says which row each of a thread's quads is in, and whether shared memory has that row
// and the tensors do.
// Calls use(i, quad) for each.
template <int kCount, class Rows, class Use>
TD_INLINE void read(const Block& block, Slot slot, const Rows& rows, int column, Use use) {
  if (slot.bytes == 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint2* from = reinterpret_cast<const uint2*>(block.at(slot, rows[i], column));
      float quad[4];
      unpack(quad, rows.has(i) ? *from : uint2{});
      use(i, quad);
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float4* from = reinterpret_cast<const float4*>(block.at(slot, rows[i], column));
    float quad[4];
    unpack(quad, rows.has(i) ? *from : float4{});
    use(i, quad);
  }
}

template <int kCount, class Rows>
TD_INLINE void load(float (&v)[kCount][4], const Block& block, Slot slot, const Rows& rows,
                    int column) {
  read<kCount>(block, slot, rows, column, [&](int i, const float (&quad)[4]) {
#pragma unroll
    for (int e = 0; e < 4; ++e) v[i][e] = quad[e];
  });
}

// To the instruction's slot, its output, or both.
template <int kCount, class Rows>
TD_INLINE void store(const float (&v)[kCount][4], const Block& block, const Instruction& in,
                     const Rows& rows, int column) {
  if (in.to.bytes == 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (rows.has(i)) store8(reinterpret_cast<__half*>(block.at(in.to, rows[i], column)), v[i]);
    }
  } else if (in.to.bytes) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (rows.has(i)) store16(reinterpret_cast<float*>(block.at(in.to, rows[i], column)), v[i]);
    }
  }
  if (in.tensor < 0 || column >= in.width) return;
  void* output = block.args.data.outputs[in.tensor];
  const unsigned start = block.first * in.width + column;
  if (in.fp32) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (rows.exists(block, i))
        store16(static_cast<float*>(output) + (start + rows[i] * in.width), v[i]);
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (rows.exists(block, i))
      store8(static_cast<__half*>(output) + (start + rows[i] * in.width), v[i]);
  }
}

// Calls f(value, e) for element e of each quad, and keeps its results.
template <int kCount, class Function>
TD_INLINE void transform(float (&v)[kCount][4], Function f) {
#pragma unroll
  for (auto& quad : v) {
#pragma unroll
    for (int e = 0; e < 4; ++e) quad[e] = f(quad[e], e);
  }
}

TD_INLINE float sigmoid(float x) { return reciprocal(1.f + power_of_two(-kLog2E * x)); }

// With Abramowitz and Stegun's 7.1.26 for erf, which is within 1.5e-7.
TD_INLINE float gelu(float x) {
  const float t = reciprocal(fmaf(fabsf(x), 0.231641888f, 1.f));
  const float series =
      0.127414796f +
      t * (-0.142248368f + t * (0.710706871f + t * (-0.726576013f + t * 0.530702714f)));
  return fmaxf(x, 0.f) - fabsf(x) * t * series * power_of_two(-0.5f * kLog2E * x * x);
}

// The hardware's sine is accurate only from -pi to pi. 2 pi is subtracted in two parts.
TD_INLINE float sine(float x) {
  const float turns = rintf(x * 0.159154943f);
  return __sinf(fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, x)));
}

// Those that a product can end with. Any other kind changes nothing.
template <int kCount>
TD_INLINE void activate(float (&v)[kCount][4], StepKind kind) {
  if (kind == StepKind::kRelu) {
    transform(v, [](float x, int) { return fmaxf(x, 0.f); });
  } else if (kind == StepKind::kGelu) {
    transform(v, [](float x, int) { return gelu(x); });
  } else if (kind == StepKind::kSilu || kind == StepKind::kSigmoid) {
    transform(v, [&](float x, int) { return sigmoid(x) * (kind == StepKind::kSilu ? x : 1.f); });
  } else if (kind == StepKind::kSin) {
    transform(v, [](float x, int) { return sine(x); });
  }
}

// A warp's lanes form teams, each as wide as a row's items if it can be. A team takes kCount of the
// warp's rows at once, so that their loads and shuffles overlap. In place of a row beyond the last
// it does its first again, with the same result: a test for each load and store would cost more.
template <int kCount>
struct Team {
  int shift, lanes, lane;
  int rows[kCount];
  bool is_active;

  TD_INLINE Team(const Block& block, int items)
      : shift(items <= 8    ? 3
              : items <= 16 ? 4
                            : 5),
        lanes(1 << shift),
        lane(block.lane & (lanes - 1)) {}
  TD_INLINE int operator[](int i) const { return rows[i]; }
  TD_INLINE bool has(int) const { return true; }
  TD_INLINE bool exists(const Block&, int) const { return true; }

  // All of the warp's lanes make the same number of calls.
  template <class Work>
  TD_INLINE void for_batches(const Block& block, Work work) {
    const int step = block.warps << (5 - shift);
#pragma unroll 1
    for (int lead = block.warp; lead < block.rows; lead += kCount * step) {
      const int first = lead + (block.lane >> shift) * block.warps;
      is_active = first < block.rows;
      rows[0] = is_active ? first : lead;
#pragma unroll
      for (int i = 1; i < kCount; ++i)
        rows[i] = first + i * step < block.rows ? first + i * step : rows[0];
      work();
    }
  }

  // Calls work(column) for this thread's quads below `end`.
  template <class Work>
  TD_INLINE void for_quads(int end, Work work) const {
#pragma unroll 1
    for (int column = is_active ? 4 * lane : end; column < end; column += 4 * lanes) work(column);
  }
};

// The sums are of differences from the row's first value, so a large mean cancels nothing.
template <int kCount>
TD_INLINE void normalise(const Block& block, const Instruction& in) {
  const int width = in.width, padded = round_up(width, kChainTile);
  const float* constants = block.vectors(in);
  const float epsilon = __ldg(constants + 2 * padded), share = reciprocal(width);
  Team<kCount> team(block, padded / 4);
  team.for_batches(block, [&] {
    // The constants come from L2, so they are loaded two turns ahead.
    struct Constants {
      float scale[4], bias[4];
    };
    const auto constants_at = [&](int column) {
      Constants c;
      column = min(column, padded - 4);
      load_quad(c.scale, constants + column), load_quad(c.bias, constants + padded + column);
      return c;
    };
    const int own = team.is_active ? 4 * team.lane : 0, turn = 4 * team.lanes;
    Constants now = constants_at(own), next = constants_at(own + turn);
    float centre[kCount], sums[2 * kCount] = {};
    read<kCount>(block, in.a, team, 0, [&](int i, const float (&quad)[4]) { centre[i] = quad[0]; });
    team.for_quads(width, [&](int column) {
      read<kCount>(block, in.a, team, column, [&](int i, const float (&quad)[4]) {
#pragma unroll
        for (const float value : quad) {
          const float difference = value - centre[i];
          sums[i] += difference, sums[kCount + i] += difference * difference;
        }
      });
    });
    __syncwarp();  // the result may replace the first value
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      if (distance < 8 || distance < team.lanes) butterfly<SumOp>(sums, distance);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float mean = sums[i] * share;
      centre[i] += mean;
      sums[i] = rsqrtf(fmaxf(sums[kCount + i] * share - mean * mean, 0.f) + epsilon);
    }
    team.for_quads(padded, [&](int column) {
      float v[kCount][4];
      read<kCount>(block, in.a, team, column, [&](int i, const float (&quad)[4]) {
#pragma unroll
        for (int e = 0; e < 4; ++e)
          v[i][e] = (quad[e] - centre[i]) * sums[i] * now.scale[e] + now.bias[e];
      });
      now = next;
      if (column + 2 * turn < padded) next = constants_at(column + 2 * turn);
      store(v, block, in, team, column);
    });
  });
}

template <int kCount>
TD_INLINE void combine(float (&v)[kCount][4], const Block& block, const Instruction& in,
                       const Team<kCount>& team, int column) {
  float other[kCount][4];
  load(other, block, in.b, team, in.extent == 1 ? 0 : column);
  if (in.extent == 1) {
#pragma unroll
    for (auto& quad : other) quad[1] = quad[2] = quad[3] = quad[0];
  }
  if (in.kind == StepKind::kDiv) transform(other, [](float x, int) { return __fdividef(1.f, x); });
  const float sign = in.kind == StepKind::kSub ? -1.f : 1.f;
  if (in.kind >= StepKind::kMul) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) v[i / 4][i % 4] *= other[i / 4][i % 4];
  } else {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) v[i / 4][i % 4] += other[i / 4][i % 4] * sign;
  }
}

// Steps in which each result needs only its own column.
template <int kCount>
TD_INLINE void map(const Block& block, const Instruction& in) {
  const int padded = round_up(int{in.width}, kChainTile);
  const float* constants = block.vectors(in);
  Team<kCount> team(block, padded / 4);
  team.for_batches(block, [&] {
    team.for_quads(padded, [&](int column) {
      float v[kCount][4], first[4], second[4];
      load(v, block, in.a, team, column);
      if (in.b.bytes) {
        combine(v, block, in, team, column);
      } else if (in.kind == StepKind::kAffine) {
        load_quad(first, constants + column), load_quad(second, constants + padded + column);
        transform(v, [&](float x, int e) { return fmaf(x, first[e], second[e]); });
      } else if (in.kind == StepKind::kClip) {
        load_quad(first, constants);
        transform(v, [&](float x, int) { return fminf(fmaxf(x, first[0]), first[1]); });
      } else if (in.kind == StepKind::kInverseSigmoid) {
        const float least = __ldg(constants);
        transform(v, [&](float x, int) {
          x = __saturatef(x);
          return __logf(__fdividef(fmaxf(x, least), fmaxf(1.f - x, least)));
        });
      } else if (in.kind == StepKind::kGeluTanh) {
        transform(
            v, [](float x, int) { return x * sigmoid(x * (1.59576912f + 0.0713548163f * x * x)); });
      } else if (in.kind == StepKind::kExp) {
        transform(v, [](float x, int) { return __expf(x); });
      } else if (in.kind == StepKind::kLog) {
        transform(v, [](float x, int) { return __logf(x); });
      }
      activate(v, in.activation);
      if (column + 4 > in.width)
        transform(v, [&](float x, int e) { return column + e < in.width ? x : 0.f; });
      store(v, block, in, team, column);
    });
  });
}

TD_INLINE float element(const void* from, int bytes) {
  return bytes == 2 ? to_float(*static_cast<const __half*>(from))
                    : *static_cast<const float*>(from);
}
TD_INLINE void set_element(void* to, int bytes, float value) {
  if (bytes == 2) return store_one(static_cast<__half*>(to), value);
  store_one(static_cast<float*>(to), value);
}

// Calls work(row, i) for i below `count` in each of the warp's rows.
template <class Work>
TD_INLINE void for_items(const Block& block, int count, Work work) {
  const int shift = count <= 4 ? 2 : count <= 8 ? 3 : count <= 16 ? 4 : 5;
#pragma unroll 1
  for (int row = block.warp + (block.lane >> shift) * block.warps; row < block.rows;
       row += block.warps << (5 - shift)) {
#pragma unroll 1
    for (int i = block.lane & ((1 << shift) - 1); i < count; i += 1 << shift) work(row, i);
  }
}

// Rows of whole vectors arrive after finish_copies().
TD_INLINE void fetch(const Block& block, const Instruction& in) {
  const char* input = static_cast<const char*>(block.args.data.inputs[in.tensor]);
  const int bytes = in.to.bytes, row_bytes = in.width * bytes;
  const int padded = round_up(int{in.width}, kChainTile);
  // An input that the images share starts again after this many rows.
  const unsigned period = block.args.data.input_rows[in.tensor];
  const auto wrapped = [&](unsigned row) { return row < period ? row : row % period; };
  const auto source = [&](unsigned row) { return input + size_t{row} * row_bytes; };
  if (row_bytes % 16 == 0) {
    const int shift = padded * bytes <= 128 ? 3 : padded * bytes <= 256 ? 4 : 5;
    const int first = block.warp + (block.lane >> shift) * block.warps;
    const int step = block.warps << (5 - shift);
    const unsigned start = wrapped(block.first + first), advance = wrapped(step);
#pragma unroll 1
    for (int at = 16 * (block.lane & ((1 << shift) - 1)); at < padded * bytes; at += 16 << shift) {
      const int size = at < row_bytes ? 16 : 0;
      char* to = block.at(in.to, first, 0) + at;
      unsigned from = start;
#pragma unroll 1
      for (int row = first; row < block.rows; row += step, to += step * block.args.program.pitch) {
        copy16(to, source(from) + (size ? at : 0), size);
        from = min(from + advance, from + advance - period);
      }
    }
    return;
  }
  for_items(block, padded, [&](int row, int i) {
    const float value =
        i < in.width ? element(source(wrapped(block.first + row)) + i * bytes, bytes) : 0.f;
    set_element(block.at(in.to, row, i), bytes, value);
  });
}

// A slice or a concatenation, or with no slot an output whose rows are no whole quads.
TD_INLINE void rearrange(const Block& block, const Instruction& in) {
  const bool joins = in.kind == StepKind::kConcat;
  const int count = in.to.bytes ? round_up(int{in.width}, kChainTile) : in.width;
  const bool alike = in.a.bytes == 2 && in.to.bytes == 2 && (!joins || in.b.bytes == 2);
  if (alike && (in.extent | in.width) % 8 == 0) {
    return for_items(block, count / 8, [&](int row, int vector) {
      const int i = 8 * vector;
      const char* from = joins && i >= in.extent ? block.at(in.b, row, i - in.extent)
                                                 : block.at(in.a, row, joins ? i : i + in.extent);
      *reinterpret_cast<uint4*>(block.at(in.to, row, i)) =
          i < in.width ? *reinterpret_cast<const uint4*>(from) : uint4{};
    });
  }
  for_items(block, count, [&](int row, int i) {
    const bool second = joins && i >= in.extent;
    const Slot from = {second ? in.b.offset : in.a.offset, second ? in.b.bytes : in.a.bytes};
    const int column = second ? i - in.extent : joins ? i : i + in.extent;
    const float value = i < in.width ? element(block.at(from, row, column), from.bytes) : 0.f;
    if (in.to.bytes) return set_element(block.at(in.to, row, i), in.to.bytes, value);
    const int bytes = in.fp32 ? 4 : 2;
    char* output = static_cast<char*>(block.args.data.outputs[in.tensor]);
    set_element(output + (size_t(block.first + row) * in.width + i) * bytes, bytes, value);
  });
}

// A row's largest value, or a softmax. Four lanes take a group of `extent` columns.
TD_INLINE void reduce_groups(const Block& block, const Instruction& in) {
  const bool softmax = in.kind == StepKind::kSoftmax;
  const int groups = softmax ? in.width / in.extent : 1, part = block.lane % 4;
  const int count = ceil_div(block.rows - block.warp, block.warps) * groups;
#pragma unroll 1
  for (int lead = 0; lead < count; lead += 8) {
    const int item = lead + block.lane / 4, row = block.warp + item / groups * block.warps;
    const int first = item % groups * in.extent + part;
    const int end = item < count ? first - part + in.extent : 0;
    const auto value = [&](int i) { return element(block.at(in.a, row, i), in.a.bytes); };
    float largest = -INFINITY, total = 0.f;
    for (int i = first; i < end; i += 4) largest = fmaxf(largest, value(i));
    warp_reduce<MaxOp>(largest, 1, 4);
    if (!softmax) {
      if (end && !part) set_element(block.at(in.to, row, 0), in.to.bytes, largest);
      continue;
    }
#pragma unroll 1
    for (int i = first; i < end; i += 4) total += __expf(value(i) - largest);
    warp_reduce<SumOp>(total, 1, 4);
#pragma unroll 1
    for (int i = first; i < end; i += 4)
      set_element(block.at(in.to, row, i), in.to.bytes,
                  __fdividef(__expf(value(i) - largest), total));
  }
  for_items(block, -in.width & (kChainTile - 1), [&](int row, int i) {
    set_element(block.at(in.to, row, in.width + i), in.to.bytes, 0.f);
  });
}

}  // namespace chain
}  // namespace trt_deform
