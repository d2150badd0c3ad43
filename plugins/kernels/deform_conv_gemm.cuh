// Deformable convolution as one implicit GEMM, whose A operand is sampled as it is needed.
//
//                                            filters       kN outputs
//                                                        +------------+
//                                                     kK |############|  copy_filters
//                                                        |            |
//               K = taps * channels                      +------------+
//             +------+------+------+------+              +------------+
//   kM pixels |######|      |      |      |   samples    |accumulators|  in registers (Math)
//             +------+------+------+------+              +------------+
//              a step: one tap of one chunk (kK channels)
//
//   grid: (tiles of pixels, groups * tiles of outputs, split-K's splits)
//
// K is taken in segments. For each, a block locates its pixels' taps once, in a table. The mainloop
// is double-buffered: a step is sampled into one buffer of shared memory while the step before is
// multiplied from the other:
//
//   buffer 0   sample 0 | multiply 0 | sample 2   | multiply 2 |
//   buffer 1            | sample 1   | multiply 1 | sample 3   | ...
//
// Taps are the inner loop, so that the lines which one tap loads are still in L1 for the next.
// With split-K a block takes consecutive steps, so it fills the table for its own segments only.
#pragma once

#include <cstdio>

#include "deform_conv_common.cuh"

namespace trt_deform {

// A tile's parameters have types of their own, so that a table of tiles says which is which.

// The threadblock tile: a block makes M pixels by N outputs, and a step takes K channels.
template <int M, int N, int K>
struct Shape {
  static constexpr int kM = M, kN = N, kK = K;
};

// The samples that a thread keeps in flight. Each holds 16 registers of corners, or 8 in INT8.
template <int kCount>
struct Ahead {
  static constexpr int kSamples = kCount;
};

// The blocks that must fit an SM together, which bounds a thread's registers.
template <int kCount>
struct Resident {
  static constexpr int kBlocks = kCount;
};

// Rows of K elements in shared memory, of which eight neighbours must spread a column over the
// banks. Each is padded by a vector, or else, if it is 128 bytes long, swizzled.
template <class T, int K, bool kSwizzle = false>
struct SharedRows {
  static constexpr bool kSwizzled = kSwizzle;
  static constexpr int kVector = 16 / sizeof(T), kPitch = kSwizzled ? K : K + kVector;

  // Where element k of a row lies in it. This repeats every 8 rows.
  static TD_INLINE unsigned column(unsigned row, unsigned k) {
    return kSwizzled ? k ^ row % 8 * kVector : k;
  }
};

// Their accumulators take half of an SM's registers.
template <class Math>
constexpr bool kLargest = (Math::kM * Math::kN) > 128 * 128;

// Math multiplies the tiles. It gives the types T and Rows (a SharedRows); the sizes kM, kN, kK,
// kThreads and kSubsteps; kFirstArch and kLastArch; kCycles for a step's product; and
//   source_row(r)         the output channel whose weights belong in row r of the shared tile,
//   multiply(a, b, i, t)  adds thread t's part of substep i of the product,
//   visit(scratch, f)     calls f(row, column, sums) for each run of 8 output channels.
// kAhead is how many 16-byte samples a thread keeps in flight.
template <class Math, int kAhead>
class ImplicitGemm {
 public:
  using T = typename Math::T;
  using Rows = typename Math::Rows;
  static constexpr int kM = Math::kM, kN = Math::kN, kK = Math::kK, kThreads = Math::kThreads;
  // kLanes threads share a row of samples, and kFilterLanes a row of filters.
  static constexpr int kVector = Corners<T>::kChannels, kLanes = kK / kVector;
  static constexpr int kFilterVector = 16 / sizeof(T), kFilterLanes = kK / kFilterVector;
  static constexpr int kRows = kThreads / kLanes, kFilterRows = kThreads / kFilterLanes;
  static constexpr int kSamples = kM / kRows;  // for each thread in a step
  static_assert(kM % kRows == 0 && kSamples % kAhead == 0, "threads must divide the tile");
  static_assert(kRows % 8 == 0 && kFilterRows % 8 == 0, "a thread's rows must have one order");

  struct Shared {
    T samples[2][kM * Rows::kPitch];
    T filters[2][kN * Rows::kPitch];
    Weights<T> weights[kM * kTableSlots];
    unsigned origins[kM * kTableSlots];
    int4 pixels[kM];  // ox, oy, image, oy * Wo + ox
  };

