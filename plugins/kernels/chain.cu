// The chain's kernel and its plans.
#include "chain.h"

#include <algorithm>

#include "chain_products.cuh"

namespace trt_deform {
namespace {

using namespace chain;

// Between one layer's turns, the rest of a network drives its weights out of L2. All blocks need
// them in the same order, so each would wait for every miss. Together they ask for all at once.
TD_INLINE void prefetch(const void* data, int bytes) {
  constexpr int kFetchBytes = 64;
  const size_t threads = size_t{gridDim.x} * blockDim.x;
#pragma unroll 1
  for (size_t i = size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < bytes / kFetchBytes;
       i += threads)
    prefetch_to_l2(static_cast<const char*>(data) + i * kFetchBytes);
}

template <class Cores, int kGroups, int kDepth, int kThreads>
__global__ void __launch_bounds__(kThreads, 1) chain_kernel(const Args a) {
  if (TD_ARCH < Cores::kFirstArch) return;
  // With 8 warps each has kGroups rows, which it takes in one batch or two.
  constexpr int kBatch = kThreads > 256 ? (kGroups + 1) / 2 : kGroups > 5 ? kGroups / 2 : kGroups;
  const int first = blockIdx.x * a.block_rows;
  // The shuffle tells the compiler that a warp's lanes agree.
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  Block block{a,
              dynamic_shared<char>(),
              first,
              min(a.block_rows, a.rows - first),
              warp,
              int(blockDim.x / 32),
              int(threadIdx.x % 32)};
  Stream<Cores, kDepth> stream(block);
  prefetch(a.data.vectors, a.data.vector_bytes);
  prefetch(a.data.weights, a.data.weight_bytes);
#pragma unroll 1
  for (int i = 0; i < a.program.count; ++i) {
    const Instruction& in = a.program.instructions[i];
    block.refresh();
    if (in.waits) finish_copies();
    if (in.barrier) __syncthreads();
    __syncwarp();
    if (in.kind == StepKind::kLinear) {
      linear<kGroups>(block, in, stream);
    } else if (in.kind == StepKind::kInput) {
      fetch(block, in);
    } else if (in.kind == StepKind::kNorm) {
      normalise<kBatch>(block, in);
    } else if (in.kind == StepKind::kSlice || in.kind == StepKind::kConcat) {
      rearrange(block, in);
    } else if (in.kind == StepKind::kSoftmax || in.kind == StepKind::kMax) {
      reduce_groups(block, in);
    } else {
      map<kBatch>(block, in);
    }
  }
}

struct Shape {
  int id;  // a variant's `block`
  const char* name;
  int first_arch, rows, depth, most_threads;
  void (*kernel)(Args);
};

template <class Cores, int kGroups, int kDepth, int kThreads>
constexpr Shape shape(int id, const char* name, int rows = 8 * kGroups) {
  return {id,
          name,
          Cores::kFirstArch,
          rows,
          kDepth,
          kThreads,
          &chain_kernel<Cores, kGroups, kDepth, kThreads>};
}

// Those of up to 512 threads are lean: they have half the registers, so more warps are resident.
const Shape kShapes[] = {
    shape<Simt, 1, 0, 256>(1, "simt 1 row", 1),     shape<Simt, 1, 0, 256>(2, "simt 4 rows", 4),
    shape<Simt, 1, 0, 256>(3, "simt 8 rows"),       shape<Simt, 4, 0, 256>(4, "simt 32 rows"),
    shape<Volta, 2, 2, 256>(10, "mma884 16 rows"),  shape<Volta, 5, 2, 256>(11, "mma884 40 rows"),
    shape<Mma, 3, 2, 256>(21, "mma 24 rows"),       shape<Mma, 5, 2, 256>(22, "mma 40 rows"),
    shape<Mma, 8, 2, 256>(23, "mma 64 rows"),       shape<Mma, 10, 2, 256>(24, "mma 80 rows"),
    shape<Mma, 2, 2, 512>(30, "mma 16 rows, lean"), shape<Mma, 4, 1, 512>(31, "mma 32 rows, lean"),
};

const ChainProgram& program_of(const ChainProblem& p, const Shape& shape, int splits) {
  return shape.rows == 1 ? p.programs->plain : p.programs->chunked[log2_of(splits)];
}

int resident_blocks(const Shape& shape, int threads, int shared, const Device& device) {
  constexpr int kReserved = 1024;          // of shared memory, for each block
  constexpr int kMostShared = 163 * 1024;  // Orin's. More was no faster on an H200
  const int registers = register_bound(shape.most_threads, 1);
  return std::min(
      65536 / (threads * registers),
      (std::min(device.shared_per_block, kMostShared) + kReserved) / (shared + kReserved));
}

// In cycles of the busiest SM.
double cost(const ChainProgram& program, const Shape& shape, int threads, int resident,
            int64_t blocks, const Device& device) {
  constexpr double kTileFetch = 45;   // 2 KiB from L2: empirical
  constexpr double kLatency = 400;    // of L2, or of an instruction's start and end: empirical
  constexpr double kValue = 0.15;     // an element of a step that is no product: empirical
  constexpr double kEpilogue = 0.06;  // an element of a product's result: empirical
  constexpr int kSchedulers = 4;      // of an SM, each with its tensor core
  const int warps = threads / 32, rows = round_up(shape.rows, 8);
  double busy = 0, latency = 0;
  for (const Instruction* in = program.instructions; in < program.instructions + program.count;
       ++in) {
    const int tiles = ceil_div(int{in->width}, kChainTile);
    const bool is_product = in->kind == StepKind::kLinear, exact = in->a.bytes == 4;
    double work = rows * kChainTile * (is_product ? kEpilogue : kValue), wait = 0;
    if (is_product) {
      // The cycles of one row by one tile.
      const int rate = shape.first_arch == 80       ? (exact ? 8 : 1)
                       : shape.first_arch && !exact ? 2
                                                    : 12;
      const int steps = ceil_div(int{in->extent}, kChainTile);
      work += steps * rows * rate;
      wait = steps * kLatency / (exact || !shape.depth ? 0.5 : shape.depth);
      busy += tiles * overlapped(work, steps * kTileFetch);
      latency += ceil_div(tiles, warps) * overlapped(kSchedulers * work, wait);
    } else {
      busy += tiles * work;
      latency += tiles * work * kSchedulers / warps;
    }
    latency += kLatency;
  }
  const int64_t own = ceil_div(blocks, device.sm_count);
  return overlapped(own * busy, ceil_div(own, resident) * latency);
}

}  // namespace

void list_chain_plans(const ChainProblem& p, const Device& device, PlanList& plans) {
  if (!RealTypes::has(p.type)) return;
  const int arch = device.arch >= 80 ? 80 : device.arch >= 70 && p.type == Element::kHalf ? 70 : 0;
  const auto add = [&](const Shape& shape) {
    const int64_t blocks = ceil_div(int64_t{p.rows}, shape.rows);
    const int registers = register_bound(shape.most_threads, 1);
    for (int threads = 64; threads <= shape.most_threads; threads *= 2) {
      if (threads * registers > device.registers_per_block) break;
      // More chunks are worth their barriers only if more blocks then share an SM.
      int most = 0;
      for (int i = 0; i < ChainPrograms::kChunkings && most * device.sm_count < blocks; ++i) {
        const ChainProgram& program = program_of(p, shape, 1 << i);
        const int shared = shape.rows * program.pitch;
        const int resident = resident_blocks(shape, threads, shared, device);
        if (!program.count || resident <= most) continue;
        most = resident;
        plans.add({shape.name,
                   {1 << i, log2_of(threads / 64), shape.id},
                   threads,
                   registers,
                   shared,
                   blocks,
                   0,
                   cost(program, shape, threads, resident, blocks, device)});
      }
    }
  };
  for (const Shape& shape : kShapes) {
    if (shape.first_arch == arch && shape.rows >= 8) add(shape);
  }
  // Failing those, the most rows that fit.
  for (int i = 2; i >= 0 && plans.size() == 0; --i) add(kShapes[i]);
}

cudaError_t launch_chain(const ChainProblem& p, const ChainData& data, const Plan& plan,
                         cudaStream_t stream) {
  const Shape* shape = std::find_if(std::begin(kShapes), std::end(kShapes),
                                    [&](const Shape& s) { return s.id == plan.variant.block; });
  if (!RealTypes::has(p.type) || shape == std::end(kShapes)) return cudaErrorNotSupported;
  const Args args{data, p.rows, shape->rows, program_of(p, *shape, plan.variant.splits)};
  return launch_kernel(shape->kernel, dim3(plan.blocks), plan.block_size, plan.shared_bytes, stream,
                       args);
}

}  // namespace trt_deform
