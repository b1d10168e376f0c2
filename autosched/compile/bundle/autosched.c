/* Implements autosched.h on TVM's runtime. The parts, in order: errors, calling TVM, the checks
 * before loading, the checks of a call, tensors, the model's thread, and the public functions. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <dlfcn.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

#include "autosched_description.h"

enum {
  ALIGNMENT = 64,
  ERROR_BYTES = 1024,
  MOST_SIZE_CHANGES = 32,
  POOLED_ALLOCATOR = 2,
  ONE_CORE_EACH = -2,
  ANY_OF_THE_CORES = -3,
};

/* A call for the model's thread to make. One with no function ends that thread. */
typedef struct {
  TVMFFIObjectHandle function;
  TVMFFIAny* arguments;
  int count;
  TVMFFIAny result;
  int status;
  char error[ERROR_BYTES];
} request;

struct autosched_model {
  const autosched_description* description;
  TVMFFIAny machine, main;
  pthread_mutex_t turn; /* It guards all below. */
  int has_thread;
  pthread_t thread;
  sem_t asked, answered;
  request request;
  size_t last_elements;
  int size_changes;
};

/* Errors */

static _Thread_local char last_error[ERROR_BYTES];

__attribute__((format(printf, 1, 2))) static int fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(last_error, sizeof last_error, format, values);
  va_end(values);
  return -1;
}

/* Returns the fields of one of TVM's objects, which follow its header. */
static const void* fields_of(const void* object) { return (const TVMFFIObject*)object + 1; }

static int fail_as_tvm(void) {
  TVMFFIObjectHandle error = NULL;
  TVMFFIErrorMoveFromRaised(&error);
  if (!error) return fail("TVM failed, and gave no reason");
  const TVMFFIErrorCell* cell = fields_of(error);
  fail("%.*s", (int)cell->message.size, cell->message.data);
  TVMFFIObjectDecRef(error);
  return -1;
}

/* Calling TVM */

static TVMFFIAny integer(int64_t value) {
  return (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = value};
}

static TVMFFIAny text(const char* value) {
  return (TVMFFIAny){.type_index = kTVMFFIRawStr, .v_c_str = value};
}

static void release(TVMFFIAny* value) {
  if (value->type_index >= kTVMFFIStaticObjectBegin) TVMFFIObjectDecRef(value->v_obj);
  *value = (TVMFFIAny){0};
}

/* `result` must be empty. If it is NULL, the result is dropped. */
static int call(TVMFFIObjectHandle function, TVMFFIAny* arguments, int count, TVMFFIAny* result) {
  TVMFFIAny dropped = {0};
  if (TVMFFIFunctionCall(function, arguments, count, result ? result : &dropped)) {
    return fail_as_tvm();
  }
  release(&dropped);
  return 0;
}

static int call_global(const char* name, TVMFFIAny* arguments, int count, TVMFFIAny* result) {
  TVMFFIObjectHandle function = NULL;
  if (TVMFFIFunctionGetGlobal(&(TVMFFIByteArray){name, strlen(name)}, &function)) {
    return fail_as_tvm();
  }
  if (!function) return fail("TVM's runtime lacks %s; use the libraries of this bundle", name);
  int status = call(function, arguments, count, result);
  TVMFFIObjectDecRef(function);
  return status;
}

static int find_method(TVMFFIAny module, const char* name, TVMFFIAny* method) {
  TVMFFIAny arguments[] = {module, text(name), {.type_index = kTVMFFIBool}};
  if (call_global("ffi.ModuleGetFunction", arguments, 3, method)) return -1;
  return method->type_index == kTVMFFIFunction ? 0 : fail("the library has no function %s", name);
}

static int call_method(TVMFFIAny module, const char* name, TVMFFIAny* arguments, int count,
                       TVMFFIAny* result) {
  TVMFFIAny method = {0};
  int status = find_method(module, name, &method) || call(method.v_obj, arguments, count, result);
  release(&method);
  return -status;
}

/* The checks before loading */

static int has_word(const char* line, const char* word) {
  size_t length = strlen(word);
  for (const char* at = strstr(line, word); at; at = strstr(at + 1, word)) {
    if (at > line && at[-1] == ' ' && strchr(" \n", at[length])) return 1;
  }
  return 0;
}

static int check_cpu(const autosched_description* description) {
  FILE* file = fopen("/proc/cpuinfo", "re");
  if (!file) return fail("cannot read /proc/cpuinfo to check the CPU: %s", strerror(errno));
  char* line = NULL;
  size_t room = 0;
  int found = 0;
  while (!found && getline(&line, &room, file) > 0) {
    found = !strncmp(line, "flags", 5) || !strncmp(line, "Features", 8);
  }
  fclose(file);
  const char* const* flag = description->cpu_flags;
  while (*flag && found && has_word(line, *flag)) flag++;
  free(line);
  if (!*flag) return 0;
  return fail("the model was built for %s, and this CPU lacks %s; compile it for this machine",
              description->built_for, *flag);
}

