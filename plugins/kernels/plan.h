// Plans: the ways to launch an operator for a problem, listed before any GPU is involved.
// docs/kernels.md has a glossary of the words that this folder uses.
#pragma once

#include <cmath>
#include <cstdint>
#include <stdexcept>

#include "element.h"

#ifdef __CUDACC__
#define TD_HOST_DEVICE __host__ __device__
#else
#define TD_HOST_DEVICE
#endif

namespace trt_deform {

struct Device {
  int arch;
  int sm_count;
  int threads_per_block;
  int registers_per_block;
  int shared_per_block;
};

// What tells a plan from the others of its operator. Engines store it as one decimal number, so a
// number is never given a second meaning. 3108 is splits = 4, tiling = 1, block = 8.
//
//                 splits share   tiling                             block
//   convolution   the steps      a ConvTiling                       a ConvTile's id, or 1 to 9
//   aggregation   gather's taps  gather: 0; a WindowTile's tiling   log2(threads), or 20 more
//   attention     the points     log2(columns); by quads, 4 more    log2(threads)
//   normalisation nothing: 1     0; in HWC8, 1 + a band's doublings log2(threads)
//   dense         nothing: 1     simt: 0; else mma's tiles          log2(threads)
//   chain         a hidden layer log2(threads / 64)                 a Shape's id
//   the others    nothing: 1     0                                  log2(threads)
struct Variant {
  int splits;  // into how many parts a sum is split; the thousands hold one less
  int tiling;  // how the outputs are dealt to blocks; the hundreds
  int block;   // what one block is; the last two digits, never 0, since number 0 means no plan

  constexpr int number() const { return (splits - 1) * 1000 + tiling * 100 + block; }
  static constexpr Variant of(int number) {
    return {number / 1000 + 1, number / 100 % 10, number % 100};
  }
  constexpr bool has_number() const {
    return splits >= 1 && tiling >= 0 && tiling <= 9 && block >= 1 && block <= 99;
  }
  constexpr bool same_but_for_splits(const Variant& other) const {
    return tiling == other.tiling && block == other.block;
  }
};

struct Plan {
  const char* kernel;  // its name, for people
  Variant variant;
  int block_size;
  int registers;
  int shared_bytes;
  int64_t blocks;
  int64_t workspace_bytes;
  double cost;  // Estimated time, comparable only among the plans of one problem.
  // The first version of the stored data whose engines have the workspace for it.
  int since = 1;
};

// Of fixed capacity, because plans are also listed in enqueue, which must not allocate.
class PlanList {
 public:
  static constexpr int kCapacity = 128;

  void add(const Plan& plan) {
    if (size_ == kCapacity) {
      throw std::length_error(
          "The kernels offer more plans than PlanList::kCapacity.\nThis is a fault in trt-deform: "
          "please report it.");
    }
    if (!plan.variant.has_number()) {
      throw std::out_of_range(
          "A plan's variant does not fit the digits of its number.\nThis is a fault in trt-deform: "
          "please report it.");
    }
    plans_[size_++] = plan;
  }
  Plan* begin() { return plans_; }
  Plan* end() { return plans_ + size_; }
  const Plan* begin() const { return plans_; }
  const Plan* end() const { return plans_ + size_; }
  int size() const { return size_; }

 private:
  Plan plans_[kCapacity];
  int size_ = 0;
};

// The time of work that keeps an SM busy for `busy` and waits for `latency`. Either hides most of
// the other.
inline double overlapped(double busy, double latency) {
  return std::sqrt(busy * busy + latency * latency);
}

constexpr int kBlockSizes[] = {64, 128, 256, 512, 1024};

// The most registers that ptxas gives a thread under __launch_bounds__(threads, blocks).
constexpr int register_bound(int threads, int blocks) {
  return 65536 / (threads * blocks) > 255 ? 255 : 65536 / (threads * blocks) / 8 * 8;
}

template <class A, class B>
TD_HOST_DEVICE constexpr A ceil_div(A a, B b) {
  return static_cast<A>((a + b - 1) / b);
}

template <class A, class B>
TD_HOST_DEVICE constexpr A round_up(A a, B b) {
  return static_cast<A>(ceil_div(a, b) * b);
}

// Divides by multiplying, which needs no per-thread registers when the operands are uniform.
// Exact while dividend * value < 2^31.
struct Divisor {
  unsigned value, reciprocal;

  constexpr Divisor(int divisor)
      : value(divisor), reciprocal(ceil_div(int64_t{1} << 31, divisor)) {}
  TD_HOST_DEVICE constexpr int quotient(unsigned dividend) const {
    return static_cast<uint64_t>(2 * dividend) * reciprocal >> 32;
  }
};

constexpr int log2_of(int power) { return power > 1 ? 1 + log2_of(power / 2) : 0; }

}  // namespace trt_deform
