// Passes one cache line back and forth between two cores.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

static _Alignas(128) atomic_long passed;
static long wanted;

static void* take_turns(void* first) {
  for (long turn = (long)first; turn < wanted; turn += 2) {
    while (passed != turn) {
    }
    passed = turn + 1;
  }
  return NULL;
}

static pthread_t start_on(int cpu, long first) {
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  CPU_SET(cpu, &cpus);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setaffinity_np(&attributes, sizeof cpus, &cpus);
  pthread_t thread;
  pthread_create(&thread, &attributes, take_turns, (void*)first);
  pthread_attr_destroy(&attributes);
  return thread;
}

void hand_over(int times, int one_cpu, int other_cpu) {
  passed = 0;
  wanted = times;
  pthread_t one = start_on(one_cpu, 0);
  pthread_t other = start_on(other_cpu, 1);
  pthread_join(one, NULL);
  pthread_join(other, NULL);
}
