/* Runs a model that autosched compiled. Build autosched.c with your program, as example.c shows. */
#ifndef AUTOSCHED_H
#define AUTOSCHED_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct autosched_model autosched_model;
typedef struct autosched_description autosched_description; /* See autosched_model.h. */

typedef struct {
  const char* name;  /* As in the ONNX file. */
  const char* dtype; /* As NumPy spells it, such as "float32", "int64" or "bool". */
  int rank;
  const int64_t* shape;
  void* data; /* In row-major order. An input that is aligned to 64 bytes is not copied. */
} autosched_tensor;

/* Loads a model and starts its threads. Returns NULL on failure, as on a CPU that lacks its
 * instructions. With a path of NULL, it loads the model.so that lies beside TVM's libraries. */
autosched_model* autosched_open(const autosched_description* description, const char* path);

/* Runs the model, and returns 0, or -1 on failure. Give every input, in any order. They are only
 * read. Set the name of each output that you want, and this fills in the rest. Calls from several
 * threads take turns. */
int autosched_run(autosched_model* model, const autosched_tensor* inputs, int input_count,
                  autosched_tensor* outputs, int output_count);

/* Frees an output. Until then it is yours: it outlives the model, and can be a later input. */
void autosched_free(autosched_tensor* output);

/* Says why the calling thread's last call failed. */
const char* autosched_last_error(void);

/* Frees a model that no thread is running. */
void autosched_close(autosched_model* model);

#ifdef __cplusplus
}
#endif

#endif
