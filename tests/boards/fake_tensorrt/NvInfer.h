// The TensorRT calls of jetson/cpp/detect.cpp; NV_TENSORRT_MINOR chooses among them.
//
// A plan is text: the frame's NumPy type, its rank, and its least and its largest shape. Each call
// of the engine writes its inputs to files named CALL-TENSOR-SHAPE. Of its three rows a slot, two
// count; a row's label is its number, and its box is (call, slot, row, 9). A layout that is wider
// than 99 is refused. It fills one more output, of 3 x 5 x 7 floats a slot.
#pragma once

#include <cuda_runtime_api.h>

#include <fstream>
#include <map>
#include <sstream>
#include <string>

#define NV_TENSORRT_MAJOR 8

namespace nvinfer1 {

enum class DataType { kFLOAT, kOTHER };
enum class TensorIOMode { kINPUT, kOUTPUT };
enum class OptProfileSelector { kMIN, kMAX };
struct Dims {
  int nbDims, d[8];
};
inline Dims Dims2(int a, int b) { return {2, {a, b}}; }
inline Dims Dims4(int a, int b, int c, int d) { return {4, {a, b, c, d}}; }

struct ILogger {
  enum class Severity { kWARNING };
  virtual void log(Severity, const char*) noexcept = 0;
};

struct Plan {
  std::string type;
  Dims least, most;
  std::vector<std::string> names{"count", "frame", "scores", "boxes", "labels", "further"};
};

struct IExecutionContext {
  const Plan& plan;
  std::map<std::string, Dims> shapes;
  std::map<std::string, void*> addresses;
  int calls = 0;

  bool set(const std::string& name, Dims shape) {
    for (int i = 0; name == "frame" && i < plan.least.nbDims; ++i) {
      if (shape.d[i] < plan.least.d[i] || shape.d[i] > plan.most.d[i]) return false;
    }
    shapes[name] = shape;
    return true;
  }

  bool run() {
    for (auto& [name, shape] : shapes) {
      std::string path = std::to_string(calls) + "-" + name;
      size_t bytes = plan.type == "uint8" ? 1 : 4;
      for (int i = 0; i < shape.nbDims; ++i) {
        path += (i ? "x" : "-") + std::to_string(shape.d[i]);
        bytes *= shape.d[i];
      }
      std::ofstream(path).write(static_cast<char*>(addresses.at(name)), bytes);
    }
    auto ints = [&](const char* name) { return static_cast<int*>(addresses[name]); };
    auto floats = [&](const char* name) { return static_cast<float*>(addresses[name]); };
    for (int slot = 0; slot < shapes.at("frame").d[0]; ++slot) {
      const int* layouts = ints("frame_layout");
      ints("count")[slot] = layouts && layouts[5 * slot + 1] > 99 ? -1 : 2;
      for (int row = 0; row < 3; ++row) {
        const float box[] = {float(calls), float(slot), float(row), 9};
        std::memcpy(floats("boxes") + 12 * slot + 4 * row, box, sizeof box);
        floats("scores")[3 * slot + row] = 0.9 - 0.2 * row;
        ints("labels")[3 * slot + row] = row;
      }
    }
    std::memset(addresses["further"], 0, shapes.at("frame").d[0] * 3 * 5 * 7 * 4);
    return ++calls;
  }

  Dims shape_of(const std::string& name) {
    const int slots = shapes.count("frame") ? shapes.at("frame").d[0] : -1;
    if (name == "further") return Dims4(slots, 3, 5, 7);
    return name == "boxes" ? Dims{3, {slots, 3, 4}} : Dims2(slots, name == "count" ? 1 : 3);
  }

#if NV_TENSORRT_MINOR >= 5
  bool setInputShape(const char* name, Dims shape) { return set(name, shape); }
  bool setTensorAddress(const char* name, void* address) { return addresses[name] = address; }
  Dims getTensorShape(const char* name) { return shape_of(name); }
  bool enqueueV3(cudaStream_t) { return run(); }
#else
  bool setBindingDimensions(int index, Dims shape) { return set(plan.names[index], shape); }
  Dims getBindingDimensions(int index) { return shape_of(plan.names[index]); }
  bool enqueueV2(void** all, cudaStream_t, void*) {
    for (const std::string& name : plan.names) addresses[name] = *all++;
    return run();
  }
#endif
};

struct ICudaEngine : Plan {
  IExecutionContext* createExecutionContext() { return new IExecutionContext{*this}; }
  DataType frame_type() { return type == "float32" ? DataType::kFLOAT : DataType::kOTHER; }
  Dims bound(OptProfileSelector which) { return which == OptProfileSelector::kMIN ? least : most; }

#if NV_TENSORRT_MINOR >= 5
  int getNbIOTensors() { return names.size(); }
  const char* getIOTensorName(int index) { return names[index].c_str(); }
  DataType getTensorDataType(std::string name) {
    return name == "frame" ? frame_type() : DataType::kOTHER;
  }
  TensorIOMode getTensorIOMode(std::string name) {
    return name.find("frame") == 0 ? TensorIOMode::kINPUT : TensorIOMode::kOUTPUT;
  }
  Dims getProfileShape(std::string name, int, OptProfileSelector which) {
    return name == "frame" ? bound(which) : Dims{};
  }
#else
  int getNbBindings() { return names.size(); }
  const char* getBindingName(int index) { return names[index].c_str(); }
  DataType getBindingDataType(int index) { return index == 1 ? frame_type() : DataType::kOTHER; }
  bool bindingIsInput(int index) { return names[index].find("frame") == 0; }
  Dims getProfileDimensions(int index, int, OptProfileSelector which) {
    return index == 1 ? bound(which) : Dims{};
  }
#endif
};

struct IRuntime {
  ICudaEngine* deserializeCudaEngine(const char* plan, size_t size) {
    std::istringstream text(std::string(plan, size));
    auto engine = new ICudaEngine;
    int rank = 0;
    text >> engine->type >> rank;
    for (Dims* shape : {&engine->least, &engine->most}) {
      shape->nbDims = rank;
      for (int i = 0; i < rank; ++i) text >> shape->d[i];
    }
    if (rank == 2) engine->names.push_back("frame_layout");
    if (rank == 0) engine->names = {"image", "logits"};
    return engine;
  }
};

inline IRuntime* createInferRuntime(ILogger&) { return new IRuntime; }

}  // namespace nvinfer1
