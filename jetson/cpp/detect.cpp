// Print the boxes that a whole detector finds in an image: label, score, x1, y1, x2, y2.
//
//   g++ -O2 detect.cpp -o detect -I/usr/local/cuda/include -L/usr/local/cuda/lib64
//       -lnvinfer -lcudart -ldl
//   ./detect "$(trt-deform plugins)" m.engine frame.ppm [THRESHOLD]
#include <NvInfer.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <limits>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

void require(bool ok, const std::string& otherwise) {
  if (!ok) throw std::runtime_error(otherwise);
}

void check(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }

struct Logger : nvinfer1::ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) std::fprintf(stderr, "%s\n", message);
  }
};

struct Frame {
  int height = 0, width = 0;
  std::vector<unsigned char> pixels;  // [height, width, 3]
};

// Binary PPM needs no library. A continuous cv::Mat or a camera's buffer has the same layout.
Frame read_ppm(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  Frame frame;
  std::string magic;
  int white = 0;
  file >> magic;
  for (int* number : {&frame.width, &frame.height, &white}) {
    while ((file >> std::ws).peek() == '#') file.ignore(std::numeric_limits<int>::max(), '\n');
    file >> *number;
  }
  require(file.ignore() && magic == "P6" && white == 255 && frame.height > 0 && frame.width > 0,
          path + " is not an 8-bit binary PPM file. Make one: ffmpeg -i photo.jpg frame.ppm");
  frame.pixels.assign(std::istreambuf_iterator<char>(file), {});
  require(frame.pixels.size() >= size_t{3} * frame.height * frame.width, path + " is cut short.");
  return frame;
}

void detect(const char* library, const std::string& path, const Frame& frame, float threshold) {
  // Loading the library registers its plugins.
  if (!dlopen(library, RTLD_NOW)) throw std::runtime_error(dlerror());
  std::ifstream file(path, std::ios::binary);
  const std::vector<char> plan(std::istreambuf_iterator<char>(file), {});
  require(!plan.empty(), "Cannot read " + path + ".");
  Logger logger;
  std::unique_ptr<nvinfer1::IRuntime> runtime(nvinfer1::createInferRuntime(logger));
  require(runtime != nullptr, "TensorRT cannot start. Run `trt-deform doctor`.");
  std::unique_ptr<nvinfer1::ICudaEngine> engine(
      runtime->deserializeCudaEngine(plan.data(), plan.size()));
  require(engine != nullptr, "Cannot load " + path + ". Build it on this machine.");
  std::unique_ptr<nvinfer1::IExecutionContext> context(engine->createExecutionContext());
  require(context != nullptr, "Cannot create an execution context. Free some GPU memory.");

  const nvinfer1::Dims4 shape(1, frame.height, frame.width, 3);
#if NV_TENSORRT_MAJOR * 100 + NV_TENSORRT_MINOR >= 805
  const nvinfer1::Dims rows = engine->getTensorShape("scores");
  const bool fits = context->setInputShape("frame", shape);
  const bool floats = engine->getTensorDataType("frame") == nvinfer1::DataType::kFLOAT;
  auto bind = [&](const char* name, void* at) { return context->setTensorAddress(name, at); };
  auto enqueue = [&](cudaStream_t stream) { return context->enqueueV3(stream); };
#else  // JetPack 4.6 numbers its tensors, and has no uint8.
  const nvinfer1::Dims rows = engine->getBindingDimensions(engine->getBindingIndex("scores"));
  const bool fits = context->setBindingDimensions(engine->getBindingIndex("frame"), shape);
  const bool floats = true;
  std::vector<void*> all(engine->getNbBindings());
  auto bind = [&](const char* name, void* at) {
    return all.at(engine->getBindingIndex(name)) = at;
  };
  auto enqueue = [&](cudaStream_t stream) {
    return context->enqueueV2(all.data(), stream, nullptr);
  };
#endif
  require(rows.nbDims == 2, path + " is not a whole detector. Export with --detector.");
  require(fits, "The engine does not take this size. Build it with other --min/--max-shapes.");

  // For a stream of frames, keep these buffers, and repeat only what follows them.
  std::vector<std::shared_ptr<void>> buffers;
  auto tensor = [&](const char* name, size_t bytes) {
    void* address = nullptr;
    check(cudaMalloc(&address, bytes));
    buffers.emplace_back(address, cudaFree);
    require(bind(name, address), std::string("The engine has no tensor ") + name + ".");
    return address;
  };
  const size_t k = rows.d[1], bytes = frame.pixels.size() * (floats ? sizeof(float) : 1);
  std::vector<float> boxes(4 * k), scores(k), as_floats;
  std::vector<int> labels(k);
  int count = 0;
  void *d_frame = tensor("frame", bytes), *d_boxes = tensor("boxes", 16 * k);
  void *d_scores = tensor("scores", 4 * k), *d_labels = tensor("labels", 4 * k);
  void* d_count = tensor("count", 4);

  const cudaStream_t stream = cudaStreamPerThread;
  const void* pixels = frame.pixels.data();
  if (floats) {
    as_floats.assign(frame.pixels.begin(), frame.pixels.end());
    pixels = as_floats.data();
  }
  check(cudaMemcpyAsync(d_frame, pixels, bytes, cudaMemcpyHostToDevice, stream));
  require(enqueue(stream), "The engine failed to run.");
  check(cudaMemcpyAsync(boxes.data(), d_boxes, 16 * k, cudaMemcpyDeviceToHost, stream));
  check(cudaMemcpyAsync(scores.data(), d_scores, 4 * k, cudaMemcpyDeviceToHost, stream));
  check(cudaMemcpyAsync(labels.data(), d_labels, 4 * k, cudaMemcpyDeviceToHost, stream));
  check(cudaMemcpyAsync(&count, d_count, 4, cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  for (int i = 0; i < count && scores.at(i) >= threshold; ++i) {
    const float* box = &boxes[4 * i];
    std::printf("%d %.3f %.1f %.1f %.1f %.1f\n", labels[i], scores[i], box[0], box[1], box[2],
                box[3]);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  require(argc == 4 || argc == 5, "usage: detect LIBRARY ENGINE FRAME.ppm [THRESHOLD]");
  char* end = nullptr;
  const float threshold = std::strtof(argc == 5 ? argv[4] : "0.3", &end);
  require(!*end && threshold >= 0 && threshold <= 1, "The threshold is a score from 0 to 1.");
  detect(argv[1], argv[2], read_ppm(argv[3]), threshold);
} catch (const std::exception& error) {
  std::fprintf(stderr, "Error: %s\n", error.what());
  return 1;
}
