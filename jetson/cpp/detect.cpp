// Print the boxes that a whole detector finds in images: label, score, x1, y1, x2, y2.
// The images may differ in size, and fill the engine's batch.
//
//   ./detect [LIBRARY.so] m.engine left.ppm right.ppm [THRESHOLD]
//
// CMakeLists.txt links it to the plugins. Built any other way, it is given their library to load.
#include <NvInfer.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <limits>
#include <map>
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
  std::string name;
  int height = 0, width = 0;
  std::vector<unsigned char> pixels;  // [height, width, 3], in RGB
};

struct Detection {
  int label;
  float score, x1, y1, x2, y2;
};

// Binary PPM needs no library. A continuous cv::Mat or a camera's buffer has the same layout.
Frame read_ppm(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  Frame frame;
  frame.name = path;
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
  const size_t size = size_t{3} * frame.height * frame.width;
  require(frame.pixels.size() >= size, path + " is cut short.");
  frame.pixels.resize(size);
  return frame;
}

std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

// Such as libtrt_deform.so, or with a version after that.
bool is_library(const std::string& path) {
  const std::string name = path.substr(0, path.find_last_not_of("0123456789.") + 1);
  return name.size() > 3 && name.substr(name.size() - 3) == ".so";
}

// A loaded engine. Its tensors' GPU memory is kept between calls, and only ever grows.
class Engine {
 public:
  explicit Engine(const std::string& path) {
    const std::string plan = read_file(path);
    require(!plan.empty(), "Cannot read " + path + ".");
    runtime_.reset(nvinfer1::createInferRuntime(logger_));
    require(runtime_ != nullptr, "TensorRT cannot start. Run `trt-deform doctor`.");
    engine_.reset(runtime_->deserializeCudaEngine(plan.data(), plan.size()));
    require(engine_ != nullptr, "Cannot load " + path + ". Build it on this machine.");
    context_.reset(engine_->createExecutionContext());
    require(context_ != nullptr, "Cannot create an execution context. Free some GPU memory.");
    for (int i = 0; i < tensor_count(); ++i) tensors_[name_of(i)].index = i;
  }

  bool has(const char* name) const { return tensors_.count(name); }

  void* reserve(const char* name, size_t bytes) {
    Tensor& tensor = tensors_.at(name);
    if (bytes > tensor.bytes) {
      void* address = nullptr;
      tensor.memory.reset();
      tensor.bytes = 0;
      check(cudaMalloc(&address, bytes));
      tensor.memory.reset(address, cudaFree);
      tensor.bytes = bytes;
    }
    return tensor.memory.get();
  }

  // Once the inputs have their shapes. TensorRT writes every output, also those that are not read,
  // such as keypoints and the factors of masks. None has more than 4 bytes to a value.
  void reserve_outputs() {
    for (const auto& tensor : tensors_) {
      const char* name = tensor.first.c_str();
      if (is_input(name)) continue;
      const nvinfer1::Dims dims = shape(name);
      size_t bytes = 4;
      for (int i = 0; i < dims.nbDims; ++i) {
        require(dims.d[i] >= 0, "The shape of " + tensor.first + " is not known before a run.");
        bytes *= dims.d[i];
      }
      reserve(name, bytes);
    }
  }

  // A copy from ordinary memory has read it all when the call returns.
  template <typename T>
  void upload(const char* name, const nvinfer1::Dims& shape, const std::vector<T>& values) {
    require(set_shape(name, shape), std::string("The engine refuses the shape of ") + name + ".");
    const size_t bytes = values.size() * sizeof(T);
    check(cudaMemcpyAsync(reserve(name, bytes), values.data(), bytes, cudaMemcpyHostToDevice,
                          cudaStreamPerThread));
  }

  // The values are there once the stream has been waited for.
  template <typename T>
  void download(const char* name, std::vector<T>& values) {
    check(cudaMemcpyAsync(values.data(), tensors_.at(name).memory.get(), values.size() * sizeof(T),
                          cudaMemcpyDeviceToHost, cudaStreamPerThread));
  }

#if NV_TENSORRT_MAJOR * 100 + NV_TENSORRT_MINOR >= 805
  nvinfer1::DataType type(const char* name) const { return engine_->getTensorDataType(name); }
  nvinfer1::Dims shape(const char* name) const { return context_->getTensorShape(name); }
  nvinfer1::Dims bound(const char* name, nvinfer1::OptProfileSelector which) const {
    return engine_->getProfileShape(name, 0, which);
  }
  bool enqueue() {
    for (auto& tensor : tensors_) {
      if (!context_->setTensorAddress(tensor.first.c_str(), tensor.second.memory.get()))
        return false;
    }
    return context_->enqueueV3(cudaStreamPerThread);
  }

