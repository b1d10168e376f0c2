// Stands in for both libcuda and libcudart under TVM's own CUDA runtime. Device memory is host
// memory. A launch goes to `on_launch` if a test has set that, and else it is only printed.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define OK(name) int name() { return 0; }
#define ANSWER(name, value) int name(int *answer) { *answer = value; return 0; }

OK(cuDeviceGetName) OK(cuGetErrorName) OK(cuGetErrorString)
OK(cuModuleUnload) OK(cuTensorMapEncodeTiled) OK(cudaEventCreate) OK(cudaEventDestroy)
OK(cudaEventElapsedTime) OK(cudaEventRecord) OK(cudaEventSynchronize) OK(cudaFree) OK(cudaFreeHost)
OK(cudaGetDeviceProperties) OK(cudaGetErrorName) OK(cudaGetErrorString) OK(cudaGetLastError)
OK(cudaGraphDestroy) OK(cudaGraphExecDestroy)
OK(cudaMallocHost) OK(cudaMemGetInfo) OK(cudaMemcpyPeerAsync) OK(cudaPeekAtLastError)
OK(cudaSetDevice) OK(cudaStreamCreate) OK(cudaStreamCreateWithFlags)
OK(cudaStreamDestroy) OK(cudaStreamSynchronize) OK(cudaStreamWaitEvent)
ANSWER(cudaDeviceGetAttribute, 1) ANSWER(cudaGetDevice, 0) ANSWER(cudaGetDeviceCount, 1)

typedef struct { const char *image, *name; unsigned most_shared_bytes; } Function;
typedef struct { unsigned sizes[6], shared_bytes; } Settings;

// These return an error's code. The second gives "begin", "end" or "launch", and a graph's number.
int (*on_launch)(const char *image, const char *name, Settings *settings, void **arguments);
int (*on_graph)(const char *step, long graph);
static long graphs;

int cudaMalloc(void **pointer, size_t size) {
  const int error = posix_memalign(pointer, 256, size);
  if (!error) memset(*pointer, 0xff, size);  // NaN
  return error;
}

int cudaMemcpyAsync(void *to, void *from, size_t size) { memcpy(to, from, size); return 0; }

int cuModuleLoadData(const char **module, const char *image) {
  *module = strdup(image);
  return on_launch ? 0 : printf("loaded %.3s\n", image + 1) < 0;
}

int cuModuleGetFunction(Function **function, const char *module, const char *name) {
  *function = malloc(sizeof(Function));
  **function = (Function){module, strdup(name), 48 << 10};
  return 0;
}

int cuFuncSetAttribute(Function *function, int attribute, int value) {
  function->most_shared_bytes = value;
  return 0;
}

int cuLaunchKernelEx(Settings *settings, Function *function, void **arguments) {
  if (settings->shared_bytes > function->most_shared_bytes) return 1;
  if (on_launch) return on_launch(function->image, function->name, settings, arguments);
  return printf("launched %s\n", function->name) < 0;
}

static int step(const char *name, long graph) { return on_graph ? on_graph(name, graph) : 0; }
int cudaStreamBeginCapture() { return step("begin", ++graphs); }
int cudaStreamEndCapture(void *stream, long *graph) { return step("end", *graph = graphs); }
int cudaGraphInstantiate(long *runnable, long graph) { *runnable = graph; return 0; }
int cudaGraphLaunch(long graph) { return step("launch", graph); }