  TD_INLINE ImplicitGemm(const ConvArgs& args, Shared& shared)
      : a_(args),
        p_(args.p),
        s_(shared),
        group_(args.output_tiles.quotient(blockIdx.y)),
        first_output_((blockIdx.y - group_ * args.output_tiles.value) * kN) {}

  TD_INLINE void run() {
    const unsigned map = p_.y.out_size * p_.x.out_size;
    for (int row = threadIdx.x; row < kM; row += kThreads) {
      const unsigned i = min(blockIdx.x * kM + row, p_.batch * map - 1);
      const int2 at = patch_order(i % map, p_.y.out_size, p_.x.out_size);
      s_.pixels[row] = make_int4(at.x, at.y, i / map, at.y * p_.x.out_size + at.x);
    }
    __syncthreads();

    // The table holds one offset group, or several narrow ones that make up a chunk between them.
    const int width = p_.group_inputs, offset_width = p_.offset_inputs;
    const int taps = p_.taps;
    const int segment_taps = kTableSlots >> a_.set_shift;
    for (int begin = group_ * width, end; begin < group_end(); begin = end) {
      end =
          min((a_.offset_inputs.quotient(begin) + (1 << a_.set_shift)) * offset_width, group_end());
      for (int tap = 0; tap < taps; tap += segment_taps) {
        run_segment({begin, end, tap, min(segment_taps, taps - tap)});
      }
    }
    epilogue();
  }

 private:
  // Worked out anew each time, so that it holds no register through the mainloop.
  TD_INLINE int group_end() const {
    return (a_.output_tiles.quotient(fresh_block_row()) + 1) * p_.group_inputs;
  }

  // The channels and taps that one filling of the table serves.
  struct Segment {
    int begin, end, first_tap, taps;
  };

  // One tap of one chunk; `channel` is this thread's within it.
  struct Step {
    int channel, tap;

    TD_INLINE Step next(const Segment& segment) const {
      return tap + 1 < segment.taps ? Step{channel, tap + 1} : Step{channel + kK, 0};
    }
  };

  struct Pending {
    Corners<T> corners;
    Weights<T> weights;
  };

  TD_INLINE void run_segment(const Segment& segment) {
    const int chunks = ceil_div(segment.end - segment.begin, kK);
    // Counted from the segment's first step. A running count would hold a register.
    const int span = (a_.offset_inputs.quotient(segment.begin + 1) -
                      a_.offset_inputs.quotient(group_end() - p_.group_inputs)) >>
                     a_.set_shift;
    const int ours =
        blockIdx.z * a_.split_steps - span * a_.span_steps - segment.first_tap * chunks;
    const int first = max(ours, 0);
    const int count = min(ours + a_.split_steps, chunks * segment.taps) - first;
    if (count <= 0) return;
    thread_ = kLargest<Math> ? fresh_thread_index() : threadIdx.x;
    const int lane = (kCuda11 ? fresh_thread_index() : thread_) % kLanes * kVector;
    Step step{segment.begin + first / segment.taps * kK + lane, first % segment.taps};
    copy_filters(segment, step, 0);
    if (is_half(p_.offset_type)) {
      fill_table<__half>(segment);
    } else {
      fill_table<float>(segment);
    }
    __syncthreads();

    const int set = a_.set_shift ? lane >> (__ffs(kK) - 1 - a_.set_shift) : 0;
    const int entry = sample_row() * kTableSlots + set;
    Pending pending[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) fetch(segment, step, entry, i, pending[i]);
#pragma unroll
    for (int i = 0; i < kSamples; ++i) advance(segment, step, entry, i, 0, pending);
    finish_copies();
    __syncthreads();

    int buffer = 0;
#pragma unroll 1
    for (int left = count - 1; left > 0; --left, buffer ^= 1) {
      step = step.next(segment);
      copy_filters(segment, step, buffer ^ 1);
#pragma unroll
      for (int substep = 0; substep < Math::kSubsteps; ++substep) {
        math_.multiply(s_.samples[buffer], s_.filters[buffer], substep, thread_);
#pragma unroll
        for (int i = 0; i < kSamples; ++i) {
          if (i * Math::kSubsteps / kSamples == substep)
            advance(segment, step, entry, i, buffer ^ 1, pending);
        }
      }
      finish_copies();
      __syncthreads();
    }
#pragma unroll
    for (int substep = 0; substep < Math::kSubsteps; ++substep) {
      math_.multiply(s_.samples[buffer], s_.filters[buffer], substep, thread_);
    }
    __syncthreads();
  }

