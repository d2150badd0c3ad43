#include "masks.h"

#include <algorithm>
#include <cmath>

#include "kernels/frame.h"
#include "kernels/masks.h"
#include "tensor.h"

namespace trt_deform {
namespace {

static_assert(sizeof(MaskWindow) == sizeof(TdMaskWindow), "The kernel writes the ABI's windows.");
constexpr int kMostMasks = 16384;

// The frame's place in the network's input along one axis, as the frame kernel chooses it.
struct Extent {
  int start, length;
};

Extent extent_of(const TdMasks& m, int axis) {
  const auto fit = [&](int i) { return m.fit[i] ? m.fit[i] : m.size[i]; };
  if (Resize(m.resize) == Resize::kStretch) return {0, fit(axis)};
  const double exact = double(m.frame[axis]) * fit(1 - axis) / m.frame[1 - axis];
  const double whole = m.round_down[axis] ? std::floor(exact) : std::nearbyint(exact);
  const int length = std::min<double>(std::max(whole, 1.), fit(axis));
  return {Resize(m.resize) == Resize::kLetterbox ? (m.size[axis] - length) / 2 : 0, length};
}

int common_divisor(int a, int b) { return b ? common_divisor(b, a % b) : a; }

// Without a stated grid: the cells, divided as little as will make the bars whole cells.
int grid_of(const TdMasks& m, const Extent* extents, int axis) {
  if (m.grid[axis]) return m.grid[axis];
  if (extents[0].length == m.size[0] && extents[1].length == m.size[1]) return m.cells[axis];
  int unit = 0;
  for (const int i : {0, 1}) {
    const int stride = m.size[i] % m.cells[i] ? 1 : m.size[i] / m.cells[i];
    for (const int part : {stride, extents[i].start, extents[i].length})
      unit = common_divisor(unit, part);
  }
  return extents[axis].length / unit;
}

// `points` spread evenly over a part of `others`, each of which is 1 wide.
Resampling bilinear(int points, double start, double length, int others) {
  const double step = length / points;
  return {float(start + step / 2 - 0.5), float(step), others - 1, false};
}

MaskAxis axis_of(const TdMasks& m, int axis) {
  const Extent extents[] = {extent_of(m, 0), extent_of(m, 1)};
  const int pixels = m.pixels[axis] ? m.pixels[axis] : m.frame[axis];
  const int grid = grid_of(m, extents, axis), cells = m.cells[axis];
  const auto in_cells = [&](int length) { return double(length) * cells / m.size[axis]; };
  const Resampling nearest{0, float(grid) / float(pixels), grid - 1, true};
  return {pixels, float(double(pixels) / m.frame[axis]),
          m.nearest ? nearest : bilinear(pixels, 0, grid, grid),
          bilinear(grid, in_cells(extents[axis].start), in_cells(extents[axis].length), cells)};
}

MaskProblem problem_of(const TdMasks& m) {
  for (const int i : {0, 1}) {
    expect_within(m.size[i], "network's height or width", 1, kMaxFrameSide);
    expect_within(m.fit[i], "fit's height or width", 0, m.size[i]);
    expect_within(m.grid[i], "masks' grid's height or width", 0, kMaxFrameSide);
    expect_within(m.frame[i], "frame's height or width", 1, kMaxFrameSide);
    expect_within(m.pixels[i], "masks' height or width", 0, kMaxFrameSide);
    expect_within(m.cells[i], "prototypes' height or width", 1, kMaxFrameSide);
  }
  expect_within(m.resize, "way to resize", 0, int(Resize::kLetterboxCorner));
  expect_within(m.most, "number of masks", 1, kMostMasks);
  expect_within(m.channels, "number of prototypes", 1, kMaxMaskChannels);
  const int64_t cells = int64_t{m.cells[0]} * m.cells[1];
  expect_within(cells * m.channels, "number of the prototypes' elements", 1, kMaxElements);
  expect_within(cells * m.most, "number of the masks' logits", 1, kMaxElements);
  require(m.prototype_type == TD_FLOAT || m.prototype_type == TD_HALF,
          "The prototypes must be FP32 or FP16.");
  const Element type = m.prototype_type == TD_HALF ? Element::kHalf : Element::kFloat;
  return {m.most, m.channels,  type,        axis_of(m, 0),  axis_of(m, 1),
          m.bias, m.threshold, m.crop != 0, m.word_capacity};
}

void expect_address(const void* address, const char* name, int alignment) {
  require(address && reinterpret_cast<uintptr_t>(address) % alignment == 0, "The masks' ", name,
          " is at ", address, ", but must be at a multiple of ", alignment,
          " bytes, and not null.");
}

}  // namespace

int64_t masks_workspace(const TdMasks& masks) { return mask_workspace(problem_of(masks)); }

void enqueue_masks(const TdMasks& m, cudaStream_t stream) {
  const MaskProblem problem = problem_of(m);
  expect_address(m.prototypes, "`prototypes`", element_bytes(problem.type));
  expect_address(m.coefficients, "`coefficients`", 4);
  expect_address(m.boxes, "`boxes`", 4);
  expect_address(m.scores, "`scores`", 4);
  expect_address(m.count, "`count`", 4);
  expect_address(m.windows, "`windows`", 8);
  expect_address(m.words, "`words`", 4);
  expect_address(m.workspace, "`workspace`", 4);
  auto* windows = reinterpret_cast<MaskWindow*>(m.windows);
  const MaskData data{m.prototypes, m.coefficients, m.boxes, m.scores,
                      m.count,      windows,        m.words, m.workspace};
  check_cuda(launch_masks(problem, data, stream), "making masks");
}

}  // namespace trt_deform
