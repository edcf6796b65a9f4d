/* What we ask of torch. Its stable C functions are bound by address, so we need no header. */
#pragma once

#include <stdbool.h>

#include "values.h"

typedef struct _object PyObject;

PyObject *bind_torch(PyObject *module, PyObject *args);

/* True only if `tensor` is dense on the CPU and its storage holds every value. Never raises. */
bool view_tensor(PyObject *tensor, Values *values);

/* The same, also on CUDA, where the host must not read `values`. The CPU is device -1. */
bool locate_tensor(PyObject *tensor, Values *values, long *device);

/* The next three return -1 with an exception set if they fail. */
int requires_grad(PyObject *tensor);

/* As `hook_gradient` in torch_internals. Returns 0, and does nothing, for a leaf, a view, or a
 * tensor with hooks of the user's. */
int hook_gradient(PyObject *tensor, PyObject *hooks);

/* Identifies the run of the autograd node whose hooks are being called. Returns 0 if it cannot. */
typedef struct {
    int64_t backward;
    uint64_t node;
} NodeRun;
int running_node(NodeRun *run);

typedef void Task(int64_t begin, int64_t end, void *context);
int64_t usable_threads(int64_t wanted);
void run_in_parallel(int64_t shares, Task *task, void *context);