  // A thread keeps to one slot, so that it works out its tap once.
  template <class O>
  TD_INLINE void fill_table(const Segment& segment) {
    constexpr int kPixels = kThreads / kTableSlots, kEach = ceil_div(kM, kPixels);
    // Loads in flight together: fewer where the accumulators, or CUDA 11, leave few registers.
    constexpr int kMost = kLargest<Math> ? (kCuda11 ? 1 : 2) : (kCuda11 ? 3 : 5);
    constexpr int kBatch = kEach < kMost ? kEach : kMost;
    const unsigned thread = fresh_thread_index();
    if (thread >= kPixels * kTableSlots) return;
    // Neighbouring threads read neighbouring offsets: a pixel's if channels are last, else a tap's.
    const bool by_pixel = p_.offset.channel == 1;
    const int slot = by_pixel ? thread % kTableSlots : thread / kPixels;
    const int tap = min(segment.first_tap + (slot >> a_.set_shift), p_.taps - 1);
    // The second channel is of the same group, and its quotient is none that run() would keep.
    const int group =
        min(a_.offset_inputs.quotient(segment.begin + 1) + (slot & ((1 << a_.set_shift) - 1)),
            p_.offset_groups - 1);
    const int row = a_.kernel_width.quotient(tap), column = tap - row * p_.x.kernel;
#pragma unroll 1
    for (int start = by_pixel ? thread / kTableSlots : thread % kPixels; start < kM;
         start += kBatch * kPixels) {
      TapInputs inputs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int4& pixel = s_.pixels[min(start + i * kPixels, kM - 1)];
        inputs[i] = load_tap<O>(a_, pixel.z, pixel.w, group * p_.taps + tap);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (start + i * kPixels >= kM) break;
        const int4 pixel = s_.pixels[start + i * kPixels];
        const int at = (start + i * kPixels) * kTableSlots + slot;
        s_.origins[at] =
            locate_tap(p_, pixel.z, pixel.y, pixel.x, row, column, inputs[i], s_.weights[at]);
      }
    }
  }

  // A lane beyond the segment's channels samples its last ones again; their filters are zero.
  TD_INLINE void fetch(const Segment& segment, Step step, int entry, int i,
                       Pending& pending) const {
    entry += i * kRows * kTableSlots + (step.tap << a_.set_shift);
    pending.weights = s_.weights[entry];
    pending.corners.load(a_.data.input,
                         s_.origins[entry] + min(step.channel, segment.end - kVector),
                         step_right(p_), step_down(p_));
  }

  // Stores sample i of a step, and starts the loads of the one kAhead later.
  TD_INLINE void advance(const Segment& segment, Step step, int entry, int i, int buffer,
                         Pending (&pending)[kAhead]) {
    Pending& slot = pending[i % kAhead];
    const int at = (i * kRows + sample_row()) * Rows::kPitch +
                   Rows::column(sample_row(), thread_ % kLanes * kVector);
    slot.corners.blend_into(s_.samples[buffer] + at, slot.weights);
    fetch(segment, i + kAhead < kSamples ? step : step.next(segment), entry,
          (i + kAhead) % kSamples, slot);
  }

  TD_INLINE void copy_filters(const Segment& segment, Step step, int buffer) {
    const int width = p_.group_inputs, outputs = p_.group_outputs;
    const unsigned pitch = p_.taps * width, row = thread_ / kFilterLanes;
    const int lane = thread_ % kFilterLanes * kFilterVector;
    if (kFilterLanes != kLanes) step.channel += lane - thread_ % kLanes * kVector;
    const int output = first_output_ + Math::source_row(row);
    const int rows_left = step.channel < segment.end ? outputs - output : 0;
    const unsigned first = (group_ * outputs + output) * pitch +
                           (segment.first_tap + step.tap - group_) * width + step.channel;
#pragma unroll
    for (int i = 0; i < ceil_div(kN, kFilterRows); ++i) {
      if (kN < kFilterRows && row >= kN) break;
      const int down = Math::source_row(i * kFilterRows);  // it permutes bits, so it is additive
      copy16(
          s_.filters[buffer] + ((i * kFilterRows + row) * Rows::kPitch + Rows::column(row, lane)),
          static_cast<const T*>(a_.data.weight) + (first + down * pitch),
          down < rows_left ? 16 : 0);
    }
  }

