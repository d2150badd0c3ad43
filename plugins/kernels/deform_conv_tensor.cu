// The implicit GEMM on tensor cores: wmma for Xavier, mma.sync with ldmatrix from Orin on.
// The latter also serves INT8, and FP32 by splitting each operand into two TF32 numbers.
//
//   a threadblock tile, Warps<2, 2>    a warp tile: kRows x kColumns fragments
//   +----------+----------+            +----+----+----+----+
//   |  warp 0  |  warp 1  | kWarpM     |    |    |    |    |   a fragment is 16 pixels by
//   +----------+----------+            +----+----+----+----+   8 outputs (mma) or 16 (wmma)
//   |  warp 2  |  warp 3  |            |    |    |    |    |
//   +----------+----------+            +----+----+----+----+   a substep adds two vectors
//      kWarpN                                                  of channels to each
#include <mma.h>

#include <iterator>
#include <type_traits>

#include "deform_conv_gemm.cuh"
#include "mma.cuh"

namespace trt_deform {
namespace {

// The warps among which a tile is divided: down its pixels, and across its outputs.
template <int kWarpsDown, int kWarpsAcross>
struct Warps {
  static constexpr int kDown = kWarpsDown, kAcross = kWarpsAcross;
};

template <class Data, class Tile, class Grid>
struct WarpTiles {
  using T = Data;
  static constexpr int kVector = 16 / sizeof(T);  // a row of one of ldmatrix's matrices
  static constexpr int kM = Tile::kM, kN = Tile::kN, kK = Tile::kK;
  static constexpr int kDown = Grid::kDown, kAcross = Grid::kAcross;
  static constexpr int kSubsteps = kK / (2 * kVector);
  static constexpr int kThreads = 32 * kDown * kAcross, kWarpM = kM / kDown, kWarpN = kN / kAcross;
  // Each warp reads its rows of both operands from shared memory, which gives 8 vectors a cycle.
  static constexpr double kCycles = kDown * kAcross * (kWarpM + kWarpN) * kK / (8.0 * kVector);

  static TD_INLINE int warp_row(unsigned thread = threadIdx.x) {
    return thread / 32 / kAcross * kWarpM;
  }
  static TD_INLINE int warp_column(unsigned thread = threadIdx.x) {
    return thread / 32 % kAcross * kWarpN;
  }
};

// Four matrices. This lane's row of them is `down` rows below `row`, at `vector` of the substep.
template <class Rows, class T>
TD_INLINE void load_matrices(unsigned (&to)[4], const T* tile, unsigned row, unsigned vector,
                             int substep, int down) {
#if TD_ARCH >= 80
  constexpr unsigned kBytes = sizeof(T), kSubstepBytes = 32;
  unsigned at = shared_address(tile) +
                kBytes * (row * Rows::kPitch + Rows::column(row, vector * Rows::kVector));
  // On the whole address, or each substep's column would hold a register through the mainloop.
  at = Rows::kSwizzled ? at ^ kSubstepBytes * substep : at + kSubstepBytes * substep;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(at + kBytes * down * Rows::kPitch)
               : "memory");
#endif
}

template <class T, class Tile, class Grid>
struct Mma : WarpTiles<T, Tile, Grid> {
  using Tiles = WarpTiles<T, Tile, Grid>;
  using Rows = SharedRows<T, Tile::kK, Tile::kK * sizeof(T) == 128>;
  static constexpr int kFirstArch = 80, kLastArch = 9999;
  static constexpr int kRows = Tiles::kWarpM / 16, kColumns = Tiles::kWarpN / 8;
  static_assert(kColumns % 4 == 0, "a thread's 8 outputs come from 4 fragments");

  std::conditional_t<std::is_integral<T>::value, int, float> sums[kRows][kColumns][4] = {};

  static TD_INLINE int source_row(unsigned row) { return fragment_output(row); }

