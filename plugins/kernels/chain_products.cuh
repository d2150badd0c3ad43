// A chain's linear steps. A warp takes 32 outputs of all of the block's rows at a time.
//
//   weights, from L2 straight into registers     rows, in shared memory
//   +----+----+----+----+                        +----+----+----+----+
//   | 32 x 32 tiles ... |  32 outputs            | 8 rows            |  kGroups times
//   +----+----+----+----+                        +----+----+----+----+
//
// The weights are mma's A and the rows its B, so a block's rows come in eights. A tile is four
// loads of 16 bytes a lane. In load 2 kk + m, lane 4 g + t has for word 2 p + h the output
// 4 g + 2 m + h, and the inputs 8 t + 4 kk + 2 p and the next. So a lane reads 8 neighbouring
// inputs of a row with one load, and ends with quads of neighbouring outputs.
#pragma once

#include "chain_rows.cuh"
#include "mma.cuh"

namespace trt_deform {
namespace chain {

constexpr int kTileVectors = kChainTile * kChainTile / 8;
constexpr float kRemainderUnit = 1.f / 2048;

TD_INLINE const uint4* tiles_of(const void* plane, const Instruction& in, int tile) {
  return static_cast<const uint4*>(plane) + (in.weights + tile * in.stride) * kTileVectors;
}

// A load's weights as floats, by h and then by input, with their remainders if `exact`.
TD_INLINE void load_weights(float (&to)[2][4], const Block& block, const Instruction& in, int tile,
                            int index, bool exact) {
  const ChainData& data = block.args.data;
  const uint4 rounded = load16(tiles_of(data.weights, in, tile) + index);
  unpack(to[0], make_uint2(rounded.x, rounded.z)), unpack(to[1], make_uint2(rounded.y, rounded.w));
  if (!exact || !data.remainders) return;
  const uint4 lost = load16(tiles_of(data.remainders, in, tile) + index);
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    float rest[4];
    unpack(rest, h ? make_uint2(lost.y, lost.w) : make_uint2(lost.x, lost.z));
#pragma unroll
    for (int k = 0; k < 4; ++k) to[h][k] = fmaf(rest[k], kRemainderUnit, to[h][k]);
  }
}

// With no tensor cores, for any arrangement of a thread's quads.
template <int kCount, class Quads>
TD_INLINE void multiply_plainly(float (&sums)[kCount][4], const Block& block, const Instruction& in,
                                int tile, const Quads& quads) {
#pragma unroll 1
  for (int k = 0; k < in.extent; k += 4) {
    const int index = k / 32 * kTileVectors + k / 4 % 2 * 64 + quads.column + k / 8 % 4;
    float weights[2][2][4];
#pragma unroll
    for (int m = 0; m < 2; ++m)
      load_weights(weights[m], block, in, tile, index + 32 * m, in.a.bytes == 4);
    read<kCount>(block, in.a, quads, k, [&](int i, const float (&x)[4]) {
#pragma unroll
      for (int j = 0; j < 16; ++j) sums[i][j % 4] += weights[j % 4 / 2][j % 2][j / 4] * x[j / 4];
    });
  }
}

// Each of these says where a thread's quads are, and how it multiplies FP16 and FP32 rows.

// Any GPU, and blocks of fewer than 8 rows too.
struct Simt {
  static constexpr int kFirstArch = 0;
  int column, row, end;

  TD_INLINE explicit Simt(const Block& block)
      : column(block.lane / 4 * 4), row(block.lane % 4), end(block.rows) {}
  TD_INLINE int operator[](int i) const { return row + 4 * i; }
  TD_INLINE bool has(int i) const { return (*this)[i] < end; }
  TD_INLINE bool exists(const Block&, int i) const { return has(i); }

  template <int kCount>
  TD_INLINE void multiply_exactly(float (&sums)[kCount][4], const Block& block,
                                  const Instruction& in, int tile) const {
    multiply_plainly(sums, block, in, tile, *this);
  }
};

// From Orin on. mma's columns 2 t and 2 t + 1 are the rows t and 4 + (t ^ 2). With rows that start
// 32 bytes further round the banks each, neither its loads nor its stores conflict.
struct Mma {
  static constexpr int kFirstArch = 80;
  int column, rows[2], source_row, source_column;

  TD_INLINE explicit Mma(const Block& block) {
    const int g = block.lane / 4, t = block.lane % 4;
    column = 4 * g, rows[0] = t, rows[1] = t ^ 6;
    source_row = g / 2 ^ g % 2 * 6, source_column = 8 * t;
  }
  TD_INLINE int operator[](int i) const { return rows[i % 2] + i / 2 * 8; }
  TD_INLINE bool has(int) const { return true; }
  TD_INLINE bool exists(const Block& block, int i) const { return (*this)[i] < block.rows; }
  static TD_INLINE int vector(int lane, int load) { return lane + 32 * load; }

