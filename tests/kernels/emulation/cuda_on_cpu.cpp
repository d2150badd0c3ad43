// Runs a block's threads as coroutines. Each warp runs as far ahead as the block's barriers let it,
// in an order that changes from barrier to barrier, so a missing barrier gives a wrong result.
#include "cuda_on_cpu.h"

#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

dim3 threadIdx, blockIdx, blockDim;

namespace trt_deform {
uint4 shared[4096];
cudaError_t probe_kernels() { return cudaSuccess; }
}  // namespace trt_deform

namespace {

constexpr int kPoison = 0xFF;  // in shared memory when a block starts, and beyond it at its end

enum State { kRunning, kAtExchange, kAtBarrier, kEnded };
struct Thread {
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
  std::memset(memory, kPoison, sizeof trt_deform::shared);
  for (Thread* thread = threads; thread < threads + count; ++thread) {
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
         std::all_of(memory + shared_bytes, memory + sizeof trt_deform::shared,
                     [](int byte) { return byte == kPoison; });
}

}  // namespace

void __syncthreads() { wait_at(kAtBarrier); }

const unsigned* exchange(unsigned word) {
  offered[threadIdx.x % 32] = word;
  wait_at(kAtExchange);
  return exchanged;
}

cudaError_t emulate(const std::function<void()>& thread, dim3 grid, int count, int shared_bytes) {
  body = &thread, blockDim = count;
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

// An Orin's, but with the least shared memory of any board.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMaxThreadsPerBlock       ? 1024
           : attribute == cudaDevAttrMaxRegistersPerBlock   ? 65536
           : attribute == cudaDevAttrComputeCapabilityMinor ? 7
                                                            : 8;
  return cudaSuccess;
}
