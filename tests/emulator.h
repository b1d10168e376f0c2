// Runs CUDA text on the CPU: one fiber for each thread of a block, and a barrier as a yield.
// A thread runs as far as it can before the next one starts, so a missing barrier shows at once.
// emulator_ptx.h adds the instructions that kernels write in PTX.
#undef _FORTIFY_SOURCE  // Its `longjmp` refuses to go to another stack.
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

// <math.h> takes as long to compile as a kernel does.
#define UNARY(name) extern "C" { float name##f(float); double name(double); }
#define BINARY(name) extern "C" { float name##f(float, float); double name(double, double); }
UNARY(fabs) UNARY(sqrt) UNARY(exp) UNARY(log) UNARY(tanh) UNARY(erf) UNARY(floor) UNARY(ceil)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh)
UNARY(rint) UNARY(nearbyint) BINARY(pow) BINARY(fmod) BINARY(fmin) BINARY(fmax)
template <class T> static T min(T x, T y) { return x < y || y != y ? x : y; }
template <class T> static T max(T x, T y) { return x > y || y != y ? x : y; }

#define __global__
#define __device__
#define __forceinline__ static
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)

struct dim3 { unsigned x, y, z; };
#define VECTORS(name, T)                                              \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                  \
  struct name##3 { T x, y, z; };                                      \
  struct alignas(16) name##4 { T x, y, z, w; };                       \
  static name##2 make_##name##2(T x, T y) { return {x, y}; }          \
  static name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }  \
  static name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(double, double) VECTORS(int, int) VECTORS(longlong, long long)
VECTORS(ushort, unsigned short)
static float __int_as_float(int bits) { float value; memcpy(&value, &bits, 4); return value; }

static float __uint_as_float(unsigned bits) { return __int_as_float(bits); }
static unsigned __float_as_uint(float value) { unsigned bits; memcpy(&bits, &value, 4); return bits; }

static dim3 threadIdx, blockIdx;

