/* Holds the types with which autosched_model.h describes a model. */
#ifndef AUTOSCHED_DESCRIPTION_H
#define AUTOSCHED_DESCRIPTION_H

#include "autosched.h"

typedef struct {
  const char* name;
  int64_t low, high;
} autosched_dimension;

/* A factor times some dimensions, each given by its place in the model's list. */
typedef struct {
  int64_t factor;
  int degree;
  const int* dimensions;
} autosched_term;

/* The size of an input's axis is the sum of its terms. */
typedef struct {
  const char* text;
  int term_count;
  const autosched_term* terms;
} autosched_axis;

typedef struct {
  const char* name;
  const char* dtype;
  size_t item_bytes;
  int rank;
  const autosched_axis* axes;
  const int64_t* small_shape; /* Together, those of all inputs make a valid call. */
} autosched_input;

typedef struct {
  const char* name;
  const char* dtype;
} autosched_output;

struct autosched_description {
  int input_count;
  const autosched_input* inputs;
  int output_count;
  const autosched_output* outputs;
  int dimension_count;
  const autosched_dimension* dimensions;
  int threads;
  const char* built_for;
  const char* const* cpu_flags; /* By Linux's names, up to a NULL. */
  const char* const* runtimes;  /* TVM's libraries to load, up to a NULL. */
  int is_planned;               /* Whether each block of memory has one size in every call. */
  long checked_from, checked_to;
  uint32_t checksum; /* The Adler-32 of the library between those offsets. */
};

#endif
