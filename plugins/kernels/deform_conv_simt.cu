// The implicit GEMM on ordinary cores: FP32 everywhere, and FP16 on boards with no tensor cores.
#include <iterator>

#include "deform_conv_gemm.cuh"

namespace trt_deform {
namespace {

TD_INLINE float2 load_pair(const float* from) { return *reinterpret_cast<const float2*>(from); }
TD_INLINE float2 load_pair(const __half* from) {
  return __half22float2(*reinterpret_cast<const __half2*>(from));
}

// The pixels that a thread sums, each for 8 outputs.
template <int kCount>
struct ThreadRows {
  static constexpr int kRows = kCount;
};

// A warp is 4 threads down and 8 across, and its lanes make these sums:
//
//             outputs 0-7   8-15   ...   56-63
//   pixel 0        lane 0      1   ...       7
//         1             8      9   ...      15
//         2            16     17   ...      23
//         3            24     25   ...      31
//         4             0      1   ...       7     and so on, kRows times
template <class Data, class Tile, class Thread>
struct Simt {
  using T = Data;
  static constexpr int kFirstArch = 0;
  // From Xavier on, FP16 goes to tensor cores.
  static constexpr int kLastArch = ElementOf<T>::kValue == Element::kHalf ? 69 : 9999;
  static constexpr int kM = Tile::kM, kN = Tile::kN, kK = Tile::kK, kRows = Thread::kRows;
  using Rows = SharedRows<T, kK>;
  static constexpr int kPitch = Rows::kPitch;
  static constexpr int kThreads = kM / kRows * kN / 8, kSubsteps = 2;

  static constexpr double kProductsPerCycle = 128.0;  // an SM's FP32 cores, except on Xavier
  static constexpr double kLoopLoss = 1.1;            // the loop, and loading samples: empirical
  static constexpr double kFilterLoads = 2.0;         // shared by a thread's rows: empirical
  static constexpr double kCycles =
      kM * kN * kK / kProductsPerCycle * (kLoopLoss + kFilterLoads / kRows);

  float sums[kRows][8] = {};

  static TD_INLINE int first_row() {
    return threadIdx.x / 32 / (kN / 64) * 4 * kRows + threadIdx.x % 32 / 8;
  }
  static TD_INLINE int warp_column() { return threadIdx.x / 32 % (kN / 64) * 64; }
  static TD_INLINE int source_row(int row) { return row / 64 * 64 + row % 8 * 8 + row % 64 / 8; }

  TD_INLINE void multiply(const T* a, const T* b, int substep, unsigned) {
    a += first_row() * kPitch + substep * kK / kSubsteps;
    b += (warp_column() + threadIdx.x % 8) * kPitch + substep * kK / kSubsteps;
#pragma unroll 1
    for (int k = 0; k < kK / kSubsteps; k += 2) {
      float2 filters[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) filters[j] = load_pair(b + 8 * j * kPitch + k);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const float2 sample = load_pair(a + 4 * i * kPitch + k);
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          sums[i][j] = fmaf(sample.y, filters[j].y, fmaf(sample.x, filters[j].x, sums[i][j]));
        }
      }
    }
  }

  template <class Visitor>
  TD_INLINE void visit(void*, Visitor visitor) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      visitor(first_row() + 4 * i, warp_column() + threadIdx.x % 8 * 8, sums[i]);
  }
};

}  // namespace

ConvTiles simt_tiles() {
  static const ConvTile tiles[] = {
      conv_tile<Simt<float, Shape<32, 64, 16>, ThreadRows<4>>, Ahead<1>, Resident<6>>(10, "simt"),
      conv_tile<Simt<float, Shape<64, 64, 16>, ThreadRows<4>>, Ahead<1>, Resident<3>>(11, "simt"),
      conv_tile<Simt<float, Shape<64, 128, 16>, ThreadRows<8>>, Ahead<1>, Resident<2>>(12, "simt"),
      conv_tile<Simt<float, Shape<64, 128, 16>, ThreadRows<4>>, Ahead<1>, Resident<2>>(13, "simt"),
      conv_tile<Simt<float, Shape<128, 128, 16>, ThreadRows<4>>, Ahead<1>, Resident<1>>(14, "simt"),
      conv_tile<Simt<float, Shape<128, 64, 16>, ThreadRows<8>>, Ahead<1>, Resident<2>>(16, "simt"),
      conv_tile<Simt<float, Shape<64, 256, 16>, ThreadRows<8>>, Ahead<1>, Resident<1>>(17, "simt"),
      conv_tile<Simt<__half, Shape<32, 64, 32>, ThreadRows<4>>, Ahead<1>, Resident<6>>(20, "simt"),
      conv_tile<Simt<__half, Shape<64, 64, 32>, ThreadRows<4>>, Ahead<1>, Resident<3>>(21, "simt"),
      conv_tile<Simt<__half, Shape<64, 128, 32>, ThreadRows<4>>, Ahead<1>, Resident<2>>(22, "simt"),
  };
  return {std::begin(tiles), std::end(tiles)};
}

}  // namespace trt_deform
