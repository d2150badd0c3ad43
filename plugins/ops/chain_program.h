// From a chain's steps to the programs that its kernel runs.
#pragma once

#include <vector>

#include "kernels/chain.h"

namespace trt_deform {

// As trt_deform/operators/chain_steps.py has it.
struct Step {
  StepKind kind;
  int width, first, second;
  bool fp32;

  bool is_arithmetic() const { return kind >= StepKind::kAdd && kind <= StepKind::kDiv; }
  int padded() const { return round_up(width, kChainTile); }
  std::vector<int> operands() const;
  int vector_size() const;  // of all its FP32 constants, with their padding
};

struct Steps {
  std::vector<Step> all;
  std::vector<int> results;  // each output's step

  int tiles(const Step& step) const {
    if (step.kind != StepKind::kLinear) return 0;
    return step.padded() / kChainTile * (all[step.first].padded() / kChainTile);
  }
};

// The steps must be valid.
ChainPrograms compile_chain(const Steps& steps, Element type);

}  // namespace trt_deform
