// Rewrites a convolution whose channels do not suit the fast kernels as one whose channels do.
//
//   narrow weight groups are merged,        and cells are padded to whole pieces
//   with zeros between their filters
//          inputs                           channels   a a a b b b          offset groups a and b
//   outputs  # # . .                        padded     a a a 0 b b b 0
//            . . # #
//
// A cell is a run of channels that lies in one group of each kind, and a piece is one load of them.
#pragma once

#include "deform_conv.h"

namespace trt_deform {

struct Repacking {
  // With `planes`, each piece gets a map of its own, and the filters are in the warp kernel's
  // order. Otherwise channels are last, and the filters keep their order.
  Repacking(const ConvProblem& p, bool planes);

  int64_t filter_elements() const;

  ConvProblem from, to;
  bool planes;
  int cell, padded_cell, piece;  // in channels
  bool fits;                     // whether `to` is within the kernels' limits
};

// Repacks `batch` images, which may be none, and the filters unless `filters` is null.
cudaError_t launch_repack(const Repacking& repacking, const ConvData& data, int batch, void* images,
                          void* filters, cudaStream_t stream);

}  // namespace trt_deform