namespace emulator {
enum State { AT_BARRIER, IN_WARP_INSTRUCTION, IN_SHUFFLE, DONE };
enum { WARP = 32, MOST_THREADS = 1024, STACK_BYTES = 1 << 17, SHARED_FLOATS = 1 << 16 };
struct Fiber { jmp_buf place; State state; };

static Fiber fibers[MOST_THREADS];
static jmp_buf scheduler;
static unsigned current;
struct Argument { void* bits; template <class T> operator T() { return (T)(intptr_t)bits; } };
static Argument* arguments;
alignas(16) static float shared[SHARED_FLOATS];

static size_t shared_bytes;  // What this launch may use.
static int kernel_number;
static int votes, voted;

static void call_kernel(int number, Argument* arguments);

// `swapcontext` would do the same, but makes a system call each time.
__attribute__((noinline)) static void switch_places(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

static void pause(State state) {
  fibers[current].state = state;
  switch_places(fibers[current].place, scheduler);
}

// One fiber serves its thread in every block.
static void serve() {
  for (;;) {
    pause(DONE);
    call_kernel(kernel_number, arguments);
  }
}

// Starts the current fiber, which pauses at once.
static void start_fiber(char* stack) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, STACK_BYTES};
  makecontext(&context, serve, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

#include "emulator_ptx.h"

static uint64_t offered[WARP], exchanged[WARP];

// Every thread of a warp must take part. One whose source is out of range keeps its own value.
template <class T> static T shuffle(T value, unsigned source, bool in_range) {
  memcpy(&offered[current % WARP], &value, sizeof value);
  pause(IN_SHUFFLE);
  if (in_range) memcpy(&value, &exchanged[source], sizeof value);
  return value;
}

// The barriers that each thread passed, or -1 if some threads ended while others waited.
static long run_block(dim3 block, bool backwards) {
  const unsigned threads = block.x * block.y * block.z;
  memset(shared, 0xff, shared_bytes);  // NaN
  forget_copies(threads);
  for (long barriers = 0;; ++barriers) {
    unsigned done = 0;
    const unsigned warps = (threads + WARP - 1) / WARP;
    for (unsigned turn = 0; turn < warps; ++turn) {
      const unsigned first = WARP * (backwards ? warps - 1 - turn : turn);
      const unsigned lanes = threads - first < WARP ? threads - first : WARP;
      memset(offered, 0xff, sizeof offered);
      for (unsigned waiting = WARP, shuffling = 0; waiting || shuffling;) {
        waiting = shuffling = 0;
        for (unsigned lane = 0; lane < lanes; ++lane) {
          current = first + (backwards ? lanes - 1 - lane : lane);
          threadIdx = {current % block.x, current / block.x % block.y, current / block.x / block.y};
          switch_places(scheduler, fibers[current].place);
          done += fibers[current].state == DONE;
          waiting += fibers[current].state == IN_WARP_INSTRUCTION;
          shuffling += fibers[current].state == IN_SHUFFLE;
        }
        if (waiting % WARP || shuffling % lanes) return -1;
        memcpy(exchanged, offered, sizeof offered);
        count_copy_conflicts();
        if (waiting) warp_instruction();
      }
    }
    voted = votes, votes = 0;
    if (done) return done == threads ? barriers : -1;
  }
}

// The same for every block, or -1 as soon as one fails or differs from the last.
static long run_grid(dim3 grid, dim3 block, bool backwards) {
  long barriers = -1;
  const size_t blocks = (size_t)grid.x * grid.y * grid.z;
  for (size_t turn = 0; turn < blocks; ++turn) {
    const size_t at = backwards ? blocks - 1 - turn : turn;
    blockIdx = {unsigned(at % grid.x), unsigned(at / grid.x % grid.y), unsigned(at / grid.x / grid.y)};
    const long passed = run_block(block, backwards);
    if (passed < 0 || (barriers >= 0 && passed != barriers)) return -1;
    barriers = passed;
  }
  return barriers;
}
}  // namespace emulator

static void __syncthreads() { emulator::pause(emulator::AT_BARRIER); }
static unsigned __activemask() { return ~0u; }
static void __threadfence() {}
static size_t __cvta_generic_to_shared(void* pointer) { return (char*)pointer - (char*)emulator::shared; }
template <class T> static T __ldcg(const T* pointer) { return *pointer; }
template <class T> static void __stcg(T* pointer, T value) { *pointer = value; }
static long long clock64() { static long long cycles; return cycles += 1 << 20; }

static int __syncthreads_or(int vote) {
  emulator::votes |= vote;
  __syncthreads();
  return emulator::voted;
}

static unsigned atomicInc(unsigned* counter, unsigned most) {
  const unsigned old = *counter;
  *counter = old >= most ? 0 : old + 1;
  return old;
}

template <class Word> static Word __dp4a(Word x, Word y, Word sum) {
  // Shifting back down extends the sign of a signed word.
  for (int up = 0; up < 32; up += 8) sum += (Word(x << up) >> 24) * (Word(y << up) >> 24);
  return sum;
}

template <class T> static T __shfl_down_sync(unsigned, T value, unsigned gap, unsigned width) {
  const unsigned lane = emulator::current % emulator::WARP;
  return emulator::shuffle(value, lane + gap, lane % width + gap < width);
}

template <class T> static T __shfl_sync(unsigned, T value, unsigned source, unsigned width = 32) {
  const unsigned lane = emulator::current % emulator::WARP;
  return emulator::shuffle(value, lane / width * width + source % width, true);
}

template <class T> static T __shfl_xor_sync(unsigned, T value, unsigned bits) {
  return emulator::shuffle(value, emulator::current % emulator::WARP ^ bits, true);
}

extern "C" long launch(int number, dim3* sizes, size_t shared_bytes, emulator::Argument* arguments,
                       int backwards) {
  emulator::kernel_number = number;
  emulator::shared_bytes = shared_bytes;
  const dim3 grid = sizes[0], block = sizes[1];
  const unsigned threads = block.x * block.y * block.z;
  char* stacks = (char*)malloc((size_t)threads * emulator::STACK_BYTES);
  emulator::arguments = arguments;
  for (emulator::current = 0; emulator::current < threads; ++emulator::current)
    emulator::start_fiber(stacks + (size_t)emulator::current * emulator::STACK_BYTES);
  const long barriers = emulator::run_grid(grid, block, backwards);
  free(stacks);
  return barriers;
}
