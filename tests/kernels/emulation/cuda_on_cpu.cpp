// Runs a block's threads as coroutines. Each warp runs as far ahead as the block's barriers let it,
// in an order that changes from barrier to barrier, so a missing barrier gives a wrong result.
#include "cuda_on_cpu.h"

#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "ptx_on_cpu.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace trt_deform {
uint4 shared[164 * 64];
cudaError_t probe_kernels() { return cudaSuccess; }
}  // namespace trt_deform

namespace {

constexpr int kPoison = 0xFF;  // in shared memory when a block starts, and beyond it at its end

enum State { kRunning, kAtExchange, kAtBarrier, kEnded };
struct Copy {
  void* to;
  uint4 bytes;
};
struct Thread {
  std::vector<Copy> copies;  // that it has yet to wait for
  ucontext_t context;
  State state;
  char stack[32 * 1024];
};

Thread threads[1024];
ucontext_t scheduler;
const std::function<void()>* body;
unsigned offered[32], exchanged[32];
std::mt19937 order;

void wait_at(State state) {
  Thread& own = threads[threadIdx.x];
  own.state = state;
  swapcontext(&own.context, &scheduler);
}

std::vector<int> shuffled(int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  std::shuffle(numbers.begin(), numbers.end(), order);
  return numbers;
}

int count_at(State state, int first, int count) {
  return std::count_if(threads + first, threads + first + count,
                       [&](const Thread& thread) { return thread.state == state; });
}

// False if only some of its lanes come to an exchange.
bool run_warp(int first) {
  for (;;) {
    for (const int lane : shuffled(32)) {
      threadIdx.x = first + lane;
      swapcontext(&scheduler, &threads[threadIdx.x].context);
    }
    const int waiting = count_at(kAtExchange, first, 32);
    if (waiting < 32) return waiting == 0;
    std::copy_n(offered, 32, exchanged);
  }
}

// False if only some of its threads come to a barrier, or if it writes beyond its shared memory.
bool run_block(int count, int shared_bytes) {
  auto* memory = reinterpret_cast<unsigned char*>(trt_deform::shared);
  const int watched = std::min<int>(shared_bytes + 32 * 1024, sizeof trt_deform::shared);
  std::memset(memory, kPoison, watched);
  for (Thread* thread = threads; thread < threads + count; ++thread) {
    thread->copies.clear();
    getcontext(&thread->context);
    thread->context.uc_stack = {thread->stack, 0, sizeof thread->stack};
    makecontext(&thread->context, [] { (*body)(), wait_at(kEnded); }, 0);
  }
  do {
    for (const int warp : shuffled(count / 32)) {
      if (!run_warp(32 * warp)) return false;
    }
  } while (count_at(kAtBarrier, 0, count) == count);
  return count_at(kEnded, 0, count) == count &&
         std::all_of(memory + shared_bytes, memory + watched,
                     [](int byte) { return byte == kPoison; });
}

}  // namespace

void __syncthreads() { wait_at(kAtBarrier); }

const unsigned* exchange(unsigned word) {
  offered[threadIdx.x % 32] = word;
  wait_at(kAtExchange);
  return exchanged;
}

void start_copy(void* to, const void* from, int bytes) {
  Copy copy{to, {}};
  std::memcpy(&copy.bytes, from, bytes);
  std::memset(to, kPoison, sizeof copy.bytes);
  threads[threadIdx.x].copies.push_back(copy);
}

void ptx::cp_async_wait_all() {
  for (const Copy& copy : threads[threadIdx.x].copies) *static_cast<uint4*>(copy.to) = copy.bytes;
  threads[threadIdx.x].copies.clear();
}

cudaError_t emulate(const std::function<void()>& thread, dim3 grid, int count, int shared_bytes) {
  body = &thread, blockDim = count, gridDim = grid;
  for (const int block : shuffled(grid.x * grid.y * grid.z)) {
    blockIdx = dim3(block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y);
    if (!run_block(count, shared_bytes)) return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  std::memset(to, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

// An Orin's. For the paths of older boards, it has the least shared memory of any.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const char* path = std::getenv("TRT_DEFORM_FORCE_PATH");
  *value = attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin ? (path && *path ? 48 : 163) * 1024
           : attribute == cudaDevAttrMaxThreadsPerBlock         ? 1024
           : attribute == cudaDevAttrMaxRegistersPerBlock       ? 65536
           : attribute == cudaDevAttrComputeCapabilityMinor     ? 7
                                                                : 8;
  return cudaSuccess;
}
