#include <fusemm/fusemm.h>
#include <stdio.h>

int main(void) {
  fusemm_function* function;
  if (fusemm_parse("relu(X @ W)", NULL, &function) != FUSEMM_OK) return 1;
  puts(fusemm_argument_name(function, 1));
  fusemm_free(function);
  return 0;
}
