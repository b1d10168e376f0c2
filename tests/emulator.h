// Runs CUDA text on the CPU: one fiber for each thread of a block, and a barrier as a yield.
// A thread runs as far as it can before the next one starts, so a missing barrier shows at once.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __launch_bounds__(threads)

struct dim3 { unsigned x, y, z; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
static float2 make_float2(float x, float y) { return {x, y}; }
static float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
static float __int_as_float(int bits) { float value; memcpy(&value, &bits, 4); return value; }

static float __uint_as_float(unsigned bits) { return __int_as_float(bits); }
static unsigned __float_as_uint(float value) { unsigned bits; memcpy(&bits, &value, 4); return bits; }

static dim3 threadIdx, blockIdx;

namespace emulator {
enum State { RUNNABLE, AT_BARRIER, IN_MMA, DONE };
enum { WARP = 32, MOST_THREADS = 1024, STACK_BYTES = 1 << 17, SHARED_FLOATS = 1 << 14 };
struct Fiber { ucontext_t context; State state; };

static Fiber fibers[MOST_THREADS];
static ucontext_t scheduler;
static unsigned current;
static float** arguments;
alignas(16) static float shared[SHARED_FLOATS];

static void call_kernel(float** arguments);

static void pause(State state) {
  fibers[current].state = state;
  swapcontext(&fibers[current].context, &scheduler);
}

static void start() {
  call_kernel(arguments);
  fibers[current].state = DONE;
}

// mma.sync.aligned.m16n8k8 on TF32, with the fragments laid out as in NVIDIA's PTX manual.
static float left[16][8], right[8][8], products[16][8];

static void multiply_fragments() {
  memset(products, 0, sizeof products);
  for (int i = 0; i < 16; ++i)
    for (int j = 0; j < 8; ++j)
      for (int k = 0; k < 8; ++k) products[i][j] += left[i][k] * right[k][j];
}

static float truncated(unsigned bits) { return __uint_as_float(bits & ~0x1fffu); }

static void mma(float& c0, float& c1, float& c2, float& c3, unsigned a0, unsigned a1, unsigned a2,
                unsigned a3, unsigned b0, unsigned b1) {
  const unsigned group = current % WARP / 4, member = current % 4;
  left[group][member] = truncated(a0), left[group + 8][member] = truncated(a1);
  left[group][member + 4] = truncated(a2), left[group + 8][member + 4] = truncated(a3);
  right[member][group] = truncated(b0), right[member + 4][group] = truncated(b1);
  pause(IN_MMA);
  c0 += products[group][2 * member], c1 += products[group][2 * member + 1];
  c2 += products[group + 8][2 * member], c3 += products[group + 8][2 * member + 1];
}

static void cvt(unsigned& bits, float value) { bits = (__float_as_uint(value) + 0x1000) & ~0x1fffu; }

// The barriers that each thread passed, or -1 if some threads ended while others waited.
static long run_block(dim3 block, bool backwards, char* stacks) {
  const unsigned threads = block.x * block.y * block.z;
  memset(shared, 0xff, sizeof shared);  // NaN
  for (unsigned rank = 0; rank < threads; ++rank) {
    ucontext_t* context = &fibers[rank].context;
    getcontext(context);
    context->uc_stack = {stacks + (size_t)rank * STACK_BYTES, 0, STACK_BYTES};
    context->uc_link = &scheduler;
    makecontext(context, start, 0);
  }
  for (long barriers = 0;; ++barriers) {
    unsigned done = 0;
    const unsigned warps = (threads + WARP - 1) / WARP;
    for (unsigned turn = 0; turn < warps; ++turn) {
      const unsigned first = WARP * (backwards ? warps - 1 - turn : turn);
      const unsigned lanes = threads - first < WARP ? threads - first : WARP;
      for (unsigned waiting = WARP; waiting;) {
        waiting = 0;
        for (unsigned lane = 0; lane < lanes; ++lane) {
          current = first + (backwards ? lanes - 1 - lane : lane);
          threadIdx = {current % block.x, current / block.x % block.y, current / block.x / block.y};
          swapcontext(&scheduler, &fibers[current].context);
          done += fibers[current].state == DONE;
          waiting += fibers[current].state == IN_MMA;
        }
        if (waiting % WARP) return -1;
        if (waiting) multiply_fragments();
      }
    }
    if (done) return done == threads ? barriers : -1;
  }
}
}  // namespace emulator

static void __syncthreads() { emulator::pause(emulator::AT_BARRIER); }

extern "C" long launch(dim3* sizes, float** arguments, int backwards) {
  const dim3 grid = sizes[0], block = sizes[1];
  char* stacks = (char*)malloc((size_t)block.x * block.y * block.z * emulator::STACK_BYTES);
  emulator::arguments = arguments;
  long barriers = -2;
  for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
        const long passed = emulator::run_block(block, backwards, stacks);
        barriers = barriers == -2 || barriers == passed ? passed : -1;
      }
  free(stacks);
  return barriers;
}
