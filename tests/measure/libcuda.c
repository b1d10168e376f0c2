// Stands in for the NVIDIA driver under the real Python bindings. Device memory is host memory,
// and a launch writes its dimensions to its second argument.
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define OK(name) int name() { return 0; }
#define HANDLE(name) int name(void **handle) { *handle = malloc(1); return 0; }
#define ANSWER(name, type, value) int name(type *answer) { *answer = value; return 0; }

OK(cuInit) OK(cuCtxSetCurrent) OK(cuStreamSynchronize) OK(cuStreamBeginCapture) OK(cuGraphLaunch)
OK(cuEventRecord) OK(cuEventSynchronize) OK(cuGraphDestroy) OK(cuGraphExecDestroy) OK(cuMemFree)
OK(cuModuleUnload)
HANDLE(cuDevicePrimaryCtxRetain) HANDLE(cuStreamCreate) HANDLE(cuEventCreate)
HANDLE(cuModuleLoadData) HANDLE(cuModuleGetFunction) HANDLE(cuGraphInstantiateWithFlags)
ANSWER(cuDeviceGetCount, int, 1) ANSWER(cuDeviceGet, int, 0) ANSWER(cuDeviceGetAttribute, int, 8)
ANSWER(cuDriverGetVersion, int, 12080)
ANSWER(cuDeviceTotalMem, size_t, 1ul << 34) ANSWER(cuEventElapsedTime, float, 2.5f)

int cuDeviceGetName(char *name) { strcpy(name, "Test GPU"); return 0; }
int cuDeviceGetPCIBusId(char *id) { strcpy(id, "0000:3b:00.0"); return 0; }
int cuMemAlloc(void **pointer, size_t size) { return (*pointer = malloc(size)) ? 0 : 2; }
int cuMemcpyHtoDAsync(void *to, void *from, size_t size) { memcpy(to, from, size); return 0; }
int cuMemcpyDtoHAsync(void *to, void *from, size_t size) { memcpy(to, from, size); return 0; }
int cuStreamEndCapture(void *stream, void **graph) { *graph = malloc(1); return 0; }

int cuMemsetD32Async(uint32_t *to, uint32_t value, size_t count) {
  while (count--) to[count] = value;
  return 0;
}

static int most_shared;

int cuFuncSetAttribute(void *function, int attribute, int value) {
  most_shared = value;
  return attribute != 8;
}

int cuLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                   unsigned threads_y, unsigned threads_z, unsigned shared, void *stream,
                   float ***arguments) {
  float seen[] = {x, y, z, threads_x, threads_y, threads_z, (*arguments[0])[1]};
  memcpy(*arguments[1], seen, sizeof seen);
  return shared != most_shared;
}

int cuGetProcAddress_v2(const char *name, void **function) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  return 0;
}
