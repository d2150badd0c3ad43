// From a detector's raw outputs to its best boxes: threshold, top-k and exact greedy NMS.
#pragma once

#include <cuda_runtime_api.h>

#include "placement.h"
#include "plan.h"

namespace trt_deform {

// One of the network's outputs, or some of its columns, as a table for each image.
struct Table {
  int input;  // which of DecodeData::inputs, or -1 if the head has no such table
  Element type;
  unsigned first, image_stride, row_stride, column_stride;  // in elements
};

// Which pairs of a row and a class are candidates.
enum class Candidates {
  kEveryClass,
  kPeaks,  // as kEveryClass, but only at a map's peaks (docs/plugins.md)
  kBestClass,
};
enum class Scoring { kAsGiven, kSigmoid, kSoftmax };

constexpr int kMostLabel = 65535;  // that a table of labels can give

struct DecodeProblem {
  int batch, rows, classes;
  int map_width;  // for kPeaks
  Candidates candidates;
  Scoring scoring;  // a softmax has one more column, for "nothing"
  // For kPeaks, `boxes` has only a width and a height, and the centre is the cell's plus a shift.
  Table scores, boxes, shifts, objectness, labels;
  bool corners;          // a box is x1, y1, x2, y2, and not its centre and size
  float unit_x, unit_y;  // the network's pixels that a coordinate of 1 stands for
  // If not 0, the network's pixels that span the whole frame, in place of the placement's.
  float span_x, span_y;
  float threshold;
  float iou;  // 1 is no NMS
  int most;
  bool clip;
};

struct DecodeData {
  const void* inputs[3];
  const Placement* placements;  // or null, to leave the boxes in the network's pixels
  float *boxes, *scores;
  int *labels, *counts, *rows;
  void* workspace;
};

int64_t decode_workspace(const DecodeProblem& problem);
void list_decode_plans(const DecodeProblem& problem, const Device& device, PlanList& plans);
cudaError_t launch_decode(const DecodeProblem& problem, const DecodeData& data, const Plan& plan,
                          cudaStream_t stream);

}  // namespace trt_deform