  template <int kCount>
  TD_INLINE void multiply(float (&sums)[kCount][4], const uint4 (&weights)[4], const Block& block,
                          const char* from) const {
#pragma unroll
    for (int group = 0; group < kCount / 2; ++group) {
      const uint4 x = *reinterpret_cast<const uint4*>(from + 8 * group * block.args.program.pitch);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const unsigned a[] = {weights[i].x, weights[i].y, weights[i].z, weights[i].w};
        float *even = sums[2 * group] + i % 2 * 2, *odd = sums[2 * group + 1] + i % 2 * 2;
        float d[] = {even[0], odd[0], even[1], odd[1]};
        mma(__half{}, d, a, i < 2 ? x.x : x.z, i < 2 ? x.y : x.w);
        even[0] = d[0], odd[0] = d[1], even[1] = d[2], odd[1] = d[3];
      }
    }
  }

  // Three TF32 products, of 8 inputs at a time. Both planes of the weights are TF32 as they are.
  template <int kCount>
  TD_INLINE void multiply_exactly(float (&sums)[kCount][4], const Block& block,
                                  const Instruction& in, int tile) const {
    const ChainData& data = block.args.data;
    const float unit = data.remainders ? kRemainderUnit : 0.f;
    const uint4* planes[] = {tiles_of(data.weights, in, tile),
                             tiles_of(data.remainders ? data.remainders : data.weights, in, tile)};
    uint2 coming[2][2];  // by plane and m
    // Step s is tile s / 4, with kk and p in its low bits.
    const auto request = [&](int s) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4* load = planes[i / 2] + vector(block.lane, s / 2 * 2 + i % 2);
        coming[i / 2][i % 2] = load8(reinterpret_cast<const uint2*>(load) + s % 2);
      }
    };
    const unsigned steps = in.extent / kChainTile * 4 + min(ceil_div(in.extent % kChainTile, 2), 4);
    request(0);
#pragma unroll 1
    for (unsigned s = 0; s < steps; ++s) {
      unsigned a[2][2][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float w[4];
        unpack(w, coming[i / 2][i % 2]);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          a[i / 2][i % 2][j] = __float_as_uint(w[j % 2 * 2 + j / 2] * (i < 2 ? 1.f : unit));
      }
      request(min(s + 1, steps - 1));
      const char* from = block.at(in.a, source_row, s / 4 * kChainTile + s % 4 * 2 + source_column);
#pragma unroll
      for (int group = 0; group < kCount / 2; ++group) {
        const uint2 x =
            *reinterpret_cast<const uint2*>(from + 8 * group * block.args.program.pitch);
#pragma unroll
        for (int m = 0; m < 2; ++m) {
          // Tensor cores round towards zero, so the long sum is kept outside them.
          float d[4] = {};
          mma_tf32(d, a[1][m], head(x.x), head(x.y));
          mma_tf32(d, a[0][m], rest(x.x), rest(x.y));
          mma_tf32(d, a[0][m], head(x.x), head(x.y));
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[2 * group + i % 2][2 * m + i / 2] += d[i];
        }
      }
    }
  }
};

// Xavier's tensor cores do four products of 8 x 8 x 4 at once: here the same rows, by 8 outputs
// each. A lane needs all inputs of one output, so it trades half of its loads with its neighbour.
struct Volta {
  static constexpr int kFirstArch = 70;
  int column, row, source_row, source_column = 0;

  TD_INLINE explicit Volta(const Block& block)
      : column(block.lane % 16 / 2 * 4),
        row(block.lane % 2 + block.lane / 16 * 4),
        source_row(block.lane % 4 + block.lane / 16 * 4) {}
  TD_INLINE int operator[](int i) const { return row + i % 2 * 2 + i / 2 * 8; }
  TD_INLINE bool has(int) const { return true; }
  TD_INLINE bool exists(const Block& block, int i) const { return (*this)[i] < block.rows; }
  static TD_INLINE int vector(int lane, int load) { return 2 * lane + load / 2 * 64 + load % 2; }

  template <int kCount>
  TD_INLINE void multiply(float (&sums)[kCount][4], const uint4 (&weights)[4], const Block& block,
                          const char* from) const {
    const bool odd = block.lane % 2;
    unsigned b[4][4];  // by t, and then as a row's 8 inputs lie
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint4& w = weights[i / 2];
      const unsigned first = i % 2 ? w.z : w.x, second = i % 2 ? w.w : w.y;
      const unsigned traded = __shfl_xor_sync(kWholeWarp, odd ? first : second, 1);
      const int t = i / 2 % 2, word = i / 4 * 2 + i % 2;
      b[t][word] = odd ? traded : first, b[t + 2][word] = odd ? second : traded;
    }
#pragma unroll
    for (int t = 0; t < 4; ++t) {
#pragma unroll
      for (int group = 0; group < kCount / 2; ++group) {
        const uint4 x =
            reinterpret_cast<const uint4*>(from + 8 * group * block.args.program.pitch)[t];
        mma_884(sums[2 * group], sums[2 * group + 1], x.x, x.y, b[t][0], b[t][1]);
        mma_884(sums[2 * group], sums[2 * group + 1], x.z, x.w, b[t][2], b[t][3]);
      }
    }
  }

  template <int kCount>
  TD_INLINE void multiply_exactly(float (&sums)[kCount][4], const Block& block,
                                  const Instruction& in, int tile) const {
    multiply_plainly(sums, block, in, tile, *this);
  }
};