static int check_file(const autosched_description* description, FILE* file, const char* path) {
  enum { MODULUS = 65521, MOST_BEFORE_OVERFLOW = 5552 };
  unsigned char chunk[MOST_BEFORE_OVERFLOW];
  uint32_t low = 1, high = 0;
  size_t left = (size_t)(description->checked_to - description->checked_from), count;
  fseek(file, description->checked_from, SEEK_SET);
  while ((count = fread(chunk, 1, left < sizeof chunk ? left : sizeof chunk, file))) {
    for (size_t i = 0; i < count; i++) {
      low += chunk[i];
      high += low;
    }
    low %= MODULUS;
    high %= MODULUS;
    left -= count;
  }
  if (!left && (high << 16 | low) == description->checksum) return 0;
  return fail("%s is damaged, or is not the library that autosched_model.h describes; "
              "copy the whole bundle again, and rebuild this program", path);
}

/* Writes the path of a file beside libtvm_ffi.so, which the program is linked with. */
static int bundled(const char* name, char path[PATH_MAX]) {
  char folder[PATH_MAX];
  void* library = dlopen("libtvm_ffi.so", RTLD_LAZY | RTLD_NOLOAD);
  int is_found = library && !dlinfo(library, RTLD_DI_ORIGIN, folder);
  if (library) dlclose(library);
  if (is_found && snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX) return 0;
  return fail("cannot find the folder of libtvm_ffi.so, where %s should be", name);
}

static int load_runtimes(const autosched_description* description) {
  char path[PATH_MAX];
  for (const char* const* name = description->runtimes; *name; name++) {
    if (bundled(*name, path)) return -1;
    if (!dlopen(path, RTLD_NOW | RTLD_GLOBAL)) return fail("cannot load TVM: %s", dlerror());
  }
  return 0;
}

static int load_library(const autosched_description* description, const char* path,
                        TVMFFIAny* library) {
  char resolved[PATH_MAX]; /* The loader would search for a name that has no slash. */
  FILE* file = realpath(path, resolved) ? fopen(resolved, "rbe") : NULL;
  if (!file) return fail("cannot read the library %s: %s", path, strerror(errno));
  int status = check_file(description, file, path);
  fclose(file);
  if (status || load_runtimes(description)) return -1;
  TVMFFIAny arguments[] = {text(resolved), text("so")};
  return call_global("ffi.Module.load_from_file.so", arguments, 2, library);
}

/* The checks of a call */

static const autosched_tensor* named(const char* name, const autosched_tensor* tensors, int count) {
  for (int i = 0; i < count; i++) {
    if (!strcmp(tensors[i].name, name)) return &tensors[i];
  }
  return NULL;
}

static int output_number(const autosched_description* description, const char* name) {
  for (int i = 0; name && i < description->output_count; i++) {
    if (!strcmp(description->outputs[i].name, name)) return i;
  }
  return fail("the model has no output '%s'; autosched_model.h lists them", name ? name : "");
}

/* Finds each of the model's inputs among those given, with the right dtype and rank. */
static int order_inputs(const autosched_description* description, const autosched_tensor* given,
                        int count, const autosched_tensor** ordered) {
  for (int i = 0; i < count; i++) {
    const char* name = given[i].name;
    int is_known = 0;
    for (int j = 0; name && j < description->input_count; j++) {
      is_known |= !strcmp(description->inputs[j].name, name);
    }
    if (!is_known) {
      return fail("the model has no input '%s'; autosched_model.h lists them", name ? name : "");
    }
    if (named(name, given, i)) return fail("the input '%s' is given twice", name);
  }
  for (int i = 0; i < description->input_count; i++) {
    const autosched_input* wanted = &description->inputs[i];
    const autosched_tensor* input = ordered[i] = named(wanted->name, given, count);
    if (!input) return fail("the input '%s' is missing", wanted->name);
    if (!input->dtype || strcmp(input->dtype, wanted->dtype)) {
      return fail("the input '%s' is %s, and the model takes %s", wanted->name,
                  input->dtype ? input->dtype : "of no dtype", wanted->dtype);
    }
    if (input->rank != wanted->rank) {
      return fail("the input '%s' has %d axes, and the model takes %d", wanted->name, input->rank,
                  wanted->rank);
    }
    if (input->rank && !input->shape) return fail("the input '%s' has no shape", wanted->name);
  }
  return 0;
}

