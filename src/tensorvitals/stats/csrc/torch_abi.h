/* What we ask of torch. Its stable C functions are bound by address, so we need no header. */
#pragma once

#include <stdbool.h>

#include "values.h"

typedef struct _object PyObject;

PyObject *bind_torch(PyObject *module, PyObject *args);

/* True only if `tensor` is dense on the CPU and its storage holds every value. Never raises. */
bool view_tensor(PyObject *tensor, Values *values);

typedef void Task(int64_t begin, int64_t end, void *context);
int64_t usable_threads(int64_t wanted);
void run_in_parallel(int64_t shares, Task *task, void *context);