TD_INLINE int first_tile(const Block& block, const Instruction& in) {
  return (block.warp - in.turn) & (block.warps - 1);
}

// The weights that a warp needs next, on their way into registers. They stay kDepth tiles ahead
// from one product to the next, so L2's latency also passes during barriers and the other steps.
template <class Cores, int kDepth>
class Stream {
 public:
  TD_INLINE explicit Stream(const Block& block) : product_(block.args.program.first_product) {
    tile_ = first_tile(block, block.args.program.instructions[product_]);
    request(next(block));
  }

  template <int kCount>
  TD_INLINE void multiply(float (&sums)[kCount][4], const Block& block, const Instruction& in,
                          int tile, const Cores& cores) {
    if (in.a.bytes == 4) return cores.multiply_exactly(sums, block, in, tile);
    const char* from = block.at(in.a, cores.source_row, cores.source_column);
    const Run following = next(block);
    Run rest = run(block, in, tile);
    int left = rest.count;
#pragma unroll 1
    do {
      rest = left > kDepth ? Run{rest.tiles + kDepth * kTileVectors, left - kDepth} : following;
      // A warp can only wait for all of its loads at once. So it takes all that have come, and then
      // asks for the next.
      uint4 arrived[kDepth][4];
#pragma unroll
      for (int i = 0; i < 4 * kDepth; ++i) arrived[i / 4][i % 4] = coming_[i / 4][i % 4];
      request(rest);
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        if (i == 0 || i < left) cores.multiply(sums, arrived[i], block, from + 2 * i * kChainTile);
      }
      from += 2 * kDepth * kChainTile;
    } while ((left -= kDepth) > 0);
  }

 private:
  struct Run {
    const uint4* tiles;
    int count;
  };

  static TD_INLINE Run run(const Block& block, const Instruction& in, int tile) {
    return {tiles_of(block.args.data.weights, in, tile) + Cores::vector(block.lane, 0),
            ceil_div(int{in.extent}, kChainTile)};
  }

  TD_INLINE Run next(const Block& block) {
    const Instruction* all = block.args.program.instructions;
    while (tile_ * kChainTile >= all[product_].width) {
      product_ = all[product_].next;
      tile_ = first_tile(block, all[product_]);
    }
    tile_ += block.warps;
    return run(block, all[product_], tile_ - block.warps);
  }

  // A short run's last tile is loaded again, since keeping a register's old value would cost moves.
  TD_INLINE void request(const Run& from) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const uint4* tile = from.tiles + (i ? min(i, from.count - 1) : 0) * kTileVectors;
#pragma unroll
      for (int load = 0; load < 4; ++load) coming_[i][load] = load16(tile + Cores::vector(0, load));
    }
  }

  uint4 coming_[kDepth][4];
  int product_, tile_;
};

template <>
struct Stream<Simt, 0> {
  TD_INLINE explicit Stream(const Block&) {}

  template <int kCount>
  TD_INLINE void multiply(float (&sums)[kCount][4], const Block& block, const Instruction& in,
                          int tile, const Simt& cores) {
    cores.multiply_exactly(sums, block, in, tile);
  }
};

template <int kGroups, class Cores, int kDepth>
TD_INLINE void linear(Block& block, const Instruction& in, Stream<Cores, kDepth>& stream) {
#pragma unroll 1
  for (int tile = first_tile(block, in); tile * kChainTile < in.width; tile += block.warps) {
    block.refresh();
    Cores cores(block);
    int column = tile * kChainTile + cores.column;
    float sums[2 * kGroups][4] = {}, bias[4] = {};
    if (in.has_bias) load_quad(bias, block.vectors(in) + column);
    stream.multiply(sums, block, in, tile, cores);
    block.refresh();
    cores = Cores(block), column = tile * kChainTile + cores.column;
    // Loads and stores must not touch the sums themselves: they need a quad in adjacent registers,
    // and mma another order, so the compiler would move all of them around each mma.
    transform(sums, [&](float x, int e) { return x + bias[e]; });
    if (in.b.bytes) {
      read<2 * kGroups>(block, in.b, cores, column, [&](int i, const float (&addend)[4]) {
#pragma unroll
        for (int e = 0; e < 4; ++e) sums[i][e] += addend[e];
      });
    }
    activate(sums, in.activation);
    store(sums, block, in, cores, column);
  }
}

}  // namespace chain
}  // namespace trt_deform
