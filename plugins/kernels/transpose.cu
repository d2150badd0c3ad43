// Between planar maps and channels-last ones. A block turns a tile of 32 x 32, so that its loads
// and its stores are both contiguous.
//
//   from   columns ->                        to        rows ->
//   rows   a b c       ->  shared tile  ->   columns   a d
//          d e f                                       b e
//                                                      c f
#include "transpose.h"

#include "memory.cuh"
#include "plan.h"

namespace trt_deform {
namespace {

constexpr int kThreads = 256;

struct Args {
  const void* from;
  void* to;
  unsigned rows, columns;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2) transpose_kernel(const Args a) {
  __shared__ T tile[32][32 + 4 / sizeof(T)];
  const unsigned image = blockIdx.z * a.rows * a.columns, lane = threadIdx.x % 32;
  const unsigned across = ceil_div(a.columns, 32);
  const unsigned row = blockIdx.x / across * 32, column = blockIdx.x % across * 32;
  for (unsigned i = threadIdx.x / 32; i < 32; i += kThreads / 32) {
    if (row + i >= a.rows || column + lane >= a.columns) break;
    tile[i][lane] = static_cast<const T*>(a.from)[image + (row + i) * a.columns + column + lane];
  }
  __syncthreads();
  for (unsigned i = threadIdx.x / 32; i < 32; i += kThreads / 32) {
    if (column + i >= a.columns || row + lane >= a.rows) break;
    static_cast<T*>(a.to)[image + (column + i) * a.rows + row + lane] = tile[lane][i];
  }
}

struct Kernels {
  template <class T>
  auto kernel() const {
    return &transpose_kernel<T>;
  }
};

}  // namespace

cudaError_t launch_transpose(Element type, const void* from, void* to, int batch, int rows,
                             int columns, cudaStream_t stream) {
  const dim3 grid(ceil_div(int64_t{rows}, 32) * ceil_div(int64_t{columns}, 32), 1, batch);
  return launch_kernel(RealTypes::kernel(type, Kernels{}), grid, kThreads, 0, stream,
                       Args{from, to, unsigned(rows), unsigned(columns)});
}

}  // namespace trt_deform