/* Returns the place of the dimension that an axis is, or -1 if it is anything else. */
static int dimension_of(const autosched_axis* axis) {
  int is_bare = axis->term_count == 1 && axis->terms->factor == 1 && axis->terms->degree == 1;
  return is_bare ? axis->terms->dimensions[0] : -1;
}

static int64_t size_of(const autosched_axis* axis, const int64_t* sizes) {
  int64_t sum = 0;
  for (int i = 0; i < axis->term_count; i++) {
    int64_t product = axis->terms[i].factor;
    for (int j = 0; j < axis->terms[i].degree; j++) product *= sizes[axis->terms[i].dimensions[j]];
    sum += product;
  }
  return sum;
}

/* Takes the size of each dimension from the first input that has it. */
static int read_sizes(const autosched_description* description, const autosched_tensor** inputs,
                      int64_t* sizes) {
  for (int i = 0; i < description->dimension_count; i++) sizes[i] = -1;
  for (int i = 0; i < description->input_count; i++) {
    for (int axis = 0; axis < inputs[i]->rank; axis++) {
      int number = dimension_of(&description->inputs[i].axes[axis]);
      if (number < 0 || sizes[number] >= 0) continue;
      const autosched_dimension* dimension = &description->dimensions[number];
      int64_t size = sizes[number] = inputs[i]->shape[axis];
      if (size < dimension->low || size > dimension->high) {
        return fail("'%s' is %" PRId64 " in the input '%s', and the library serves %" PRId64
                    "..%" PRId64, dimension->name, size, inputs[i]->name, dimension->low,
                    dimension->high);
      }
    }
  }
  return 0;
}

static int check_shapes(const autosched_description* description, const autosched_tensor** inputs) {
  int64_t sizes[description->dimension_count + 1];
  if (read_sizes(description, inputs, sizes)) return -1;
  for (int i = 0; i < description->input_count; i++) {
    for (int axis = 0; axis < inputs[i]->rank; axis++) {
      const autosched_axis* wanted = &description->inputs[i].axes[axis];
      int64_t right = size_of(wanted, sizes);
      if (inputs[i]->shape[axis] != right) {
        return fail("axis %d of the input '%s' is %" PRId64 ", and must be %" PRId64 "%s%s", axis,
                    inputs[i]->name, inputs[i]->shape[axis], right,
                    wanted->text ? " to agree with the other sizes on " : "",
                    wanted->text ? wanted->text : "");
      }
    }
  }
  return 0;
}

/* Tensors */