  TD_INLINE void multiply(const T* a, const T* b, int substep, unsigned thread) {
    const unsigned lane = thread % 32, pixel = Tiles::warp_row(thread) + lane % 16;
    const unsigned output = Tiles::warp_column(thread) + lane / 16 * 8 + lane % 8;
    unsigned samples[kRows][4];
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      load_matrices<Rows>(samples[i], a, pixel, lane / 16, substep, 16 * i);
#pragma unroll
    for (int j = 0; j < kColumns; j += 2) {
      unsigned filters[4];
      load_matrices<Rows>(filters, b, output, lane / 8 % 2, substep, 8 * j);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        mma(T(), sums[i][j], samples[i], filters[0], filters[1]);
        mma(T(), sums[i][j + 1], samples[i], filters[2], filters[3]);
      }
    }
  }

  template <class Visitor>
  TD_INLINE void visit(void*, Visitor visitor) {
    const unsigned thread = fresh_thread_index(), lane = thread % 32;
#pragma unroll
    for (int j = 0; j < kColumns; j += 4) {
#pragma unroll
      for (int i = 0; i < 2 * kRows; ++i) {
        float run[8];
#pragma unroll
        for (int c = 0; c < 8; ++c) run[c] = sums[i / 2][j + c / 2][i % 2 * 2 + c % 2];
        visitor(Tiles::warp_row(thread) + 8 * i + lane / 4,
                Tiles::warp_column(thread) + 8 * j + lane % 4 * 8, run);
      }
    }
  }
};

template <class Tile, class Grid>
struct Wmma : WarpTiles<__half, Tile, Grid> {
  using Tiles = WarpTiles<__half, Tile, Grid>;
  using Rows = SharedRows<__half, Tile::kK>;
  static constexpr int kFirstArch = 70, kLastArch = 79;
  static constexpr int kRows = Tiles::kWarpM / 16, kColumns = Tiles::kWarpN / 16;

  static TD_INLINE int source_row(int row) { return row; }

#if TD_ARCH >= 70
  nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float> sums[kRows][kColumns];

  TD_INLINE Wmma() {
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i)
      nvcuda::wmma::fill_fragment(sums[i / kColumns][i % kColumns], 0.f);
  }

  TD_INLINE void multiply(const __half* a, const __half* b, int substep, unsigned) {
    using namespace nvcuda::wmma;
    const int pitch = Rows::kPitch;
    fragment<matrix_a, 16, 16, 16, __half, row_major> samples[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      load_matrix_sync(samples[i], a + (Tiles::warp_row() + 16 * i) * pitch + substep * 16, pitch);
    }
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      fragment<matrix_b, 16, 16, 16, __half, col_major> filters;
      load_matrix_sync(filters, b + (Tiles::warp_column() + 16 * j) * pitch + substep * 16, pitch);
#pragma unroll
      for (int i = 0; i < kRows; ++i) mma_sync(sums[i][j], samples[i], filters, sums[i][j]);
    }
  }

  // Which thread holds which accumulator is not documented, so fragments go through shared memory.
  template <class Visitor>
  TD_INLINE void visit(void* scratch, Visitor visitor) {
    const int lane = threadIdx.x % 32;
    float* tile = static_cast<float*>(scratch) + threadIdx.x / 32 * 256;
#pragma unroll
    for (int f = 0; f < kRows * kColumns; ++f) {
      const int i = f / kColumns, j = f % kColumns;
      nvcuda::wmma::store_matrix_sync(tile, sums[i][j], 16, nvcuda::wmma::mem_row_major);
      __syncwarp();
      float run[8];
#pragma unroll
      for (int c = 0; c < 8; ++c) run[c] = tile[8 * lane + c];
      visitor(Tiles::warp_row() + 16 * i + lane / 2, Tiles::warp_column() + 16 * j + lane % 2 * 8,
              run);
      __syncwarp();
    }
  }
#else
  TD_INLINE void multiply(const __half*, const __half*, int, unsigned) {}
  template <class Visitor>
  TD_INLINE void visit(void*, Visitor) {}
