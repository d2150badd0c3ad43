// Chains of row-wise layers. A block keeps its rows in shared memory, and runs a program on them.
#pragma once

#include <cuda_runtime_api.h>

#include "plan.h"

namespace trt_deform {

constexpr int kChainTensors = 8;  // inputs with rows, and outputs
constexpr int kChainTile = 32;    // a tile of weights has this many outputs and inputs

// Files store these numbers.
enum class StepKind : uint8_t {
  kInput,
  kLinear,
  kNorm,
  kAffine,
  kClip,
  kInverseSigmoid,
  kSoftmax,
  kSlice,
  kConcat,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kCopy,
  kRelu,
  kGelu,
  kSilu,
  kSigmoid,
  kSin,
  kGeluTanh,
  kExp,
  kLog,
  kMax
};

// Where a value is in each row of shared memory. It has finite numbers up to a multiple of
// kChainTile columns, which a product multiplies by zero.
struct Slot {
  uint16_t offset;  // in bytes
  uint8_t bytes;    // of an element; 0 for no slot
};

// One step, or a product with the steps that follow it: to = activation(a · weights + bias + b).
struct Instruction {
  StepKind kind;
  StepKind activation;  // kCopy for none
  bool waits;           // for the copies of inputs
  bool barrier;         // for the block; otherwise only for the warp
  Slot a, b, to;
  int8_t tensor;    // the input that it reads, or the output that it writes too, or -1
  bool fp32;        // that tensor's type
  uint16_t width;   // of its result
  uint16_t extent;  // a's columns; for arithmetic b's; a slice's start; a softmax's group size
  uint8_t stride;   // the tiles from one row of a product's tiles to the next
  uint8_t turn;     // the warp that takes its first tile, so that odd ones go round
  uint8_t next;     // the next product of FP16 rows
  bool has_bias;
  uint16_t vectors;  // where its FP32 constants start, in kChainTile numbers
  int weights;       // its first tile
};

struct ChainProgram {
  // A kernel's arguments hold 4 KiB. The instruction after the last ends the list of products.
  static constexpr int kCapacity = 112;

  int count, first_product;
  int pitch;  // the bytes of a row, 32 more than a multiple of 64: see chain_products.cuh
  Instruction instructions[kCapacity];
};

// Program i splits the widest hidden layer into 2^i chunks, and is empty if that saves nothing.
// `plain` fuses nothing and loads nothing early, so that it needs no more room than the steps do.
struct ChainPrograms {
  static constexpr int kChunkings = 5;

  ChainProgram chunked[kChunkings], plain;
};

struct ChainProblem {
  Element type;
  int rows;
  const ChainPrograms* programs;  // for that type
};

struct ChainData {
  const void* inputs[kChainTensors];
  int input_rows[kChainTensors];  // fewer than the problem's, if the images share them
  void* outputs[kChainTensors];
  const void* weights;     // FP16 tiles
  const void* remainders;  // the same for what FP16 lost of each, times 2,048; or null
  const float* vectors;
  int weight_bytes, vector_bytes;
};

void list_chain_plans(const ChainProblem& problem, const Device& device, PlanList& plans);
cudaError_t launch_chain(const ChainProblem& problem, const ChainData& data, const Plan& plan,
                         cudaStream_t stream);

}  // namespace trt_deform
