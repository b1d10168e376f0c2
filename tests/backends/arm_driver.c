// Runs one stage: arm_driver LIBRARY BUFFER_FILE... Each file is read before, and written after.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_BUFFERS = 64, CPU_DEVICE = 1, TENSOR_POINTER = 7, TASKS = 2 };

// These have the layouts of DLTensor, TVMFFIAny and TVMParallelGroupEnv.
typedef struct {
  void *data;
  int32_t device_type, device_id, dimensions, dtype;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} Tensor;
typedef struct {
  int32_t type, padding;
  void *value;
} Any;
typedef struct {
  void *barrier;
  int32_t tasks;
} Group;

static int launch_in_turn(int (*task)(int, Group *, void *), void *closure, int wanted) {
  Group group = {0, TASKS};
  for (int number = 0; number < TASKS; number++)
    if (task(number, &group, closure)) return -1;
  return 0;
}

// A buffer ends where a forbidden page starts, so that an access beyond it is a crash.
static char *fenced(size_t bytes) {
  size_t page = getpagesize(), room = (bytes / page + 1) * page;
  char *start = mmap(0, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(start + room, page, PROT_NONE);
  return start + room - bytes;
}

int main(int count, char **words) {
  void *library = dlopen(words[1], RTLD_NOW);
  if (!library) return fputs(dlerror(), stderr), 1;
  int (*stage)(void *, Any *, int32_t, Any *) = dlsym(library, "__tvm_ffi_main");
  void **launch = dlsym(library, "__TVMBackendParallelLaunch");
  if (launch) *launch = launch_in_turn;

  int buffers = count - 2;
  static Tensor tensors[MOST_BUFFERS];
  static Any arguments[MOST_BUFFERS], result;
  static int64_t bytes[MOST_BUFFERS];
  static FILE *files[MOST_BUFFERS];
  for (int n = 0; n < buffers; n++) {
    struct stat status;
    if (stat(words[n + 2], &status)) return perror(words[n + 2]), 1;
    bytes[n] = status.st_size;
    // Stages are built without their argument checks, so only the address matters.
    tensors[n] = (Tensor){fenced(bytes[n]), CPU_DEVICE, .dimensions = 1, .shape = &bytes[n]};
    arguments[n] = (Any){TENSOR_POINTER, .value = &tensors[n]};
    files[n] = fopen(words[n + 2], "r+");
    if (fread(tensors[n].data, 1, bytes[n], files[n]) != bytes[n]) return 1;
  }
  if (stage(0, arguments, buffers, &result)) return 1;
  for (int n = 0; n < buffers; n++) {
    rewind(files[n]);
    fwrite(tensors[n].data, 1, bytes[n], files[n]);
  }
  return 0;
}
