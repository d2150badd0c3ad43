// The convolution for offset groups of few channels, where no two loads share a sample's position.
//
// A thread locates its own samples, and blends them straight into the registers that tensor cores
// multiply. So there is no table, no shared memory and no barrier. A warp makes 2 x 8 pixels:
//
//                     a step: 4 taps of a piece
//   pixel column 0    lane  0   1   2   3          each lane samples its column in both rows
//                1          4   5   6   7
//                .
//                7         28  29  30  31          grid: (warps, groups * tiles of outputs)
//
// Each piece of channels has a map of its own (deform_conv_repack.h), so that the 32 samples of
// one load, which lie close together, share cache lines.
#include <algorithm>

#include "deform_conv_common.cuh"
#include "deform_conv_cost.cuh"
#include "mma.cuh"

namespace trt_deform {
namespace {

constexpr int kRows = 2, kColumns = 8;  // of a warp's pixels

// FP32's three products need more than the 128 registers that a block of 512 leaves a thread.
constexpr int most_threads(Element type) { return type == Element::kHalf ? 512 : 256; }

TD_HOST_DEVICE int tiles_down(const ConvProblem& p) { return ceil_div(p.y.out_size, kRows); }
TD_HOST_DEVICE int tiles_across(const ConvProblem& p) { return ceil_div(p.x.out_size, kColumns); }

template <int kWords>
struct alignas(4 * kWords) Piece {
  unsigned words[kWords];

  static TD_INLINE Piece load(const void* from);
};
template <>
TD_INLINE Piece<2> Piece<2>::load(const void* from) {
  const uint2 v = load8(from);
  return {{v.x, v.y}};
}
template <>
TD_INLINE Piece<4> Piece<4>::load(const void* from) {
  const uint4 v = load16(from);
  return {{v.x, v.y, v.z, v.w}};
}

// One tap of one piece, whose first channel is `channel`.
struct Unit {
  int channel, tap;

  TD_INLINE Unit later(int count, int piece, int taps) const {
    Unit unit{channel, tap + count};
    for (; unit.tap >= taps; unit.tap -= taps) unit.channel += piece;
    return unit;
  }
};

template <class T, class O, int kWords, int kFragments>
TD_INLINE void convolve(const ConvArgs& a) {
  constexpr int kPiece = 4 * kWords / sizeof(T);
  const ConvProblem& p = a.p;
  const unsigned lane = threadIdx.x % 32, warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  const unsigned tiles = tiles_down(p) * tiles_across(p), image = warp / tiles;
  if (image >= p.batch) return;
  const int2 tile = strip_order(warp % tiles, tiles_down(p), tiles_across(p));
  const int column = tile.x * kColumns + lane / 4, ox = min(column, p.x.out_size - 1);
  const auto oy = [&](int row) { return min(tile.y * kRows + row, p.y.out_size - 1); };
  const int group = a.output_tiles.quotient(blockIdx.y), steps = warp_steps(p);

  // Beyond the group's end a lane samples its last piece again; those filters are zero.
  const int last = (group + 1) * p.group_inputs - kPiece;
  TapInputs inputs[kRows];
  const auto load_inputs = [&](const Unit& unit) {
    const unsigned sample = a.offset_inputs.quotient(min(unit.channel, last)) * p.taps + unit.tap;
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      inputs[r] = load_tap<O>(a, image, oy(r) * p.x.out_size + ox, sample);
  };
  Unit unit = Unit{group * p.group_inputs, 0}.later(lane % 4, kPiece, p.taps);
  load_inputs(unit);

  float sums[kFragments][4] = {};
  const Piece<kWords>* filters = static_cast<const Piece<kWords>*>(a.data.weight) +
                                 (blockIdx.y * steps * kFragments * 32 + lane);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, filters += kFragments * 32) {
    const T* map = static_cast<const T*>(a.data.input) +
                   unsigned(min(unit.channel, last)) / kPiece * p.input.channel;
    const int i = a.kernel_width.quotient(unit.tap), j = unit.tap - i * p.x.kernel;
    Weights<T> weights[kRows];
    Piece<kWords> corners[kRows][4];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const T* top = map + locate_tap(p, image, oy(r), ox, i, j, inputs[r], weights[r]);
#pragma unroll
      for (int c = 0; c < 4; ++c)
        corners[r][c] = Piece<kWords>::load(top + (c / 2 * step_down(p) + c % 2 * step_right(p)));
    }

