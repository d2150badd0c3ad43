/* The C ABI of libtrt_deform.so. docs/plugins.md gives each operator's contract.
 *
 * A function that returns TdStatus leaves the cause of a failure in td_last_error().
 * Only td_current_device, td_check_device, td_run, td_enqueue, td_launch and td_masks
 * need a GPU. */
#ifndef TRT_DEFORM_H
#define TRT_DEFORM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TD_API __attribute__((visibility("default")))

enum { TD_ABI_VERSION = 1, TD_MAX_RANK = 8, TD_MAX_OUTPUTS = 8 };
enum { TD_BLOCK_UNSET = 0, TD_BLOCK_AUTO = -1, TD_BLOCK_DEFAULT = -2 };

typedef enum { TD_OK, TD_INVALID, TD_NO_PLAN, TD_CUDA, TD_INTERNAL } TdStatus;
typedef enum { TD_FLOAT, TD_HALF, TD_INT32, TD_OTHER_TYPE, TD_INT8 } TdType;
typedef enum { TD_LINEAR, TD_HWC8, TD_OTHER_FORMAT, TD_CHW32, TD_CHW4, TD_CHW2 } TdFormat;

/* dims are logical (N, C, H, W in every format). */
typedef struct {
  int32_t type;
  int32_t format;
  int32_t rank;
  int64_t dims[TD_MAX_RANK];
} TdTensor;

/* An attribute: `count` values of TD_INT32 or TD_FLOAT. */
typedef struct {
  const char* name;
  int32_t type;
  int32_t count;
  const void* data;
} TdField;

/* One output dimension: the product of `count` consecutive dimensions of an input, from `axis`.
 * If `input` is -1, it is `count` itself. */
typedef struct {
  int32_t input;
  int32_t axis;
  int32_t count;
} TdDimRule;

typedef struct {
  int32_t arch; /* 87 for sm_87 */
  int32_t sm_count;
  int32_t threads_per_block;
  int32_t registers_per_block;
  int32_t shared_per_block; /* bytes, with opt-in */
} TdDevice;

typedef struct {
  char kernel[48]; /* for people, such as "mma 128x256x64" */
  int32_t variant; /* stable across releases: engines store it */
  int32_t block_size;
  int32_t registers; /* a thread's upper bound, from the kernel's launch bounds */
  int32_t shared_bytes;
  int64_t blocks;
  int64_t workspace_bytes;
} TdPlan;

typedef struct TdOp TdOp;

/* Strings belong to the library and last until the thread's next call of the same function. */
TD_API const char* td_last_error(void);

/* JSON: {"abi", "sources", "archs": [87], "cuda": "11.4", "tensorrt": "8.5.2" or null,
 *        "adapter": "v2", "v3" or null} */
TD_API const char* td_build_info(void);

/* JSON: {operator name: {field name: "int32" or "float32"}} */
TD_API const char* td_schemas(void);

TD_API TdStatus td_current_device(TdDevice* device);

/* Fails, naming both architectures, if the library has no code for the current device. */
TD_API TdStatus td_check_device(void);

/* Applies to the operators that this thread creates from now on; TD_BLOCK_UNSET ends it.
 * While building it serves nodes with no block_size of their own. While loading an engine,
 * it replaces the stored choice. */
TD_API TdStatus td_set_block_size(int32_t block_size);

/* `building` is 1 for a node that is being parsed, and 0 for the stored fields of an engine. */
TD_API TdStatus td_create(const char* op_name, const char* layer_name, const TdField* fields,
                          int32_t field_count, int32_t building, TdOp** op);
TD_API TdStatus td_clone(const TdOp* op, TdOp** copy);
TD_API void td_destroy(TdOp* op);

/* The fields to store in an engine. They last until the operator is configured or destroyed. */
TD_API TdStatus td_stored_fields(TdOp* op, const TdField** fields, int32_t* count);

/* JSON: [{"layer", "op", "block_size", "kernel", "tuned"}] for the operators that this thread
 * has loaded from engines since its last call. */
TD_API const char* td_take_loaded(void);

/* How many times this process has timed plans. */
TD_API int64_t td_tuning_count(void);

/* How many times this process has enqueued a deformable operator on data of this TdType. It shows
 * which type an engine chose for them, which TensorRT 8 does not tell for dynamic shapes. */
TD_API int64_t td_launch_count(int32_t type);

TD_API int32_t td_output_count(const TdOp* op);

/* How an output's shape and type follow from the inputs. `rules` has room for TD_MAX_RANK.
 * A `type` of TD_OTHER_TYPE stands for that of input 0. */