static size_t rounded_up(size_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

static size_t elements_of(int rank, const int64_t* shape) {
  size_t count = 1;
  for (int i = 0; i < rank; i++) count *= (size_t)shape[i];
  return count;
}

static void free_managed(DLManagedTensor* managed) {
  free(managed->manager_ctx);
  free(managed);
}

/* Wraps an input for TVM, or a copy of it if kernels cannot read it where it lies. */
static int to_tvm(const autosched_tensor* input, size_t item_bytes, TVMFFIAny* tensor) {
  size_t bytes = elements_of(input->rank, input->shape) * item_bytes;
  if (bytes && !input->data) return fail("the input '%s' has no data", input->name);
  DLDataType dtype;
  if (TVMFFIDataTypeFromString(&(TVMFFIByteArray){input->dtype, strlen(input->dtype)}, &dtype)) {
    return fail_as_tvm();
  }
  int needs_copy = !bytes || (uintptr_t)input->data % ALIGNMENT;
  void* copy = needs_copy ? aligned_alloc(ALIGNMENT, rounded_up(bytes + 1)) : NULL;
  DLManagedTensor* managed = malloc(sizeof *managed);
  if (!managed || (needs_copy && !copy)) {
    free(managed);
    free(copy);
    return fail("no memory is left for the input '%s'", input->name);
  }
  if (copy && bytes) memcpy(copy, input->data, bytes);
  *managed = (DLManagedTensor){
      .dl_tensor = {.data = copy ? copy : input->data, .device = {kDLCPU, 0}, .ndim = input->rank,
                    .dtype = dtype, .shape = (int64_t*)input->shape},
      .manager_ctx = copy,
      .deleter = free_managed,
  };
  if (TVMFFITensorFromDLPack(managed, 0, 0, &tensor->v_ptr)) {
    free_managed(managed);
    return fail_as_tvm();
  }
  tensor->type_index = kTVMFFITensor;
  return 0;
}

/* Copies an output into one block, with its shape after its data. */
static int fill(autosched_tensor* output, int rank, const int64_t* shape, const void* data,
                size_t item_bytes) {
  size_t bytes = elements_of(rank, shape) * item_bytes;
  size_t shape_bytes = (size_t)rank * sizeof *shape;
  char* block = aligned_alloc(ALIGNMENT, rounded_up(bytes) + rounded_up(shape_bytes + 1));
  if (!block) return fail("no memory is left for the output '%s'", output->name);
  if (bytes) memcpy(block, data, bytes);
  if (rank) memcpy(block + rounded_up(bytes), shape, shape_bytes);
  output->rank = rank;
  output->shape = (const int64_t*)(block + rounded_up(bytes));
  output->data = block;
  return 0;
}

static int from_tvm(const TVMFFIAny* value, autosched_tensor* output) {
  if (value->type_index == kTVMFFITensor) {
    const DLTensor* tensor = fields_of(value->v_obj);
    const char* data = (const char*)tensor->data + tensor->byte_offset;
    return fill(output, tensor->ndim, tensor->shape, data, (tensor->dtype.bits + 7u) / 8);
  }
  if (value->type_index == kTVMFFIShape) {
    const TVMFFIShapeCell* shape = fields_of(value->v_obj);
    return fill(output, 1, &(int64_t){(int64_t)shape->size}, shape->data, sizeof(int64_t));
  }
  if (value->type_index == kTVMFFIInt) {
    return fill(output, 0, NULL, &value->v_int64, sizeof(int64_t));
  }
  return fail("the output '%s' is no tensor", output->name);
}

/* Lists the values in nested tuples, and returns the end of that list. */
static const TVMFFIAny** flatten(const TVMFFIAny* value, const TVMFFIAny** end) {
  if (value->type_index != kTVMFFIArray) {
    *end = value;
    return end + 1;
  }
  const TVMFFISeqCell* tuple = fields_of(value->v_obj);
  for (int64_t i = 0; i < tuple->size; i++) end = flatten((const TVMFFIAny*)tuple->data + i, end);
  return end;
}

static int take_outputs(const autosched_description* description, const TVMFFIAny* result,
                        autosched_tensor* outputs, int count) {
  const TVMFFIAny* values[description->output_count + 1];
  flatten(result, values);
  for (int i = 0; i < count; i++) {
    int number = output_number(description, outputs[i].name);
    outputs[i].dtype = description->outputs[number].dtype;
    if (from_tvm(values[number], &outputs[i])) {
      while (i--) autosched_free(&outputs[i]);
      return -1;
    }
  }
  return 0;
}

/* The model's thread. TVM starts spinning workers for each thread that calls it, and rebinds that
 * thread. So a model with several threads has one of its own to call TVM. */

static int configure_pool(int mode, int threads, TVMFFIAny* cpus, int count) {
  TVMFFIAny arguments[] = {integer(mode), integer(threads), {0}};
  int status = call_global("ffi.Array", cpus, count, &arguments[2]) ||
               call_global("runtime.config_threadpool", arguments, 3, NULL);
  release(&arguments[2]);
  return -status;
}

static int start_pool(int threads) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) {
    return fail("cannot list this process's CPUs: %s", strerror(errno));
  }
  int count = 0;
  char names[CPU_SETSIZE][12];
  TVMFFIAny cpus[CPU_SETSIZE];
  for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    snprintf(names[count], sizeof names[count], "%d", cpu);
    cpus[count] = text(names[count]);
    count++;
  }
  if (threads > count) threads = count;
  /* The first list of CPUs also decides how many workers TVM starts. */
  if (configure_pool(ONE_CORE_EACH, threads, cpus, threads)) return -1;
  if (threads < count) {
    /* With CPUs to spare, other processes would all pin their workers to the same first ones. */
    if (configure_pool(ANY_OF_THE_CORES, threads, cpus, count)) return -1;
  } else {
    CPU_ZERO(&allowed);
    CPU_SET(atoi(names[0]), &allowed);
  }
  sched_setaffinity(0, sizeof allowed, &allowed);
  return 0;
}

static void wait_for(sem_t* semaphore) {
  while (sem_wait(semaphore) && errno == EINTR) continue;
}

static void answer(autosched_model* model, int status) {
  model->request.status = status;
  if (status) strcpy(model->request.error, last_error);
  sem_post(&model->answered);
}

static int await_answer(autosched_model* model) {
  wait_for(&model->answered);
  return model->request.status ? fail("%s", model->request.error) : 0;
}

static void* serve(void* owner) {
  autosched_model* model = owner;
  request* asked = &model->request;
  answer(model, start_pool(model->description->threads));
  for (;;) {
    wait_for(&model->asked);
    if (!asked->function) return NULL;
    answer(model, call(asked->function, asked->arguments, asked->count, &asked->result));
  }
}

