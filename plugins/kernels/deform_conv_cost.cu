#include "deform_conv_cost.cuh"

#include <algorithm>

namespace trt_deform {
namespace {

// The products that an SM's tensor cores make in a cycle.
double tensor_rate(Element type, const Device& device) {
  constexpr double kXavier = 512.0, kOrin = 1024.0;  // in FP16, from their data sheets
  constexpr double kOthers = 4096.0;                 // empirical, on an H200
  // Three products at half the rate, and splitting their operands.
  constexpr double kTf32Loss = 16.0;
  const double half = device.arch < 80 ? kXavier : device.arch == 87 ? kOrin : kOthers;
  if (type == Element::kFloat) return std::min(kOthers / kTf32Loss, half / 6);
  return type == Element::kInt8 ? 2 * half : half;
}

}  // namespace

double staging_cost(const Route& route, const Device& device) {
  constexpr double kLaunchCycles = 3700.0;  // one more kernel: empirical
  // For an SM to read and write. Filters are moved element by element: empirical.
  constexpr double kImageBytesPerCycle = 16.0, kFilterBytesPerCycle = 1.4;
  const double moving = route.part.batch * route.image_bytes / kImageBytesPerCycle +
                        route.filter_bytes / kFilterBytesPerCycle;
  return route.staged_bytes() ? kLaunchCycles + moving / device.sm_count : 0;
}

// An SM's blocks share its throughput, and hide each other's latency while resident together.
double gemm_cost(const ConvProblem& p, const ConvTile& tile, int splits, int64_t blocks,
                 const Device& device) {
  constexpr double kStepLatency = 820.0;   // a step waits for loads and a barrier: empirical
  constexpr double kFillLatency = 2100.0;  // a table waits for offsets, then for samples: empirical
  constexpr double kFillCycles = 5.3;      // for each pixel of a table: empirical
  constexpr double kLineCycles = 2.5;      // for a further line in a pixel's sample: empirical
  constexpr double kOutputCycles = 0.28;   // the epilogue of one output: empirical
  constexpr double kReduceCycles = 2300.0;       // launching the split-K reduction: empirical
  constexpr double kPartialBytesPerCycle = 9.3;  // for an SM to write and read back: empirical

  const Walk walk(p, tile);
  const int steps = ceil_div(walk.steps, splits), fills = 1 + ceil_div(walk.segments - 1, splits);
  // step_cycles counts bytes, but L1 gives no more than one line in a cycle, however little of it.
  const int pair = p.type == Element::kInt8 ? 2 : 1;
  const double lines = std::max(walk.sets - tile.depth * pair * element_bytes(p.type) / 128.0, 0.0);
  const double products = tile.on_tensor_cores ? tile.pixels * tile.outputs * tile.depth : 0;
  const double step_cycles = tile.step_cycles + products / tensor_rate(p.type, device);

  const int resident = resident_blocks(tile, device);
  const double queue = ceil_div(blocks, device.sm_count);
  const double pixel_cycles = steps * lines * kLineCycles + fills * kFillCycles +
                              std::min(tile.outputs, p.group_outputs) * kOutputCycles;
  const double busy = queue * (steps * step_cycles + tile.pixels * pixel_cycles);
  const double latency =
      std::max(queue / resident, 1.0) * (steps * kStepLatency + fills * kFillLatency);
  const double reduce =
      kReduceCycles + partial_bytes(p, splits) / (kPartialBytesPerCycle * device.sm_count);
  return overlapped(busy, latency) + (splits > 1 ? reduce : 0);
}

double warp_cost(const ConvProblem& p, int threads, int64_t blocks, const Device& device) {
  constexpr double kSampleCycles = 44.0;  // for a warp's two samples, beyond latency: empirical
  constexpr double kProductCycles = 8.4;  // a product with the load of its filters: empirical
  constexpr double kStepLatency = 960.0;  // a step waits for offsets, and then corners: empirical
  constexpr double kLoneWarpLoss = 0.2;   // the warps of a block share lines in L1: empirical
  // In steps, for each of a block's warps: it holds its place until the last ends. Empirical.
  constexpr double kWaitSteps = 0.4;
  constexpr int kProductBytes = 8;  // of a piece, that a lane gives to one product
  const int products = warp_fragments(p) * p.input.pixel * element_bytes(p.type) / kProductBytes;
  const int warps = threads / 32, steps = warp_steps(p);
  const double block_steps = steps * (warps + kLoneWarpLoss) + warps * warps * kWaitSteps;
  const double busy =
      ceil_div(blocks, device.sm_count) * block_steps * (kSampleCycles + products * kProductCycles);
  return overlapped(busy, (steps + 1) * kStepLatency);
}

double direct_cost(const ConvProblem& p, int threads, int64_t blocks, const Device& device) {
  // A warp's loads for one channel of one tap; they touch more lines if channels are last:
  // empirical.
  const double channel_cycles = p.channels_last ? 110.0 : 23.0;
  constexpr double kLocateCycles = 28.0;  // and those of an offset group's tap: empirical
  constexpr double kLatency = 620.0;      // a thread's channels follow one another: empirical
  // Block sizes differ little, so near ties go to this one: empirical.
  constexpr int kBestThreads = 256;
  constexpr double kOtherLoss = 1.05;
  const double warps = double(ceil_div(blocks, device.sm_count)) * threads / 32 *
                       (threads == kBestThreads ? 1.0 : kOtherLoss);
  const double locating = ceil_div(p.group_inputs, p.offset_inputs) * warps * kLocateCycles;
  return p.taps *
         overlapped(p.group_inputs * warps * channel_cycles + locating, p.group_inputs * kLatency);
}

}  // namespace trt_deform
