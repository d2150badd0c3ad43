// From a camera's frames to a network's input: resizing, colour conversion and normalisation.
#pragma once

#include <cuda_runtime_api.h>

#include "placement.h"
#include "plan.h"

namespace trt_deform {

constexpr int kMaxFrameSide = 16384;  // keeps the filter's integer coordinates below 2^30

// Callers write these numbers into a layout.
enum class PixelFormat {
  kRgb,
  kBgr,
  kRgbx,
  kBgrx,
  kGrey,
  kNv12Bt601,
  kNv12Bt601Full,
  kNv12Bt709,
  kNv12Bt709Full,
};

// How one frame lies in its words. It is on the GPU, so one launch serves frames of any size.
struct FrameLayout {
  int height, width;
  int format;  // a PixelFormat
  int pitch;   // bytes from one row to the next, in either plane
  int chroma;  // the byte at which NV12's second plane starts
};

enum class Resize { kStretch, kLetterbox, kLetterboxCorner };

struct FrameAxis {
  int size;         // of the network's input
  int fit;          // the part of it that a frame is scaled into
  bool round_down;  // a letterbox's side, rather than to the nearest
};

struct FrameProblem {
  int batch;
  int words;           // that hold each frame's bytes, or 0 if the frames are floats
  FrameLayout floats;  // their layout, with the pitch in elements
  FrameAxis y, x;
  Resize resize;
  bool antialias;
  bool bgr;  // the network's order
  // An output is pixel * scale + bias, or `fill` in the bars.
  float scale[3], bias[3], fill[3];
  Element type;
  int vector;  // the channels that are stored together for each pixel: 1, 2, 4 or 8
};

struct FrameData {
  const void* frames;
  const FrameLayout* layouts;
  void* image;
  Placement* placements;
};

void list_frame_plans(const FrameProblem& problem, const Device& device, PlanList& plans);
cudaError_t launch_frame(const FrameProblem& problem, const FrameData& data, const Plan& plan,
                         cudaStream_t stream);

}  // namespace trt_deform
