/* fusemm from C: programs in the text form, over DLPack tensors. Any thread may call any function. */
#ifndef FUSEMM_FUSEMM_H_
#define FUSEMM_FUSEMM_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FUSEMM_MAX_RANK 8

typedef enum {
  FUSEMM_OK = 0,
  FUSEMM_INVALID_ARGUMENT = 1, /* The request is wrong. Nothing has been written. */
  FUSEMM_UNSUPPORTED = 2,      /* It is beyond this library, device or config. Nothing has been written. */
  FUSEMM_FAILED = 3,           /* Compiling or running failed, or memory ran out. */
  FUSEMM_INTERRUPTED = 4       /* The interrupt check stopped the call. Nothing has been written. */
} fusemm_status;

typedef struct fusemm_function fusemm_function;

typedef struct {
  const DLTensor* tensor; /* NULL for a run-time scalar. */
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

/* Why this thread's latest failed call failed. The text lasts until its next failure. */
const char* fusemm_last_error(void);

/* While a call tunes, compiles or waits for another that does, its thread calls `check` about 50 times a
   second, and stops unless that gives 0. There is one check for the process. NULL, the default, is none. */
void fusemm_set_interrupt_check(int (*check)(void));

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

#ifdef __cplusplus
}
#endif

#endif
