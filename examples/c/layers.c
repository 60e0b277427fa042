/* Usage: layers FOLDER NAME...
   Prepares one projection, and runs it with each named weight of a checkpoint, plain or quantized. The
   weights must be alike. It prints the largest output of each for an input of ones. */
#include <fusemm/fusemm.h>
#include <stdio.h>
#include <stdlib.h>

static void check(fusemm_status status) {
  if (status == FUSEMM_OK) return;
  fprintf(stderr, "%s\n", fusemm_last_error());
  exit(1);
}

int main(int argc, char** argv) {
  if (argc < 3) {
    fputs("usage: layers FOLDER NAME...\n", stderr);
    return 2;
  }
  fusemm_checkpoint* checkpoint;
  fusemm_result_type type;
  check(fusemm_checkpoint_open(argv[1], &checkpoint));
  check(fusemm_checkpoint_describe(checkpoint, argv[2], &type, NULL));
  if (type.ndim != 2) {
    fprintf(stderr, "%s is not a matrix\n", argv[2]);
    return 1;
  }

  const DLDevice cpu = {kDLCPU, 0};
  float one = 1, top;
  int64_t inputs = type.shape[1], repeat = 0;
  const DLTensor x = {&one, cpu, 1, {kDLFloat, 32, 1}, &inputs, &repeat, 0};
  const DLTensor result = {&top, cpu, 0, {kDLFloat, 32, 1}, NULL, NULL, 0};

  fusemm_function* project;
  fusemm_launch* launch = NULL;
  check(fusemm_parse("amax(cast(W, f32) @ X)", NULL, &project));
  for (int index = 2; index < argc; ++index) {
    DLManagedTensor* weight;
    check(fusemm_checkpoint_read(checkpoint, argv[index], cpu, NULL, &weight));
    const fusemm_argument arguments[] = {{.tensor = &weight->dl_tensor}, {.tensor = &x}};
    check(launch == NULL ? fusemm_prepare(project, arguments, 2, &result, 1, NULL, &launch)
                         : fusemm_launch_rebind(launch, arguments, 2, &result, 1, NULL, 0));
    check(fusemm_launch_run(launch, NULL));
    printf("%s %g\n", argv[index], top);
    weight->deleter(weight);
  }
  fusemm_launch_free(launch);
  fusemm_free(project);
  fusemm_checkpoint_free(checkpoint);
  return 0;
}
