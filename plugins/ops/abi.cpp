// The C ABI: exceptions stop here.
#include <algorithm>
#include <cstring>
#include <deque>

#include "build_info.h"
#include "device.h"
#include "layer.h"
#include "masks.h"

#ifdef TD_ADAPTER
#include <NvInferVersion.h>
#endif

using namespace trt_deform;

struct TdOp {
  Layer layer;
};

namespace {

constexpr size_t kMostLoaded = 4096;  // bounds the list in hosts that never take it

thread_local std::string last_error;
thread_local int thread_block_size = TD_BLOCK_UNSET;
thread_local std::deque<std::string> loaded;

template <class Work, class Label>
TdStatus labelled(Work work, Label label) noexcept {
  try {
    work();
    return TD_OK;
  } catch (const std::exception& exception) {
    last_error = label() + exception.what();
    const Error* error = dynamic_cast<const Error*>(&exception);
    return error ? error->status : TD_INTERNAL;
  }
}

template <class Work>
TdStatus guarded(Work work) noexcept {
  return labelled(work, [] { return std::string(); });
}

template <class Work>
TdStatus guarded(const TdOp* op, Work work) noexcept {
  return labelled(work, [&] { return op->layer.label() + ": "; });
}

TdStatus expect_one_output(const TdOp* op) noexcept {
  return guarded(op, [&] {
    require(op->layer.rules().size() == 1,
            "It has several outputs.\nCall td_output_rule, td_outputs and td_run.");
  });
}

std::string adapter_json() {
#ifdef TD_ADAPTER
  return text("\"tensorrt\": \"", NV_TENSORRT_MAJOR, ".", NV_TENSORRT_MINOR, ".", NV_TENSORRT_PATCH,
              "\", \"adapter\": \"v", TD_ADAPTER, "\"");
#else
  return "\"tensorrt\": null, \"adapter\": null";
#endif
}

template <class Items, class Format>
std::string joined(const Items& items, Format format) {
  std::string all;
  for (const auto& item : items) all += (all.empty() ? "" : ", ") + format(item);
  return all;
}

}  // namespace

const char* td_last_error() { return last_error.c_str(); }

const char* td_build_info() {
  static const std::string info =
      text("{\"abi\": ", int{TD_ABI_VERSION},
           ", \"sources\": \"" TD_SOURCES_ID "\", \"archs\": [" TD_ARCH_LIST "], ", "\"cuda\": \"",
           CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10, "\", ", adapter_json(), "}");
  return info.c_str();
}

const char* td_schemas() {
  const auto field = [](const FieldSpec& spec) {
    return text("\"", spec.name, "\": \"", spec.type == TD_FLOAT ? "float32" : "int32", "\"");
  };
  static const std::string json =
      "{" +
      joined(operator_types(),
             [&](const OperatorType& type) {
               return text("\"", type.name, "\": {", joined(type.schema, field), "}");
             }) +
      "}";
  return json.c_str();
}

TdStatus td_current_device(TdDevice* device) {
  return guarded([&] {
    const Device d = current_device();
    *device = {d.arch, d.sm_count, d.threads_per_block, d.registers_per_block, d.shared_per_block};
  });
}

TdStatus td_check_device() { return guarded(check_device); }

TdStatus td_set_block_size(int32_t block_size) {
  return guarded([&] {
    expect_within(block_size, "block size", TD_BLOCK_DEFAULT, 1024);
    thread_block_size = block_size;
  });
}

TdStatus td_create(const char* op_name, const char* layer_name, const TdField* fields,
                   int32_t field_count, int32_t building, TdOp** op) {
  const std::string name = layer_name ? layer_name : "";
  const auto create = [&] {
    const std::vector<OperatorType>& types = operator_types();
    const auto type = std::find_if(types.begin(), types.end(), [&](const OperatorType& t) {
      return std::strcmp(t.name, op_name) == 0;
    });
    require(type != types.end(), "The library has no such operator.\nUpgrade trt-deform.");
    *op =
        new TdOp{Layer(*type, name, fields, std::max(field_count, 0), building, thread_block_size)};
    if (building) return;
    if (loaded.size() == kMostLoaded) loaded.pop_front();
    loaded.push_back((*op)->layer.report());
  };
  return labelled(create,
                  [&] { return text(op_name, name.empty() ? "" : " '" + name + "'", ": "); });
}

TdStatus td_clone(const TdOp* op, TdOp** copy) {
  return guarded(op, [&] { *copy = new TdOp(*op); });
}

void td_destroy(TdOp* op) { delete op; }

TdStatus td_stored_fields(TdOp* op, const TdField** fields, int32_t* count) {
  return guarded(op, [&] {
    const std::vector<TdField>& stored = op->layer.stored_fields();
    *fields = stored.data();
    *count = stored.size();
  });
}

