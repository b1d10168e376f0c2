/* Runs the model once on made-up inputs, and prints how each output begins. In this folder:
 *
 *   cc -O2 -Iinclude example.c autosched.c -L. -ltvm_ffi -ldl -pthread -Wl,-rpath,'$ORIGIN' -o example
 *
 * The program then runs from anywhere, as long as it stays beside the libraries.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "autosched_model.h"

enum { MOST_SHOWN = 8 };

static size_t elements(const autosched_tensor* tensor) {
  size_t count = 1;
  for (int axis = 0; axis < tensor->rank; axis++) count *= (size_t)tensor->shape[axis];
  return count;
}

/* Your own program would write something like {"image", "float32", 4, shape, pixels}. */
static autosched_tensor made_up(const autosched_input* input) {
  autosched_tensor tensor = {input->name, input->dtype, input->rank, input->small_shape, NULL};
  tensor.data = calloc(elements(&tensor), input->item_bytes);
  for (size_t i = 0; tensor.data && i < elements(&tensor); i++) {
    if (!strcmp(tensor.dtype, "float32")) ((float*)tensor.data)[i] = (float)(i % 7) / 8;
    if (!strcmp(tensor.dtype, "int64")) ((int64_t*)tensor.data)[i] = 1;
  }
  return tensor;
}

static void show(const autosched_tensor* tensor) {
  printf("%s: %s[", tensor->name, tensor->dtype);
  for (int axis = 0; axis < tensor->rank; axis++) {
    printf("%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
  }
  printf("]");
  for (size_t i = 0; i < elements(tensor) && i < MOST_SHOWN; i++) {
    if (!strcmp(tensor->dtype, "float32")) printf(" %g", ((float*)tensor->data)[i]);
    if (!strcmp(tensor->dtype, "int64")) printf(" %" PRId64, ((int64_t*)tensor->data)[i]);
  }
  printf("\n");
}

int main(void) {
  const autosched_description* description = &autosched_model_description;
  int input_count = description->input_count, output_count = description->output_count;
  autosched_tensor inputs[input_count + 1], outputs[output_count];
  for (int i = 0; i < input_count; i++) inputs[i] = made_up(&description->inputs[i]);
  for (int i = 0; i < output_count; i++) outputs[i].name = description->outputs[i].name;

  autosched_model* model = autosched_open(description, NULL);
  if (!model || autosched_run(model, inputs, input_count, outputs, output_count)) {
    fprintf(stderr, "error: %s\n", autosched_last_error());
    return 1;
  }
  for (int i = 0; i < output_count; i++) {
    show(&outputs[i]);
    autosched_free(&outputs[i]);
  }
  for (int i = 0; i < input_count; i++) free(inputs[i].data);
  autosched_close(model);
  return 0;
}