TD_API TdStatus td_output_rule(const TdOp* op, int32_t output, TdDimRule* rules, int32_t* rank,
                               int32_t* type);

/* Whether tensors[position] has a usable type and format, given those before it.
 * The outputs follow the inputs. */
TD_API int32_t td_supports(const TdOp* op, const TdTensor* tensors, int32_t input_count,
                           int32_t position);

/* Validates the inputs and describes each output, in its usual type and format. */
TD_API TdStatus td_outputs(const TdOp* op, const TdTensor* inputs, int32_t input_count,
                           TdTensor* outputs);

/* Enough for any plan on any shape up to `largest`. */
TD_API TdStatus td_workspace(const TdOp* op, const TdTensor* largest, int32_t input_count,
                             int64_t* bytes);

/* The plans that fit `device` and the operator's block size, the default first.
 * Writes at most `capacity` of them. */
TD_API TdStatus td_plans(const TdOp* op, const TdTensor* inputs, int32_t input_count,
                         const TdDevice* device, TdPlan* plans, int32_t capacity, int32_t* count);

/* Announces the range of shapes. While building, it checks the block size and tunes `auto` at
 * `usual`, which may be NULL if unknown. It does nothing to an operator loaded from an engine. */
TD_API TdStatus td_configure(TdOp* op, const TdTensor* smallest, const TdTensor* usual,
                             const TdTensor* largest, int32_t input_count);

/* Runs the variant of a plan from td_plans, or with 0 the operator's own. `outputs` are those of
 * td_outputs, in any type and format that td_supports takes. No allocation or synchronisation:
 * a CUDA graph can capture it. */
TD_API TdStatus td_run(const TdOp* op, int32_t variant, const TdTensor* inputs, int32_t input_count,
                       const TdTensor* outputs, const void* const* input_data,
                       void* const* output_data, void* workspace, void* stream);

/* Short forms of td_output_rule, td_outputs and td_run, for an operator with one output. */
TD_API TdStatus td_output_rules(const TdOp* op, TdDimRule* rules, int32_t* rank);
TD_API TdStatus td_output(const TdOp* op, const TdTensor* inputs, int32_t input_count,
                          TdTensor* output);
TD_API TdStatus td_enqueue(const TdOp* op, const TdTensor* inputs, int32_t input_count,
                           const void* const* data, void* output, void* workspace, void* stream);
TD_API TdStatus td_launch(const TdOp* op, int32_t variant, const TdTensor* inputs,
                          int32_t input_count, const void* const* data, void* output,
                          void* workspace, void* stream);

/* Where a mask can be set, and where its bits are. Row y of the window has (width + 31) / 32 words
 * from words[offset + y * that]; bit b of its word w is the pixel (top + y, left + 32 * w + b). */
typedef struct {
  int64_t top, left, height, width;
  int64_t offset;
  int64_t filled; /* 1 if any of its bits is set */
} TdMaskWindow;

/* The masks of one frame. Each pair is a height and a width. */
typedef struct {
  /* From the detector's description: as for TrtDeformFrame, and then its `masks`. */
  int32_t size[2], fit[2], resize, round_down[2];
  int32_t grid[2]; /* 0 for none */
  int32_t nearest, crop;
  float bias;

  int32_t frame[2];  /* as the engine got it */
  int32_t pixels[2]; /* of a mask; 0 is the frame's */
  float threshold;   /* a detection that scores less gets an empty window */
  int32_t most;      /* how many of the first rows are looked at, up to the engine's K */

  /* This frame's part of the engine's outputs. */
  int32_t prototype_type; /* TD_FLOAT or TD_HALF */
  int32_t channels, cells[2];
  const void* prototypes;
  const float *coefficients, *boxes, *scores;
  const int32_t* count;

  /* The results are only written, so they may be in mapped host memory. A mask that would end
   * beyond `word_capacity` gets its window and no bits: call again with more room. */
  TdMaskWindow* windows; /* `most` of them */
  uint32_t* words;
  int64_t word_capacity;
  void* workspace; /* on the GPU, of td_masks_workspace bytes */
} TdMasks;

/* Reads no pointer. */
TD_API TdStatus td_masks_workspace(const TdMasks* masks, int64_t* bytes);

/* Queue it behind the engine. No allocation or synchronisation: a CUDA graph can capture it. */
TD_API TdStatus td_masks(const TdMasks* masks, void* stream);

#ifdef __cplusplus
}
#endif
#endif
