#include "tuner.h"

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

namespace trt_deform {
namespace {

constexpr char kAction[] = "timing block sizes";
constexpr float kBatchMilliseconds = 0.3f;
constexpr int kMostLaunches = 20;
constexpr int kRounds = 5;

template <class Handle, cudaError_t (*destroy)(Handle)>
struct Owned {
  Handle handle = nullptr;

  Owned() = default;
  Owned(Owned&& other) noexcept : handle(other.handle) { other.handle = nullptr; }
  ~Owned() {
    if (handle) destroy(handle);
  }
};

using Memory = Owned<void*, cudaFree>;
using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

template <class T>
std::vector<char> encode_as(const std::vector<float>& values) {
  std::vector<char> bytes(values.size() * sizeof(T));
  for (size_t i = 0; i < values.size(); ++i) {
    const T value = static_cast<T>(values[i]);
    std::memcpy(&bytes[i * sizeof value], &value, sizeof value);
  }
  return bytes;
}

std::vector<char> encode(const std::vector<float>& values, Element type) {
  switch (type) {
    case Element::kFloat:
      return encode_as<float>(values);
    case Element::kHalf:
      return encode_as<__half>(values);
    case Element::kInt32:
      return encode_as<int32_t>(values);
    case Element::kInt8:
      return encode_as<int8_t>(values);
  }
  throw Error(TD_INTERNAL, "The tuner cannot make inputs of this type.");
}

class Bench {
 public:
  Bench(const Operator& op, Inputs inputs, const Outputs& outputs)
      : op_(op), inputs_(inputs), outputs_(outputs) {
    check_cuda(cudaStreamCreateWithFlags(&stream_.handle, cudaStreamNonBlocking), kAction);
    check_cuda(cudaEventCreate(&start_.handle), kAction);
    check_cuda(cudaEventCreate(&stop_.handle), kAction);
  }

  // False if the GPU is out of memory.
  bool prepare() {
    const int tensors = inputs_.count + outputs_.count;
    for (int i = 0; i <= tensors; ++i) {
      const int64_t bytes = i < inputs_.count ? stored_bytes(inputs_[i])
                            : i < tensors     ? stored_bytes(outputs_[i - inputs_.count])
                                              : op_.workspace(inputs_);
      memory_.emplace_back();
      const cudaError_t status = cudaMalloc(&memory_[i].handle, std::max<int64_t>(bytes, 1));
      if (status == cudaErrorMemoryAllocation) return cudaGetLastError(), false;
      check_cuda(status, kAction);
      addresses_.push_back(memory_[i].handle);
      if (i < inputs_.count) fill(i, bytes);
    }
    return true;
  }

  float time_once(const Plan& plan) {
    check_cuda(launch(plan), kAction);
    return time([&] { return launch(plan); });
  }

  float time_graph(const Graph& graph) {
    return time([&] { return cudaGraphLaunch(graph.handle, stream_.handle); });
  }

  // Launched one by one, short kernels would measure the CPU.
  Graph capture(const Plan& plan, int launches) {
    check_cuda(cudaStreamBeginCapture(stream_.handle, cudaStreamCaptureModeThreadLocal), kAction);
    cudaError_t status = cudaSuccess;
    for (int i = 0; i < launches && !status; ++i) status = launch(plan);
    Owned<cudaGraph_t, cudaGraphDestroy> recorded;
    const cudaError_t ended = cudaStreamEndCapture(stream_.handle, &recorded.handle);
    check_cuda(status ? status : ended, kAction);
    Graph graph;
    check_cuda(cudaGraphInstantiate(&graph.handle, recorded.handle, nullptr, nullptr, 0), kAction);
    return graph;
  }

 private:
  void fill(int input, int64_t bytes) {
    const std::vector<char> pattern =
        encode(op_.typical(inputs_, input), element_of(inputs_[input]));
    char* to = static_cast<char*>(memory_[input].handle);
    int64_t done = std::min<int64_t>(pattern.size(), bytes);
    check_cuda(cudaMemcpyAsync(to, pattern.data(), done, cudaMemcpyHostToDevice, stream_.handle),
               kAction);
    for (; done < bytes; done *= 2) {
      check_cuda(cudaMemcpyAsync(to + done, to, std::min(done, bytes - done),
                                 cudaMemcpyDeviceToDevice, stream_.handle),
                 kAction);
    }
    check_cuda(cudaStreamSynchronize(stream_.handle), kAction);
  }

