// Decodes with the library of `cache_library`, from several threads, and then makes wrong calls.
#include <sched.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include "autosched_model.h"

namespace {

using Tensors = std::vector<autosched_tensor>;
const int64_t kWidth = 256;
std::vector<float> twos(4096 * kWidth, 2);

// Returns the sum of the last step's `scaled`.
double decode(autosched_model* model, int steps) {
  const int64_t empty[] = {0, kWidth};
  autosched_tensor cache = {"cache", "float32", 2, empty, nullptr};
  double sum = 0;
  for (int step = 0; step < steps; step++) {
    const int64_t length = step ? 1 : 3;
    const int64_t mask[] = {cache.shape[0] + length, 1};
    const int64_t added[] = {length, kWidth}, shift[] = {length, 1};
    Tensors inputs = {{"shift", "float32", 2, shift, twos.data()},
                      {"new", "float32", 2, added, twos.data() + 1},
                      {"mask", "float32", 2, mask, twos.data()},
                      cache};
    autosched_tensor outputs[2] = {};
    outputs[0].name = "scaled";
    outputs[1].name = "present";
    if (autosched_run(model, inputs.data(), 4, outputs, 2)) std::abort();
    sum = 0;
    for (int i = 0; i < outputs[0].shape[0] * kWidth; i++) sum += ((float*)outputs[0].data)[i];
    autosched_free(&outputs[0]);
    if (step) autosched_free(&cache);
    cache = outputs[1];
    cache.name = "cache";
  }
  autosched_free(&cache);
  return sum;
}

template <typename Change>
void call_changed(autosched_model* model, Change change, const char* output_name = "scaled") {
  const int64_t mask[] = {3, 1}, cache[] = {1, kWidth}, added[] = {2, kWidth}, shift[] = {2, 1};
  Tensors inputs = {{"mask", "float32", 2, mask, twos.data()},
                    {"cache", "float32", 2, cache, twos.data()},
                    {"new", "float32", 2, added, twos.data()},
                    {"shift", "float32", 2, shift, twos.data()}};
  change(inputs);
  autosched_tensor output = {};
  output.name = output_name;
  int status = autosched_run(model, inputs.data(), (int)inputs.size(), &output, 1);
  std::printf("%d %s\n", status, status ? autosched_last_error() : "ran");
  autosched_free(&output);
}

}  // namespace

int main() {
  cpu_set_t before, after;
  sched_getaffinity(0, sizeof before, &before);
  autosched_model* model = autosched_open(&autosched_model_description, nullptr);
  if (!model) return std::puts(autosched_last_error()), 1;
  double sums[8];
  std::vector<std::thread> threads;
  for (int i = 0; i < 8; i++) threads.emplace_back([&, i] { sums[i] = decode(model, 5 + i); });
  for (std::thread& thread : threads) thread.join();
  for (double sum : sums) std::printf("%.0f ", sum);
  std::printf("\n");

  const int64_t nine[] = {9, kWidth}, narrow[] = {2, 5}, one[] = {1, 1};
  call_changed(model, [&](Tensors& in) { in[2].shape = nine; });
  call_changed(model, [&](Tensors& in) { in[2].shape = narrow; });
  call_changed(model, [&](Tensors& in) { in[3].shape = one; });
  call_changed(model, [&](Tensors& in) { in[0].shape = one; });
  call_changed(model, [](Tensors& in) { in[0].dtype = "int64"; });
  call_changed(model, [](Tensors& in) { in[0].rank = 1; });
  call_changed(model, [](Tensors& in) { in[0].data = nullptr; });
  call_changed(model, [](Tensors& in) { in[0].name = "other"; });
  call_changed(model, [](Tensors& in) { in.push_back(in[0]); });
  call_changed(model, [](Tensors& in) { in.pop_back(); });
  call_changed(model, [](Tensors&) {}, "other");
  call_changed(model, [](Tensors&) {});
  autosched_close(model);
  sched_getaffinity(0, sizeof after, &after);
  return !CPU_EQUAL(&before, &after);
}