 private:
  int tensor_count() const { return engine_->getNbIOTensors(); }
  bool is_input(const char* name) const {
    return engine_->getTensorIOMode(name) == nvinfer1::TensorIOMode::kINPUT;
  }
  const char* name_of(int index) const { return engine_->getIOTensorName(index); }
  bool set_shape(const char* name, const nvinfer1::Dims& shape) {
    return context_->setInputShape(name, shape);
  }
#else  // JetPack 4.6 numbers its tensors.
  nvinfer1::DataType type(const char* name) const { return engine_->getBindingDataType(at(name)); }
  nvinfer1::Dims shape(const char* name) const { return context_->getBindingDimensions(at(name)); }
  nvinfer1::Dims bound(const char* name, nvinfer1::OptProfileSelector which) const {
    return engine_->getProfileDimensions(at(name), 0, which);
  }
  bool enqueue() {
    std::vector<void*> addresses(tensor_count());
    for (auto& tensor : tensors_) addresses[tensor.second.index] = tensor.second.memory.get();
    return context_->enqueueV2(addresses.data(), cudaStreamPerThread, nullptr);
  }

 private:
  int at(const char* name) const { return tensors_.at(name).index; }
  int tensor_count() const { return engine_->getNbBindings(); }
  bool is_input(const char* name) const { return engine_->bindingIsInput(at(name)); }
  const char* name_of(int index) const { return engine_->getBindingName(index); }
  bool set_shape(const char* name, const nvinfer1::Dims& shape) {
    return context_->setBindingDimensions(at(name), shape);
  }
#endif

  struct Tensor {
    int index = 0;
    size_t bytes = 0;
    std::shared_ptr<void> memory;
  };
  Logger logger_;
  std::map<std::string, Tensor> tensors_;
  std::unique_ptr<nvinfer1::IRuntime> runtime_;
  std::unique_ptr<nvinfer1::ICudaEngine> engine_;
  std::unique_ptr<nvinfer1::IExecutionContext> context_;
};

// A whole detector. For a stream of frames, keep it and call it again.
class Detector {
 public:
  explicit Detector(const std::string& path) : engine_(path) {
    for (const char* name : {"frame", "boxes", "scores", "labels", "count"}) {
      require(engine_.has(name), path + " is not a whole detector. Export with --detector.");
    }
    packed_ = engine_.has("frame_layout");
    least_ = engine_.bound("frame", nvinfer1::OptProfileSelector::kMIN);
    most_ = engine_.bound("frame", nvinfer1::OptProfileSelector::kMAX);
    // Only the side file tells the order of an engine that takes no layouts.
    bgr_ = read_file(path + ".json").find("\"frame_order\": \"bgr\"") != std::string::npos;
  }

  // Each frame's boxes, best first.
  std::vector<std::vector<Detection>> operator()(const std::vector<Frame>& frames) {
    std::vector<std::vector<Detection>> found;
    while (found.size() < frames.size()) {
      Batch batch;
      for (size_t i = found.size(); i < frames.size() && joins(batch, frames[i]); ++i) {
        batch.push_back(&frames[i]);
      }
      run(batch, found);
    }
    return found;
  }

 private:
  using Batch = std::vector<const Frame*>;

  // How a frame lies in its bytes: a row of `frame_layout`. A height of 0 is an empty slot.
  enum Format : int32_t {
    kRgb,
    kBgr,
    kRgba,
    kBgra,
    kGrey,
    kNv12Bt601,
    kNv12Bt601Full,
    kNv12Bt709,
    kNv12Bt709Full
  };
  struct Layout {
    int32_t height, width;
    Format format;
    int32_t pitch;   // bytes from row to row; a multiple of 8 is fastest
    int32_t chroma;  // the byte at which NV12's second plane starts
  };

  bool joins(const Batch& batch, const Frame& frame) const {
    if (batch.empty()) return true;
    const bool alike = frame.height == batch[0]->height && frame.width == batch[0]->width;
    return batch.size() < static_cast<size_t>(most_.d[0]) && (packed_ || alike);
  }