    // K's order is free, as long as the filters have the same: a lane's words are its part of K.
    unsigned samples[kWords / 2][4];
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const Piece<kWords>* c = corners[r];
        samples[w / 2][w % 2 * 2 + r] =
            weights[r].blend(c[0].words[w], c[1].words[w], c[2].words[w], c[3].words[w]);
      }
    }
    unit = unit.later(4, kPiece, p.taps);
    load_inputs(unit);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const Piece<kWords> filter = Piece<kWords>::load(filters + 32 * f);
#pragma unroll
      for (int w = 0; w < kWords; w += 2)
        mma(T(), sums[f], samples[w / 2], filter.words[w], filter.words[w + 1]);
    }
  }

  const int first_output =
      (blockIdx.y - group * a.output_tiles.value) * kFragments * 8 + lane % 4 * 8;
#pragma unroll
  for (int f = 0; f < kFragments; f += 4) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float run[8];
#pragma unroll
      for (int c = 0; c < 8; ++c) run[c] = sums[f + c / 2][2 * r + c % 2];
      const bool exists = column < p.x.out_size && tile.y * kRows + r < p.y.out_size;
      if (exists && first_output + 8 * f < p.group_outputs)
        write_outputs<T>(a, image, oy(r) * p.x.out_size + ox, group, first_output + 8 * f, run);
    }
  }
}

template <class T, int kWords, int kFragments>
__global__ void __launch_bounds__(most_threads(ElementOf<T>::kValue), 1)
    deform_conv_warp_kernel(const ConvArgs a) {
  if (TD_ARCH < 80) return;
  if (is_half(a.p.offset_type)) return convolve<T, __half, kWords, kFragments>(a);
  convolve<T, float, kWords, kFragments>(a);
}

struct Kernels {
  const ConvProblem& p;

  template <class T>
  auto kernel() const {
    const bool wide = warp_fragments(p) == 8;
    if (p.input.pixel * sizeof(T) == sizeof(Piece<2>))
      return wide ? &deform_conv_warp_kernel<T, 2, 8> : &deform_conv_warp_kernel<T, 2, 4>;
    return wide ? &deform_conv_warp_kernel<T, 4, 8> : &deform_conv_warp_kernel<T, 4, 4>;
  }
};

int output_tiles(const ConvProblem& p) { return ceil_div(p.group_outputs, 8 * warp_fragments(p)); }

dim3 grid_of(const ConvProblem& p, int threads) {
  const int64_t warps = int64_t{p.batch} * tiles_down(p) * tiles_across(p);
  return dim3(ceil_div(warps, threads / 32), p.groups * output_tiles(p));
}

}  // namespace

void list_warp_plans(const ConvProblem& p, const Plan& staging, const Device& device,
                     PlanList& plans) {
  if (device.arch < 80) return;
  for (const int threads : kBlockSizes) {
    if (threads > most_threads(p.type)) continue;
    const dim3 grid = grid_of(p, threads);
    const int64_t blocks = int64_t{grid.x} * grid.y;
    plans.add({"warp", Variant{1, kInPieces, log2_of(threads)}, threads,
               register_bound(most_threads(p.type), 1), 0, blocks, staging.workspace_bytes,
               staging.cost + warp_cost(p, threads, blocks, device), kRepackingSince});
  }
}

cudaError_t launch_warp(const ConvProblem& p, const ConvData& data, const Plan& plan,
                        cudaStream_t stream) {
  return launch_kernel(
      RealTypes::kernel(p.type, Kernels{p}), grid_of(p, plan.block_size), plan.block_size, 0,
      stream, ConvArgs{p, data, 0, 1, 0, 0, output_tiles(p), p.offset_inputs, p.x.kernel, nullptr});
}

}  // namespace trt_deform
