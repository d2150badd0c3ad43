// Offers every combination of element types to each operator's kernels, which the C ABI cannot.
// Prints a line for each: the operator, the types, the number of plans, and the launch's status.
#include <cstdio>
#include <initializer_list>

#include "kernels/deform_aggregate.h"
#include "kernels/deform_attn.h"
#include "kernels/deform_conv.h"
#include "kernels/deform_multiview.h"

using namespace trt_deform;

namespace {

constexpr Device kOrin{87, 16, 1024, 65536, 163 * 1024};
constexpr Element kTypes[] = {Element::kFloat, Element::kHalf, Element::kInt8, Element::kInt32};

ConvProblem conv(int channels) {
  ConvProblem p{};
  p.batch = p.groups = p.offset_groups = p.taps = 1;
  p.channels = p.group_inputs = p.group_outputs = p.offset_inputs = channels;
  p.y = p.x = {8, 8, 1, 1, 0, 1};
  return p;
}

AggregateProblem aggregate() {
  AggregateProblem p{};
  p.batch = p.groups = p.taps = 1;
  p.channels = p.group_size = 32;
  p.y = p.x = {8, 8, 1, 1, 0, 1};
  return p;
}

AttnProblem attn() {
  AttnProblem p{};
  p.batch = p.pixels = p.heads = p.queries = p.levels = p.points = p.level_points[0] = 1;
  p.head_size = 32;
  return p;
}

MultiviewProblem multiview() {
  MultiviewProblem p{};
  p.batch = p.pixels = p.groups = p.anchors = p.points = p.cameras = p.levels = 1;
  p.channels = 32;
  return p;
}

// Types that have no plan of their own are launched with one that is for FP32.
template <class Problem, class List, class Launch>
void offer(const char* name, const Problem& fp32, Element Problem::* other, List list,
           Launch launch) {
  PlanList borrowed;
  list(fp32, kOrin, borrowed);
  for (const Element type : kTypes) {
    for (const Element other_type : kTypes) {
      Problem p = fp32;
      p.type = type;
      p.*other = other_type;
      PlanList own;
      list(p, kOrin, own);
      const cudaError_t status = launch(p, {}, *(own.size() ? own : borrowed).begin(), nullptr);
      std::printf("%s %s %s %d %s\n", name, element_name(type), element_name(other_type),
                  own.size(), cudaGetErrorName(status));
    }
  }
}

}  // namespace

int main() {
  offer("gemm", conv(32), &ConvProblem::offset_type, list_deform_conv_plans, launch_deform_conv);
  offer("direct", conv(3), &ConvProblem::offset_type, list_deform_conv_plans, launch_deform_conv);
  offer("aggregate", aggregate(), &AggregateProblem::offset_type, list_deform_aggregate_plans,
        launch_deform_aggregate);
  offer("locations", attn(), &AttnProblem::locations_type, list_deform_attn_plans,
        launch_deform_attn);
  offer("weights", attn(), &AttnProblem::weights_type, list_deform_attn_plans, launch_deform_attn);
  offer("multiview", multiview(), &MultiviewProblem::weights_type, list_deform_multiview_plans,
        launch_deform_multiview);
}