const char* td_take_loaded() {
  thread_local std::string json;
  json = "[" + joined(loaded, [](const std::string& report) { return report; }) + "]";
  loaded.clear();
  return json.c_str();
}

int64_t td_tuning_count() { return tuning_count(); }

int64_t td_launch_count(int32_t type) { return launch_count(type); }

int32_t td_output_count(const TdOp* op) { return op->layer.rules().size(); }

TdStatus td_output_rule(const TdOp* op, int32_t output, TdDimRule* rules, int32_t* rank,
                        int32_t* type) {
  return guarded(op, [&] {
    expect_within(output, "output's index", 0, td_output_count(op) - 1);
    const Output& rule = op->layer.rules()[output];
    std::copy(rule.dims.begin(), rule.dims.end(), rules);
    *rank = rule.dims.size(), *type = rule.type;
  });
}

int32_t td_supports(const TdOp* op, const TdTensor* tensors, int32_t input_count,
                    int32_t position) {
  return position >= 0 && op->layer.supports(tensors, input_count, position);
}

TdStatus td_outputs(const TdOp* op, const TdTensor* inputs, int32_t input_count,
                    TdTensor* outputs) {
  return guarded(op, [&] {
    const Outputs all = op->layer.outputs({inputs, input_count});
    std::copy(all.tensors, all.tensors + all.count, outputs);
  });
}

TdStatus td_workspace(const TdOp* op, const TdTensor* largest, int32_t input_count,
                      int64_t* bytes) {
  return guarded(op, [&] {
    op->layer.outputs({largest, input_count});
    *bytes = op->layer.op().workspace({largest, input_count});
  });
}

TdStatus td_plans(const TdOp* op, const TdTensor* inputs, int32_t input_count, const TdDevice* d,
                  TdPlan* plans, int32_t capacity, int32_t* count) {
  return guarded(op, [&] {
    *count = 0;
    expect_within(d->sm_count, "device's SM count", 1, 1 << 16);
    if (stored_elements(op->layer.outputs({inputs, input_count})[0]) == 0) return;
    const Device device{d->arch, d->sm_count, d->threads_per_block, d->registers_per_block,
                        d->shared_per_block};
    for (const Plan& plan : op->layer.plans({inputs, input_count}, device)) {
      if (*count >= capacity) break;
      TdPlan& out = plans[(*count)++];
      out = {{},          plan.variant.number(), plan.block_size, plan.registers, plan.shared_bytes,
             plan.blocks, plan.workspace_bytes};
      describe(plan, out.kernel);
    }
  });
}

TdStatus td_configure(TdOp* op, const TdTensor* smallest, const TdTensor* usual,
                      const TdTensor* largest, int32_t count) {
  return guarded(op, [&] {
    op->layer.configure(
        {{smallest, count}, {usual ? usual : largest, count}, {largest, count}, usual != nullptr});
  });
}

TdStatus td_run(const TdOp* op, int32_t variant, const TdTensor* inputs, int32_t input_count,
                const TdTensor* outputs, const void* const* input_data, void* const* output_data,
                void* workspace, void* stream) {
  return guarded(op, [&] {
    op->layer.enqueue({inputs, input_count}, {input_data, output_data, outputs, workspace}, variant,
                      static_cast<cudaStream_t>(stream));
  });
}

TdStatus td_output_rules(const TdOp* op, TdDimRule* rules, int32_t* rank) {
  int32_t type;
  const TdStatus status = expect_one_output(op);
  return status ? status : td_output_rule(op, 0, rules, rank, &type);
}

TdStatus td_output(const TdOp* op, const TdTensor* inputs, int32_t input_count, TdTensor* output) {
  const TdStatus status = expect_one_output(op);
  return status ? status : td_outputs(op, inputs, input_count, output);
}

TdStatus td_enqueue(const TdOp* op, const TdTensor* inputs, int32_t input_count,
                    const void* const* data, void* output, void* workspace, void* stream) {
  return td_launch(op, 0, inputs, input_count, data, output, workspace, stream);
}

TdStatus td_launch(const TdOp* op, int32_t variant, const TdTensor* inputs, int32_t input_count,
                   const void* const* data, void* output, void* workspace, void* stream) {
  TdTensor described;
  const TdStatus status = td_output(op, inputs, input_count, &described);
  return status ? status
                : td_run(op, variant, inputs, input_count, &described, data, &output, workspace,
                         stream);
}

TdStatus td_masks_workspace(const TdMasks* masks, int64_t* bytes) {
  return guarded([&] { *bytes = masks_workspace(*masks); });
}

TdStatus td_masks(const TdMasks* masks, void* stream) {
  return guarded([&] { enqueue_masks(*masks, static_cast<cudaStream_t>(stream)); });
}