  cudaError_t launch(const Plan& plan) {
    const Buffers buffers{addresses_.data(), &addresses_[inputs_.count], outputs_.tensors,
                          addresses_.back()};
    return op_.launch(inputs_, buffers, plan, stream_.handle);
  }

  template <class Work>
  float time(Work work) {
    check_cuda(cudaEventRecord(start_.handle, stream_.handle), kAction);
    check_cuda(work(), kAction);
    check_cuda(cudaEventRecord(stop_.handle, stream_.handle), kAction);
    check_cuda(cudaEventSynchronize(stop_.handle), kAction);
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, start_.handle, stop_.handle), kAction);
    return milliseconds;
  }

  const Operator& op_;
  Inputs inputs_;
  Outputs outputs_;
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  Owned<cudaEvent_t, cudaEventDestroy> start_, stop_;
  std::vector<Memory> memory_;  // the inputs, the outputs, the workspace
  std::vector<void*> addresses_;
};

int race(Bench& bench, const PlanList& plans) {
  std::vector<float> first;
  for (const Plan& plan : plans)
    first.push_back(std::min(bench.time_once(plan), bench.time_once(plan)));
  const float best = *std::min_element(first.begin(), first.end());
  const int launches = std::min(std::max(kBatchMilliseconds / best, 1.f), float{kMostLaunches});

  struct Finalist {
    int variant;
    Graph graph;
    float time;
  };
  std::vector<Finalist> finalists;
  for (int i = 0; i < plans.size(); ++i) {
    if (first[i] > 1.5f * best + 0.01f) continue;
    finalists.push_back(
        {plans.begin()[i].variant.number(), bench.capture(plans.begin()[i], launches), 1e30f});
  }
  // In turns, so that a clock which is still rising favours none.
  for (int round = 0; round < kRounds; ++round) {
    for (Finalist& f : finalists) f.time = std::min(f.time, bench.time_graph(f.graph));
  }
  return std::min_element(finalists.begin(), finalists.end(),
                          [](const Finalist& a, const Finalist& b) { return a.time < b.time; })
      ->variant;
}

struct Winner {
  std::vector<TdTensor> inputs;
  int variant;

  bool within(Inputs smallest, Inputs largest) const {
    for (size_t i = 0; i < inputs.size(); ++i) {
      for (int d = 0; d < inputs[i].rank; ++d) {
        if (inputs[i].dims[d] < smallest[i].dims[d] || inputs[i].dims[d] > largest[i].dims[d])
          return false;
      }
    }
    return true;
  }
};

std::atomic<int64_t> tunings{0};

}  // namespace

int fastest_variant(const Operator& op, const std::string& key, const ShapeRange& shapes,
                    const Outputs& outputs, const PlanList& plans, const Device& device) {
  static std::mutex mutex;  // also keeps two builds from disturbing each other's timings
  static std::map<std::string, std::vector<Winner>> table;
  const std::lock_guard<std::mutex> lock(mutex);

  const Inputs usual = shapes.usual;
  int ordinal = 0;
  check_cuda(cudaGetDevice(&ordinal), kAction);
  std::string full_key = text(key, " on ", ordinal, " ", device.arch, " ", device.sm_count);
  for (int i = 0; i < usual.count; ++i) full_key += text(" ", usual[i].type, "/", usual[i].format);
  std::vector<Winner>& winners = table[full_key];
  const auto known = std::find_if(winners.rbegin(), winners.rend(), [&](const Winner& winner) {
    return shapes.usual_known ? winner.within(usual, usual)
                              : winner.within(shapes.smallest, shapes.largest);
  });
  if (known != winners.rend()) return known->variant;

  Bench bench(op, usual, outputs);
  if (!bench.prepare()) return 0;
  ++tunings;
  winners.push_back({{usual.tensors, usual.tensors + usual.count}, race(bench, plans)});
  return winners.back().variant;
}

int64_t tuning_count() { return tunings; }

}  // namespace trt_deform
