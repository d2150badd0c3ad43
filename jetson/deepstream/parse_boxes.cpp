// nvinfer's box parser for a whole detector. The engine has decoded the boxes, so this copies them.
// nvinfer calls it for each frame of a batch, with that frame's part of every output.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <vector>

#include "nvdsinfer_custom_impl.h"

namespace {

const NvDsInferLayerInfo* find(const std::vector<NvDsInferLayerInfo>& layers, const char* name,
                               NvDsInferDataType type) {
  for (const NvDsInferLayerInfo& layer : layers) {
    if (!std::strcmp(layer.layerName, name) && layer.dataType == type) return &layer;
  }
  std::fprintf(stderr, "The engine has no output `%s`. Export it with --detector.\n", name);
  return nullptr;
}

}  // namespace

extern "C" bool NvDsInferParseTrtDeform(const std::vector<NvDsInferLayerInfo>& layers,
                                        const NvDsInferNetworkInfo& frame,
                                        const NvDsInferParseDetectionParams& params,
                                        std::vector<NvDsInferObjectDetectionInfo>& objects) {
  const auto *boxes = find(layers, "boxes", FLOAT), *scores = find(layers, "scores", FLOAT);
  const auto *labels = find(layers, "labels", INT32), *count = find(layers, "count", INT32);
  if (!boxes || !scores || !labels || !count) return false;
  const int rows =
      std::min<int>(*static_cast<const int*>(count->buffer), scores->inferDims.numElements);
  const std::vector<float>& thresholds = params.perClassPreclusterThreshold;
  for (int i = 0; i < rows; ++i) {
    const float* box = static_cast<const float*>(boxes->buffer) + 4 * i;
    NvDsInferObjectDetectionInfo object{};
    object.classId = static_cast<const int*>(labels->buffer)[i];
    object.detectionConfidence = static_cast<const float*>(scores->buffer)[i];
    // Not every model clips its boxes, and DeepStream's must lie in the frame.
    object.left = std::max(box[0], 0.f);
    object.top = std::max(box[1], 0.f);
    object.width = std::min<float>(box[2], frame.width) - object.left;
    object.height = std::min<float>(box[3], frame.height) - object.top;
    if (!(object.width > 0 && object.height > 0)) continue;
    if (object.classId < thresholds.size() &&
        object.detectionConfidence >= thresholds[object.classId]) {
      objects.push_back(object);
    }
  }
  return true;
}

CHECK_CUSTOM_PARSE_FUNC_PROTOTYPE(NvDsInferParseTrtDeform)