static int start_thread(autosched_model* model) {
  int error = pthread_create(&model->thread, NULL, serve, model);
  if (error) return fail("cannot start the model's thread: %s", strerror(error));
  model->has_thread = 1;
  return await_answer(model);
}

static int call_main(autosched_model* model, TVMFFIAny* arguments, TVMFFIAny* result) {
  int count = model->description->input_count;
  if (!model->has_thread) return call(model->main.v_obj, arguments, count, result);
  model->request = (request){.function = model->main.v_obj, .arguments = arguments, .count = count};
  sem_post(&model->asked);
  int status = await_answer(model);
  *result = model->request.result;
  return status;
}

/* Frees the idle blocks of TVM's pool now and then, since it keeps one of every size. */
static void limit_pool(autosched_model* model, const autosched_tensor* inputs,
                       const autosched_tensor* outputs, int output_count) {
  size_t elements = 0;
  for (int i = 0; i < model->description->input_count; i++) {
    elements += elements_of(inputs[i].rank, inputs[i].shape);
  }
  for (int i = 0; i < output_count; i++) elements += elements_of(outputs[i].rank, outputs[i].shape);
  model->size_changes += elements != model->last_elements;
  model->last_elements = elements;
  if (model->size_changes >= MOST_SIZE_CHANGES) {
    model->size_changes = 0;
    call_global("vm.builtin.memory_manager.clear", NULL, 0, NULL);
  }
}

/* The public functions */

autosched_model* autosched_open(const autosched_description* description, const char* path) {
  char beside[PATH_MAX];
  if (check_cpu(description) || (!path && bundled("model.so", beside))) return NULL;
  autosched_model* model = calloc(1, sizeof *model);
  if (!model) {
    fail("no memory is left for the model");
    return NULL;
  }
  model->description = description;
  pthread_mutex_init(&model->turn, NULL);
  sem_init(&model->asked, 0, 0);
  sem_init(&model->answered, 0, 0);
  TVMFFIAny library = {0};
  TVMFFIAny device[] = {integer(kDLCPU), integer(0), integer(POOLED_ALLOCATOR)};
  int failed = load_library(description, path ? path : beside, &library) ||
               call_method(library, "vm_load_executable", NULL, 0, &model->machine) ||
               call_method(model->machine, "vm_initialization", device, 3, NULL) ||
               find_method(model->machine, "main", &model->main) ||
               (description->threads > 1 && start_thread(model));
  release(&library);
  if (!failed) return model;
  autosched_close(model);
  return NULL;
}

int autosched_run(autosched_model* model, const autosched_tensor* inputs, int input_count,
                  autosched_tensor* outputs, int output_count) {
  if (!model) return fail("the model is NULL; check the result of autosched_open");
  const autosched_description* description = model->description;
  for (int i = 0; i < output_count; i++) outputs[i] = (autosched_tensor){.name = outputs[i].name};
  for (int i = 0; i < output_count; i++) {
    if (output_number(description, outputs[i].name) < 0) return -1;
  }
  const autosched_tensor* ordered[description->input_count + 1];
  if (order_inputs(description, inputs, input_count, ordered)) return -1;
  if (check_shapes(description, ordered)) return -1;

  TVMFFIAny arguments[description->input_count + 1], result = {0};
  memset(arguments, 0, sizeof arguments);
  int failed = 0;
  for (int i = 0; i < input_count && !failed; i++) {
    failed = to_tvm(ordered[i], description->inputs[i].item_bytes, &arguments[i]);
  }
  pthread_mutex_lock(&model->turn);
  failed = failed || call_main(model, arguments, &result) ||
           take_outputs(description, &result, outputs, output_count);
  release(&result);
  if (!failed && !description->is_planned) limit_pool(model, inputs, outputs, output_count);
  pthread_mutex_unlock(&model->turn);
  for (int i = 0; i < input_count; i++) release(&arguments[i]);
  return -failed;
}

void autosched_free(autosched_tensor* output) {
  free(output->data);
  *output = (autosched_tensor){.name = output->name};
}

const char* autosched_last_error(void) { return last_error; }

void autosched_close(autosched_model* model) {
  if (!model) return;
  if (model->has_thread) {
    model->request.function = NULL;
    sem_post(&model->asked);
    pthread_join(model->thread, NULL);
  }
  release(&model->main);
  release(&model->machine);
  sem_destroy(&model->asked);
  sem_destroy(&model->answered);
  pthread_mutex_destroy(&model->turn);
  free(model);
}