  // TensorRT 8 gives a plugin no bytes, so each frame's go as a row of 32-bit words.
  void upload_packed(const Batch& batch, int slots) {
    size_t words = least_.d[1];
    for (const Frame* frame : batch) {
      require(frame->pixels.size() <= size_t{4} * most_.d[1],
              frame->name + " is too large for the engine. Export with a larger --max-frame.");
      // A multiple of 4 keeps each row aligned.
      words = std::max(words, (frame->pixels.size() + 15) / 16 * 4);
    }
    words = std::min<size_t>(words, most_.d[1]);
    std::vector<int32_t> rows(slots * words);
    std::vector<Layout> layouts(slots);
    for (size_t i = 0; i < batch.size(); ++i) {
      const Frame& frame = *batch[i];
      std::memcpy(&rows[i * words], frame.pixels.data(), frame.pixels.size());
      layouts[i] = {frame.height, frame.width, kRgb, 3 * frame.width, 0};
    }
    engine_.upload("frame", nvinfer1::Dims2(slots, words), rows);
    engine_.upload("frame_layout", nvinfer1::Dims2(slots, 5), layouts);
  }

  // [slots, height, width, 3]: floats as for DeepStream, or the bytes of an older detector.
  template <typename T>
  void upload_pixels(const Batch& batch, int slots) {
    const Frame& first = *batch[0];
    require(least_.d[1] <= first.height && first.height <= most_.d[1] &&
                least_.d[2] <= first.width && first.width <= most_.d[2],
            "The engine does not take the size of " + first.name +
                ". Build it with other --min-shapes or --max-shapes.");
    std::vector<T> values;
    for (const Frame* frame : batch) {
      values.insert(values.end(), frame->pixels.begin(), frame->pixels.end());
    }
    for (size_t i = 0; bgr_ && i < values.size(); i += 3) std::swap(values[i], values[i + 2]);
    values.resize(slots * first.pixels.size());
    engine_.upload("frame", nvinfer1::Dims4(slots, first.height, first.width, 3), values);
  }

  void run(const Batch& batch, std::vector<std::vector<Detection>>& found) {
    const int slots = std::max<int>(batch.size(), least_.d[0]);
    if (packed_) {
      upload_packed(batch, slots);
    } else if (engine_.type("frame") == nvinfer1::DataType::kFLOAT) {
      upload_pixels<float>(batch, slots);
    } else {
      upload_pixels<unsigned char>(batch, slots);
    }
    const size_t k = engine_.shape("scores").d[1], rows = slots * k;
    std::vector<float> boxes(4 * rows), scores(rows);
    std::vector<int32_t> labels(rows), counts(slots);
    engine_.reserve_outputs();
    require(engine_.enqueue(), "The engine failed to run.");
    engine_.download("boxes", boxes);
    engine_.download("scores", scores);
    engine_.download("labels", labels);
    engine_.download("count", counts);
    check(cudaStreamSynchronize(cudaStreamPerThread));
    for (size_t slot = 0; slot < batch.size(); ++slot) {
      require(counts[slot] >= 0,
              "The engine refuses the size of " + batch[slot]->name + ". Resize it.");
      found.emplace_back();
      for (size_t row = slot * k; row < slot * k + counts[slot]; ++row) {
        const float* box = &boxes.at(4 * row);
        found.back().push_back({labels[row], scores[row], box[0], box[1], box[2], box[3]});
      }
    }
  }

  Engine engine_;
  nvinfer1::Dims least_, most_;
  bool packed_, bgr_;
};

}  // namespace

int main(int argc, char** argv) try {
  // Loading the library registers its plugins, and so does linking to it.
  if (argc > 1 && is_library(argv[1])) {
    if (!dlopen(argv[1], RTLD_NOW)) throw std::runtime_error(dlerror());
    --argc, ++argv;
  }
  require(argc >= 3, "usage: detect [LIBRARY.so] ENGINE FRAME.ppm... [THRESHOLD]");
  char* end = nullptr;
  const float last = std::strtof(argv[argc - 1], &end);
  const bool has_threshold = argc > 3 && !*end;
  const float threshold = has_threshold ? last : 0.3f;
  require(threshold >= 0 && threshold <= 1, "The threshold is a score from 0 to 1.");
  std::vector<Frame> frames;
  for (int i = 2; i < argc - has_threshold; ++i) frames.push_back(read_ppm(argv[i]));

  Detector detector(argv[1]);
  const auto found = detector(frames);
  for (size_t i = 0; i < frames.size(); ++i) {
    if (frames.size() > 1) std::puts(frames[i].name.c_str());
    for (const Detection& d : found[i]) {
      if (d.score < threshold) break;
      std::printf("%d %.3f %.1f %.1f %.1f %.1f\n", d.label, d.score, d.x1, d.y1, d.x2, d.y2);
    }
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "Error: %s\n", error.what());
  return 1;
}