  // Rows of 64 bytes are stored two at a time, and share no bank if they are four apart.
  TD_INLINE unsigned sample_row() const {
    const unsigned row = thread_ / kLanes;
    return kK * sizeof(T) == 64 && kLanes == 8 ? row / 8 * 8 + row % 2 * 4 + row % 8 / 2 : row;
  }

  // With split-K it only stores the accumulators, and the reduction kernel does the rest.
  TD_INLINE void epilogue() {
    const unsigned map = p_.y.out_size * p_.x.out_size, pixels = p_.batch * map;
    const int outputs = p_.group_outputs;
    const unsigned tile = fresh_block_row(), group = a_.output_tiles.quotient(tile);
    math_.visit(&s_, [&](int row, int column, float (&sums)[8]) {
      column += (tile - group * a_.output_tiles.value) * kN;
      if (blockIdx.x * kM + row >= pixels || column >= outputs) return;
      const int4 pixel = s_.pixels[row];
      if (a_.splits == 1) return write_outputs<T>(a_, pixel.z, pixel.w, group, column, sums);
      const unsigned line = (blockIdx.z * pixels + pixel.z * map + pixel.w) * p_.groups + group;
      float* to = a_.partials + (line * round_up(outputs, 8) + column);
      store16(to, sums);
      store16(to + 4, sums + 4);
    });
  }

  const ConvArgs& a_;
  const ConvProblem& p_;
  Shared& s_;
  int group_, first_output_;
  unsigned thread_;  // the largest tiles read it afresh for each segment
  Math math_;
};

// Nano and TX2 give a block half of their registers, so never hold just one.
template <class Math, int kResident>
constexpr int kFirstArch = kResident == 1 && Math::kFirstArch < 70 ? 70 : Math::kFirstArch;

template <class Math, int kAhead, int kResident>
__global__ void __launch_bounds__(Math::kThreads, kResident)
    deform_conv_gemm_kernel(const ConvArgs args) {
  // On Thor the largest tile has no registers for a second sample.
  constexpr bool kCrowded = TD_ARCH >= 100 && kLargest<Math>;
  using Gemm = ImplicitGemm<Math, kCrowded ? 1 : kAhead>;
  extern __shared__ __align__(128) unsigned char gemm_shared[];
  if (TD_ARCH >= kFirstArch<Math, kResident>)
    Gemm(args, *reinterpret_cast<typename Gemm::Shared*>(gemm_shared)).run();
}

// In cycles of an SM's L1, which moves 128 bytes in one.
template <class Math>
double step_cycles() {
  constexpr double kSampleMoves = 6.0;  // four corners and a store; the sixth is empirical
  constexpr double kFilterMoves = 2.0;  // a load and a store
  const double moves = (kSampleMoves * Math::kM + kFilterMoves * Math::kN) * Math::kK *
                       sizeof(typename Math::T) / 128;
  return moves + Math::kCycles;
}

template <class Math, class SamplesAhead, class ResidentBlocks>
ConvTile conv_tile(int id, const char* method) {
  constexpr int kAhead = SamplesAhead::kSamples, kResident = ResidentBlocks::kBlocks;
  ConvTile tile{id,
                {},
                {},
                ElementOf<typename Math::T>::kValue,
                kFirstArch<Math, kResident>,
                Math::kLastArch,
                Math::kM,
                Math::kN,
                Math::kK,
                Math::kThreads,
                kResident,
                sizeof(typename ImplicitGemm<Math, kAhead>::Shared),
                step_cycles<Math>(),
                Math::kFirstArch >= 70,
                deform_conv_gemm_kernel<Math, kAhead, kResident>};
  std::snprintf(tile.name, sizeof tile.name, "%s %dx%dx%d", method, tile.pixels, tile.outputs,
                tile.depth);
  std::snprintf(tile.repacked_name, sizeof tile.repacked_name, "%.23s, repacked", tile.name);
  return tile;
}

}  // namespace trt_deform
