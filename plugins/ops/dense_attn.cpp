#include "kernels/dense_attn.h"

#include "operator.h"

namespace trt_deform {
namespace {

// Inputs: query [N, Q, M, D], key and value [N, S, M, D]. The output has the query's shape.
class DenseAttn : public Operator {
 public:
  explicit DenseAttn(const Attributes& a) : scale_(a.real("scale")) {}

  bool is_deformable() const override { return false; }
  bool takes(int count) const override { return count == 3; }

  std::vector<Output> outputs() const override {
    return like_first_input({{0, 0, 1}, {0, 1, 1}, {0, 2, 1}, {0, 3, 1}});
  }

  bool supports(const TdTensor* in, int position) const override {
    return position == 0 ? is_linear_real(in[0]) : is_linear(in[position], in[0].type);
  }

  void check(Inputs in) const override {
    expect_shape(in[0], "query", {-1, -1, -1, -1});
    const int64_t batch = in[0].dims[0], heads = in[0].dims[2], size = in[0].dims[3];
    expect_shape(in[1], "key", {batch, -1, heads, size});
    expect_shape(in[2], "value", {batch, in[1].dims[1], heads, size});
    expect_within(in[1].dims[1], "number of keys", 1, kMaxElements);
    expect_within(size, "size of a head", kDenseHeadStep, kMaxDenseHead);
    require(size % kDenseHeadStep == 0, "A head's ", size, " channels must be a multiple of ",
            kDenseHeadStep, ".");
  }

  void list_plans(Inputs in, const Device& device, PlanList& plans) const override {
    list_dense_attn_plans(problem(in), device, plans);
  }

  cudaError_t launch(Inputs in, const Buffers& b, const Plan& plan,
                     cudaStream_t stream) const override {
    for (int i = 0; i < in.count; ++i) expect_aligned(b.inputs[i], "input");
    return launch_dense_attn(problem(in), {b.inputs[0], b.inputs[1], b.inputs[2], b.outputs[0]},
                             plan, stream);
  }

  std::vector<float> typical(Inputs, int) const override { return noise(1.f); }

 private:
  DenseAttnProblem problem(Inputs in) const {
    const int64_t* dims = in[0].dims;
    return {element_of(in[0]), int(dims[0]), int(dims[1]), int(in[1].dims[1]),
            int(dims[2]),      int(dims[3]), scale_};
  }

  float scale_;
};

}  // namespace

OperatorType dense_attn_type() {
  return {"TrtDeformDenseAttn", {{"scale", TD_FLOAT, {1}, -1e6, 1e6}}, make_operator<DenseAttn>};
}

}  // namespace trt_deform
