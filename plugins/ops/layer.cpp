#include "layer.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>

#include "device.h"

namespace trt_deform {
namespace {

constexpr int32_t kStoredVersion = 2;  // the same fields as in 1, but see Plan::since
constexpr char kChoiceField[] = "stored_choice";

std::atomic<int64_t> launches[TD_INT8 + 1];

int environment_block_size() {
  const char* variable = std::getenv("TRT_DEFORM_BLOCK_SIZE");
  const std::string value = variable ? variable : "";
  if (value.empty() || value == "auto") return TD_BLOCK_AUTO;
  if (value == "default") return TD_BLOCK_DEFAULT;
  for (const int size : kBlockSizes) {
    if (value == text(size)) return size;
  }
  throw Error(TD_INVALID, text("TRT_DEFORM_BLOCK_SIZE is '", value,
                               "'.\nSet it to auto, default, 64, 128, 256, 512 or 1024."));
}

bool fits(const Plan& plan, const Device& device) {
  return plan.block_size <= device.threads_per_block &&
         plan.shared_bytes <= device.shared_per_block &&
         plan.block_size * plan.registers <= device.registers_per_block;
}

std::string quoted(const std::string& raw) {
  std::string json = "\"";
  for (const char c : raw) {
    if (c == '"' || c == '\\') json += '\\';
    json += static_cast<unsigned char>(c) < ' ' ? ' ' : c;
  }
  return json + '"';
}

template <class Test>
const Plan* find_plan(const PlanList& plans, Test test) {
  const Plan* found = std::find_if(plans.begin(), plans.end(), test);
  return found == plans.end() ? nullptr : found;
}

}  // namespace

int64_t launch_count(int type) { return type >= 0 && type <= TD_INT8 ? launches[type].load() : 0; }

void describe(const Plan& plan, char (&kernel)[48]) {
  std::memset(kernel, 0, sizeof kernel);
  std::snprintf(kernel, sizeof kernel, plan.variant.splits == 1 ? "%s" : "%s, split %d",
                plan.kernel, plan.variant.splits);
}

Layer::Layer(const OperatorType& type, std::string name, const TdField* fields, int field_count,
             bool building, int block_size)
    : type_(&type),
      name_(std::move(name)),
      attributes_(type.schema, fields, field_count),
      op_(type.make(attributes_)),
      rules_(op_->outputs()),
      building_(building) {
  if (building) {
    const int own = attributes_.integer("block_size");
    choice_ = {kStoredVersion,
               own          ? own
               : block_size ? block_size
                            : environment_block_size(),
               0,
               0,
               {}};
    require(choice_.request < 0 ||
                std::count(std::begin(kBlockSizes), std::end(kBlockSizes), choice_.request),
            choice_.request,
            " is not a block size.\nUse auto, default, 64, 128, 256, 512 or 1024.");
    return;
  }
  restore(fields, field_count);
  if (block_size > 0 || block_size == TD_BLOCK_DEFAULT) {
    choice_ = {choice_.version, block_size, 0, std::max(block_size, 0), {}};
  }
  if (gpu_present()) check_device();
}

void Layer::restore(const TdField* fields, int count) {
  const TdField* field = std::find_if(fields, fields + count, [](const TdField& f) {
    return f.name && f.data && f.type == TD_INT32 && f.count > 0 &&
           std::strcmp(f.name, kChoiceField) == 0;
  });
  const char* damaged = "The plugin data in the engine is damaged.\nBuild the engine again.";
  require(field != fields + count, damaged);
  std::memcpy(&choice_.version, field->data, sizeof choice_.version);
  require(choice_.version <= kStoredVersion, "The engine holds plugin data of version ",
          choice_.version, ", and this library reads up to ", kStoredVersion,
          ".\nUpgrade trt-deform, or build the engine again.");
  require(choice_.version >= 1 && field->count == sizeof choice_ / 4, damaged);
  std::memcpy(&choice_, field->data, sizeof choice_);
  require(choice_.request >= TD_BLOCK_DEFAULT && choice_.kernel[sizeof choice_.kernel - 1] == 0,
          damaged);
}

std::string Layer::label() const {
  return text(type_->name, name_.empty() ? "" : " '" + name_ + "'");
}

std::string Layer::report() const {
  return text("{\"layer\": ", quoted(name_), ", \"op\": ", quoted(type_->name),
              ", \"block_size\": ", choice_.block_size, ", \"kernel\": ", quoted(choice_.kernel),
              ", \"tuned\": ", choice_.variant ? "true" : "false", "}");
}

const std::vector<TdField>& Layer::stored_fields() {
  stored_ = attributes_.fields();
  stored_.push_back({kChoiceField, TD_INT32, sizeof choice_ / 4, &choice_});
  return stored_;
}

TdTensor Layer::usual_output(const TdTensor* inputs, int output) const {
  const int type = rules_[output].type;
  if (type != kLikeFirstInput) return {type, TD_LINEAR, 0, {}};
  return {inputs[0].type, rules_[output].linear ? TD_LINEAR : inputs[0].format, 0, {}};
}

bool Layer::writes(const TdTensor* inputs, int output, const TdTensor& tensor) const {
  const TdTensor usual = usual_output(inputs, output);
  return (tensor.type == usual.type && tensor.format == usual.format) ||
         op_->also_writes(output, tensor);
}

bool Layer::supports(const TdTensor* tensors, int input_count, int position) const {
  if (position < input_count) return op_->supports(tensors, position);
  const int output = position - input_count;
  return output < int(rules_.size()) && writes(tensors, output, tensors[position]);
}

Outputs Layer::outputs(Inputs inputs) const {
  require(op_->takes(inputs.count), "These attributes do not go with ", inputs.count,
          " inputs.\nCheck the node against docs/plugins.md.");
  for (int i = 0; i < inputs.count; ++i) {
    expect_within(inputs[i].rank, "rank of an input", 0, TD_MAX_RANK);
    require(op_->supports(inputs.tensors, i), "Input ", i,
            " has a type or format that the plugin does not take.",
            "\nCheck the node against docs/plugins.md.");
    stored_elements(inputs[i]);
  }
  op_->check(inputs);
  expect_within(inputs[0].dims[0], "batch size", 0, op_->most_batch());

  Outputs all{{}, int(rules_.size())};
  for (int index = 0; index < all.count; ++index) {
    TdTensor& output = all.tensors[index] = usual_output(inputs.tensors, index);
    for (const TdDimRule& rule : rules_[index].dims) {
      int64_t& size = output.dims[output.rank++] = rule.input < 0 ? rule.count : 1;
      for (int i = 0; rule.input >= 0 && i < rule.count; ++i)
        size *= inputs[rule.input].dims[rule.axis + i];
    }
    stored_elements(output);
  }
  return all;
}

PlanList Layer::plans(Inputs inputs, const Device& device) const {
  const auto may_run = [&](const Plan& p) { return fits(p, device) && p.since <= choice_.version; };
  PlanList offered, usable;
  op_->list_plans(inputs, device, offered);
  if (offered.size() == 0) {
    throw Error(TD_NO_PLAN,
                text("No kernel takes this layer's types (", element_name(element_of(inputs[0])),
                     " data) on sm_", device.arch, ".\nCheck the node against docs/plugins.md."));
  }
  const auto is_asked = [&](const Plan& p) {
    return may_run(p) && p.block_size == choice_.request;
  };
  // A size is asked for with the deformable layers in mind, so the other layers must not refuse it.
  const bool any_size =
      choice_.request <= 0 || !(op_->is_deformable() || find_plan(offered, is_asked));
  for (const Plan& plan : offered) {
    if (any_size ? may_run(plan) : is_asked(plan)) usable.add(plan);
  }
  if (usable.size() == 0) {
    std::set<int> sizes;
    for (const Plan& plan : offered) {
      if (may_run(plan)) sizes.insert(plan.block_size);
    }
    std::string names;
    for (const int size : sizes) names += text(names.empty() ? "" : ", ", size);
    throw Error(
        TD_NO_PLAN,
        text("No kernel with block size ", choice_.request, " fits this layer on sm_", device.arch,
             " (", device.registers_per_block, " registers and ", device.shared_per_block,
             " bytes of shared memory a block).\nUse auto or one of ", names, "."));
  }
  std::sort(usable.begin(), usable.end(), [](const Plan& a, const Plan& b) {
    return a.cost != b.cost ? a.cost < b.cost : a.variant.number() < b.variant.number();
  });
  return usable;
}

// The winner may not be on offer at other shapes, or in a later release: then its kernel with
// another split serves, or else the default.
const Plan& Layer::preferred(const PlanList& plans) const {
  const int winner = choice_.variant;
  const Plan* plan = find_plan(plans, [&](const Plan& p) { return p.variant.number() == winner; });
  if (!plan)
    plan = find_plan(
        plans, [&](const Plan& p) { return p.variant.same_but_for_splits(Variant::of(winner)); });
  return plan ? *plan : *plans.begin();
}

void Layer::configure(const ShapeRange& shapes) {
  if (!building_) return;
  outputs(shapes.largest);
  const Outputs results = outputs(shapes.usual);
  if (!gpu_present() || stored_elements(results[0]) == 0) return;
  check_device();
  const Device device = current_device();
  const PlanList usable = plans(shapes.usual, device);
  if (choice_.request == TD_BLOCK_AUTO) {
    std::string key = type_->name;
    for (const TdField& field : attributes_.fields()) {
      key += text(" ", field.count, ":") +
             std::string(static_cast<const char*>(field.data), 4 * field.count);
    }
    choice_.variant = fastest_variant(*op_, key, shapes, results, usable, device);
  }
  const Plan& plan = preferred(usable);
  choice_.block_size = plan.block_size;
  describe(plan, choice_.kernel);
}

void Layer::enqueue(Inputs inputs, const Buffers& buffers, int variant, cudaStream_t stream) const {
  const Outputs expected = outputs(inputs);
  if (stored_elements(expected[0]) == 0) return;
  for (int i = 0; i < expected.count; ++i) {
    const TdTensor& given = buffers.described[i];
    require(writes(inputs.tensors, i, given) && given.rank == expected[i].rank &&
                std::equal(given.dims, given.dims + given.rank, expected[i].dims),
            "Output ", i, " must be ", expected[i],
            ", in a type and format that td_supports takes.");
    stored_elements(given);
    expect_aligned(buffers.outputs[i], "output");
  }
  const PlanList usable = plans(inputs, current_device());
  const Plan* plan =
      variant ? find_plan(usable, [&](const Plan& p) { return p.variant.number() == variant; })
              : &preferred(usable);
  require(plan != nullptr, "Variant ", variant,
          " is not among the plans for these inputs on this GPU.");
  if (plan->workspace_bytes) expect_aligned(buffers.workspace, "workspace");
  const cudaError_t status = op_->launch(inputs, buffers, *plan, stream);
  if (status) check_device();
  check_cuda(status, "launching the kernel");
  if (op_->is_deformable()) ++launches[inputs[0].type];
}

}  // namespace trt_deform