#endif
};

}  // namespace

ConvTiles tensor_core_tiles() {
  static const ConvTile tiles[] = {
      conv_tile<Wmma<Shape<32, 64, 32>, Warps<1, 2>>, Ahead<1>, Resident<6>>(30, "wmma"),
      conv_tile<Wmma<Shape<64, 64, 32>, Warps<2, 2>>, Ahead<1>, Resident<3>>(31, "wmma"),
      conv_tile<Wmma<Shape<128, 128, 32>, Warps<4, 2>>, Ahead<1>, Resident<1>>(32, "wmma"),
      conv_tile<Wmma<Shape<128, 128, 32>, Warps<4, 4>>, Ahead<1>, Resident<1>>(33, "wmma"),
      conv_tile<Mma<__half, Shape<32, 32, 32>, Warps<2, 1>>, Ahead<2>, Resident<8>>(40, "mma"),
      conv_tile<Mma<__half, Shape<64, 64, 64>, Warps<2, 2>>, Ahead<2>, Resident<3>>(41, "mma"),
      conv_tile<Mma<__half, Shape<128, 64, 64>, Warps<4, 2>>, Ahead<2>, Resident<2>>(43, "mma"),
      conv_tile<Mma<__half, Shape<128, 64, 64>, Warps<8, 2>>, Ahead<2>, Resident<1>>(44, "mma"),
      conv_tile<Mma<__half, Shape<64, 128, 64>, Warps<2, 4>>, Ahead<2>, Resident<2>>(45, "mma"),
      conv_tile<Mma<__half, Shape<128, 128, 64>, Warps<4, 4>>, Ahead<2>, Resident<1>>(46, "mma"),
      conv_tile<Mma<__half, Shape<64, 256, 64>, Warps<2, 8>>, Ahead<1>, Resident<1>>(48, "mma"),
      conv_tile<Mma<__half, Shape<128, 256, 64>, Warps<2, 4>>, Ahead<2>, Resident<1>>(49, "mma"),
      conv_tile<Mma<float, Shape<64, 64, 32>, Warps<2, 2>>, Ahead<2>, Resident<2>>(50, "3xtf32"),
      conv_tile<Mma<float, Shape<128, 64, 32>, Warps<4, 2>>, Ahead<2>, Resident<1>>(51, "3xtf32"),
      conv_tile<Mma<float, Shape<64, 128, 32>, Warps<2, 4>>, Ahead<2>, Resident<1>>(52, "3xtf32"),
      conv_tile<Mma<int8_t, Shape<32, 32, 64>, Warps<2, 1>>, Ahead<4>, Resident<8>>(60, "imma"),
      conv_tile<Mma<int8_t, Shape<64, 64, 64>, Warps<2, 2>>, Ahead<4>, Resident<4>>(61, "imma"),
      conv_tile<Mma<int8_t, Shape<128, 64, 64>, Warps<4, 2>>, Ahead<4>, Resident<2>>(62, "imma"),
      conv_tile<Mma<int8_t, Shape<128, 64, 64>, Warps<8, 2>>, Ahead<2>, Resident<2>>(63, "imma"),
      conv_tile<Mma<int8_t, Shape<64, 128, 128>, Warps<2, 4>>, Ahead<4>, Resident<2>>(64, "imma"),
      conv_tile<Mma<int8_t, Shape<128, 128, 128>, Warps<4, 4>>, Ahead<4>, Resident<1>>(65, "imma"),
      conv_tile<Mma<int8_t, Shape<64, 256, 128>, Warps<2, 8>>, Ahead<2>, Resident<1>>(66, "imma"),
#if __CUDACC_VER_MAJOR__ >= 12  // CUDA 11's compiler spills
      conv_tile<Mma<int8_t, Shape<128, 256, 128>, Warps<2, 4>>, Ahead<4>, Resident<1>>(67, "imma"),
#endif
  };
  return {std::begin(tiles), std::end(tiles)};
}

}  // namespace trt_deform
