// The implicit GEMM on ordinary cores: FP32 everywhere, and FP16 on boards with no tensor cores.
#include <iterator>

#include "deform_conv_gemm.cuh"

namespace trt_deform {
namespace {

TD_INLINE float2 load_pair(const float* from) { return *reinterpret_cast<const float2*>(from); }
TD_INLINE float2 load_pair(const __half* from) {
  return __half22float2(*reinterpret_cast<const __half2*>(from));
}

// Each thread sums kRows pixels by 8 outputs. A warp is 4 threads down and 8 across.
template <class Data, int M, int N, int kRows>
struct Simt {
  using T = Data;
  static constexpr int kFirstArch = 0,
                       kLastArch = ElementOf<T>::kValue == Element::kHalf ? 69 : 9999;
  static constexpr int kM = M, kN = N, kK = 64 / sizeof(T), kPitch = kK + 16 / sizeof(T);
  static constexpr int kThreads = M / kRows * N / 8, kSlices = 2;
  static constexpr double kCycles = M * N * kK / 128.0 * (1.1 + 2.0 / kRows);

  float sums[kRows][8] = {};

  static TD_INLINE int first_row() {
    return threadIdx.x / 32 / (N / 64) * 4 * kRows + threadIdx.x % 32 / 8;
  }
  static TD_INLINE int warp_column() { return threadIdx.x / 32 % (N / 64) * 64; }
  static TD_INLINE int source_row(int row) { return row / 64 * 64 + row % 8 * 8 + row % 64 / 8; }

  TD_INLINE void multiply(const T* a, const T* b, int slice) {
    a += first_row() * kPitch + slice * kK / kSlices;
    b += (warp_column() + threadIdx.x % 8) * kPitch + slice * kK / kSlices;
#pragma unroll 1
    for (int k = 0; k < kK / kSlices; k += 2) {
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
      conv_tile<Simt<float, 32, 64, 4>, 1, 6>(10, "simt 32x64x16"),
      conv_tile<Simt<float, 64, 64, 4>, 1, 3>(11, "simt 64x64x16"),
      conv_tile<Simt<float, 64, 128, 8>, 1, 2>(12, "simt 64x128x16"),
      conv_tile<Simt<float, 64, 128, 4>, 1, 2>(13, "simt 64x128x16"),
      conv_tile<Simt<float, 128, 128, 4>, 1, 1>(14, "simt 128x128x16"),
      conv_tile<Simt<float, 128, 64, 8>, 1, 2>(16, "simt 128x64x16"),
      conv_tile<Simt<float, 64, 256, 8>, 1, 1>(17, "simt 64x256x16"),
      conv_tile<Simt<__half, 32, 64, 4>, 1, 6>(20, "simt 32x64x32"),
      conv_tile<Simt<__half, 64, 64, 4>, 1, 3>(21, "simt 64x64x32"),
      conv_tile<Simt<__half, 64, 128, 4>, 1, 2>(22, "simt 64x128x32"),
  };
  return {std::begin(tiles), std::end(tiles)};
}

}  // namespace trt_deform
