/* fusemm from C: programs in the text form, over DLPack tensors. Any thread may call any function. A function
   that fails sets the handles that it would have made to NULL, and each *_free takes NULL. */
#ifndef FUSEMM_FUSEMM_H_
#define FUSEMM_FUSEMM_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define FUSEMM_MAX_RANK 8

/* Errors */

typedef enum {
  FUSEMM_OK = 0,
  FUSEMM_INVALID_ARGUMENT = 1, /* The request is wrong. Nothing has been written. */
  FUSEMM_UNSUPPORTED = 2,      /* It is beyond this library, device or config. Nothing has been written. */
  FUSEMM_FAILED = 3,           /* Compiling or running failed, or memory ran out. */
  FUSEMM_INTERRUPTED = 4       /* The interrupt check stopped the call. Nothing has been written. */
} fusemm_status;

/* Why this thread's latest failed call failed. The text lasts until its next failure. */
const char* fusemm_last_error(void);

/* While a call tunes, compiles or waits for another that does, its thread calls `check` about 50 times a
   second, and stops unless that gives 0. There is one check for the process. NULL, the default, is none. */
void fusemm_set_interrupt_check(int (*check)(void));

/* Functions */

typedef struct fusemm_function fusemm_function;

typedef struct {
  const DLTensor* tensor; /* Plain or quantized. NULL for a run-time scalar. */
  double scalar;
} fusemm_argument;

typedef struct {
  DLDataType dtype;
  int32_t ndim;
  int64_t shape[FUSEMM_MAX_RANK];
} fusemm_result_type;

typedef struct {
  void* stream;    /* A cudaStream_t of the tensors' device. */
  void* workspace; /* On that device, aligned to 256 bytes. NULL: fusemm finds its own. */
  size_t workspace_bytes;
} fusemm_call;

/* `options` is NULL, or names and values in turn and then NULL, as in {"strategy", "autotune", NULL}. */
fusemm_status fusemm_parse(const char* program, const char* const* options, fusemm_function** function);
void fusemm_free(fusemm_function* function);

/* The arguments are the program's free names, in order of first use. Past the last, the name is NULL. */
size_t fusemm_argument_count(const fusemm_function* function);
const char* fusemm_argument_name(const fusemm_function* function, size_t index);

/* Sets `*count` to the number of results, and writes the first `capacity` types. Reads no tensor's data. */
fusemm_status fusemm_result_types(const fusemm_function* function, const fusemm_argument* arguments,
                                  size_t argument_count, fusemm_result_type* types, size_t capacity,
                                  size_t* count);

/* How large a workspace such a call needs. Reads no tensor's data. */
fusemm_status fusemm_workspace_bytes(const fusemm_function* function, const fusemm_argument* arguments,
                                     size_t argument_count, const DLTensor* results, size_t result_count,
                                     size_t* bytes);

/* Returns when the results are written or, on a GPU, when the work is queued. `call` may be NULL. */
fusemm_status fusemm_run(const fusemm_function* function, const fusemm_argument* arguments,
                         size_t argument_count, const DLTensor* results, size_t result_count,
                         const fusemm_call* call);

/* Prepared launches. One is for one thread at a time, and its runs must not overlap. */

typedef struct fusemm_launch fusemm_launch;

/* Plans, compiles and binds a call. The launch keeps the function and its quantized arguments alive, and no
   pointer to a DLTensor. The memory of plain tensors, and a caller's workspace, must outlive its runs. */
fusemm_status fusemm_prepare(const fusemm_function* function, const fusemm_argument* arguments,
                             size_t argument_count, const DLTensor* results, size_t result_count,
                             const fusemm_call* call, fusemm_launch** launch);
void fusemm_launch_free(fusemm_launch* launch);

fusemm_status fusemm_launch_run(const fusemm_launch* launch, void* stream);

/* Gives later runs other addresses and scalars and, unless it is NULL, another workspace. All else must be as
   it was prepared, with no worse alignment. If it fails, the launch is as it was. */
fusemm_status fusemm_launch_rebind(fusemm_launch* launch, const fusemm_argument* arguments,
                                   size_t argument_count, const DLTensor* results, size_t result_count,
                                   void* workspace, size_t workspace_bytes);

/* Weights. Each comes as a DLManagedTensor `t`: pass `&t->dl_tensor` as an argument, and free it with
   `t->deleter(t)`. A quantized one has its shape and device, and the type code kDLOpaqueHandle. */

/* NULL stands for all zeros: the default stream, and fusemm's own memory. */
typedef struct {
  void* stream;
  /* Both or neither. Memory is aligned to 16 bytes, and is also asked for on the CPU, for staging. Any thread
     may release it. It must then not be reused before the work that is queued on `stream` has run. */
  void* (*allocate)(void* context, size_t bytes, DLDevice device);
  void (*release)(void* context, void* address, DLDevice device);
  void* context;
} fusemm_memory;

/* As in "int4", "128" and "f16". A block is "tensor", "row", a group's length, or sizes such as "128x128". */
fusemm_status fusemm_quantize(const DLTensor* tensor, const char* type, const char* block,
                              const char* scale_type, const fusemm_memory* memory,
                              DLManagedTensor** quantized);

/* Weights that were quantized elsewhere: see QuantizedParts in quantized.hpp. */
typedef struct {
  const DLTensor* data;
  const DLTensor* scales;
  const char* type;
  const char* block;
  fusemm_result_type acts_as;
  const DLTensor* zero_points; /* These three may be NULL. */
  const double* tensor_scale;
  const DLTensor* column_order;
} fusemm_quantized_parts;

/* Copies the parts, on their device. */
fusemm_status fusemm_quantized_from_parts(const fusemm_quantized_parts* parts, const fusemm_memory* memory,
                                          DLManagedTensor** quantized);

/* Writes a safetensors file, whole or not at all. Unless forced, it replaces only tensors of these names. */
fusemm_status fusemm_save_quantized(const char* path, const char* const* names,
                                    DLManagedTensor* const* quantized, size_t count, void* stream, int force);
/* Reads the tensors of these names from such a file. */
fusemm_status fusemm_load_quantized(const char* path, const char* const* names, size_t count, DLDevice device,
                                    const fusemm_memory* memory, DLManagedTensor** quantized);

/* Hugging Face folders, quantized or not. Their strings last until they are freed, and their tensors longer.
 */

typedef struct fusemm_checkpoint fusemm_checkpoint;

fusemm_status fusemm_checkpoint_open(const char* folder, fusemm_checkpoint** checkpoint);
void fusemm_checkpoint_free(fusemm_checkpoint* checkpoint);

/* The tensors' names before quantizing, sorted. Past the last, the name is NULL. */
const char* fusemm_checkpoint_name(const fusemm_checkpoint* checkpoint, size_t index);
/* A value of config.json, such as "hidden_size" or "rope_scaling.factor". NULL if there is none. */
const char* fusemm_checkpoint_setting(const fusemm_checkpoint* checkpoint, const char* name);

/* Reads no data. A quantized weight's type is what it acts as. `is_quantized` may be NULL. */
fusemm_status fusemm_checkpoint_describe(const fusemm_checkpoint* checkpoint, const char* name,
                                         fusemm_result_type* type, int* is_quantized);
/* Returns when the tensor is on the device. A quantized weight is [outputs, inputs]. */
fusemm_status fusemm_checkpoint_read(const fusemm_checkpoint* checkpoint, const char* name, DLDevice device,
                                     const fusemm_memory* memory, DLManagedTensor** tensor);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
