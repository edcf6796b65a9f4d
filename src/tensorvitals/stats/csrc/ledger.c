#include "ledger.h"

#include <structmember.h>
#include <time.h>

#include "torch_abi.h"

/* Below this, reading a gradient again is quicker than finding out that it has been read. */
#define MIN_SHARED_BYTES (128 * 1024)

typedef struct {
    Moments moments;
    int32_t series;
} Entry;

/* Every method holds the GIL from its first write to its last, so threads may share a ledger. */
typedef struct {
    PyObject_HEAD
    Entry *entries;    /* in the order in which the step first met each series */
    int32_t *position; /* by series; stale unless that entry names the series back */
    int64_t used, capacity, step;
    double seconds;
    long long calls;
    char gradients_may_change;
    struct {
        NodeRun run;
        Values values;
        Moments moments;
    } last_gradient;
} Ledger;

static bool reserve(Ledger *self, int64_t series)
{
    if (series < self->capacity) return true;
    if (series > INT32_MAX / 2) return PyErr_NoMemory();
    int64_t capacity = 2 * series + 64;
    Entry *entries = realloc(self->entries, (size_t)capacity * sizeof *entries);
    if (entries) self->entries = entries;
    int32_t *position = realloc(self->position, (size_t)capacity * sizeof *position);
    if (position) self->position = position;
    if (!entries || !position) return PyErr_NoMemory();
    memset(position + self->capacity, 0, (size_t)(capacity - self->capacity) * sizeof *position);
    self->capacity = capacity;
    return true;
}

static bool enter(Ledger *self, int64_t series, const Moments *moments)
{
    if (series < 0 || !moments->calls) return true;
    if (!reserve(self, series)) return false;
    int32_t at = self->position[series];
    if (at < self->used && self->entries[at].series == series) {
        join_calls(&self->entries[at].moments, moments);
    } else {
        self->position[series] = (int32_t)self->used;
        self->entries[self->used++] = (Entry){*moments, (int32_t)series};
    }
    return true;
}

static PyObject *ledger_add(Ledger *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 3) return PyErr_Format(PyExc_TypeError, "add takes series, tensor, scale");
    int64_t series = PyLong_AsLongLong(args[0]);
    double scale = PyFloat_AsDouble(args[2]);
    if (PyErr_Occurred()) return NULL;
    Values values;
    if (!view_tensor(args[1], &values)) return PyLong_FromLong(-1);
    Moments moments = measure(values);
    if (scale != 1) divide_moments(&moments, scale);
    return enter(self, series, &moments) ? PyLong_FromLongLong(moments.flags) : NULL;
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* These two return 1 if the tensor was added, 0 if it is left to the caller, and -1 on an error. */
static int add_output(Ledger *self, PyObject *shortcut, PyObject *tensor)
{
    int64_t series = PyLong_AsLongLong(PyTuple_GetItem(shortcut, 0));
    PyObject *hooks = PyTuple_GetItem(shortcut, 1), *follow = PyTuple_GetItem(shortcut, 2);
    if (PyErr_Occurred()) return -1;
    Values values;
    if (!view_tensor(tensor, &values)) return 0;
    Moments moments = measure(values);
    int has_gradient = requires_grad(tensor);
    if (has_gradient < 0) return -1;
    if (moments.flags || (has_gradient && hooks == Py_None)) return 0;
    if (!enter(self, series, &moments)) return -1;
    int status = has_gradient ? hook_gradient(tensor, hooks) : 1;
    if (status) return status;
    PyObject *result = PyObject_CallFunctionObjArgs(follow, tensor, NULL);
    Py_XDECREF(result);
    return result ? 1 : -1;
}

static int add_gradient(Ledger *self, int64_t series, PyObject *tensor, double scale)
{
    Values values;
    if (!view_tensor(tensor, &values)) return 0;
    /* A module that returns its child's output gets the same gradient, from the same node. */
    NodeRun run = {0};
    bool is_large = values.count * ITEM_SIZE[values.dtype] >= MIN_SHARED_BYTES;
    int has_node = is_large && !self->gradients_may_change ? running_node(&run) : 0;
    if (has_node < 0) return -1;
    __auto_type last = &self->last_gradient;
    bool is_known = has_node && run.backward == last->run.backward && run.node == last->run.node &&
                    values.data == last->values.data && values.count == last->values.count &&
                    values.dtype == last->values.dtype;
    Moments moments = is_known ? last->moments : measure(values);
    if (has_node) last->run = run, last->values = values, last->moments = moments;
    if (moments.flags) return 0;
    if (scale != 1) divide_moments(&moments, scale);
    return enter(self, series, &moments) ? 1 : -1;
}

static PyObject *timed_result(Ledger *self, double started, int status)
{
    self->seconds += now() - started;
    self->calls += status > 0;
    return status < 0 ? NULL : PyBool_FromLong(status);
}

static PyObject *ledger_add_output(Ledger *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 2 || !PyTuple_Check(args[0]) || PyTuple_Size(args[0]) != 3)
        return PyErr_Format(PyExc_TypeError, "add_output takes a shortcut and a tensor");
    double started = now();
    return timed_result(self, started, add_output(self, args[0], args[1]));
}

static PyObject *ledger_add_gradient(Ledger *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 3) return PyErr_Format(PyExc_TypeError, "add_gradient takes series, tensor, scale");
    double started = now();
    int64_t series = PyLong_AsLongLong(args[0]);
    double scale = PyFloat_AsDouble(args[2]);
    if (PyErr_Occurred()) return NULL;
    return timed_result(self, started, add_gradient(self, series, args[1], scale));
}

static PyObject *ledger_merge(Ledger *self, PyObject *args)
{
    PyObject *series, *packed;
    if (!PyArg_ParseTuple(args, "O!Y", &PyList_Type, &series, &packed)) return NULL;
    if (PyByteArray_Size(packed) != PyList_Size(series) * (Py_ssize_t)sizeof(Moments))
        return PyErr_Format(PyExc_ValueError, "merge takes one record for each series");
    for (Py_ssize_t i = 0; i < PyList_Size(series); i++) {
        int64_t index = PyLong_AsLongLong(PyList_GetItem(series, i));
        if (index == -1 && PyErr_Occurred()) return NULL;
        Moments moments = LOAD(Moments, PyByteArray_AsString(packed) + i * sizeof moments);
        if (!enter(self, index, &moments)) return NULL;
    }
    Py_RETURN_NONE;
}

static Row row_of(const Entry *entry, int64_t step)
{
    const Moments *m = &entry->moments;
    int32_t calls = m->calls > INT32_MAX ? INT32_MAX : (int32_t)m->calls;
    Row row = {step, entry->series, calls, m->count, m->zeros, m->nans, m->infs,
               NAN,  NAN,           NAN,   NAN,      NAN,      NAN,     m->fingerprint};
    double finite = (double)finite_count(m);
    if (finite > 0) {
        row.min = m->min;
        row.max = m->max;
        row.mean = m->mean;
        row.std = sqrt(m->m2 / finite);
        row.rms = sqrt(m->m2 / finite + m->mean * m->mean);
        row.abs_mean = m->abs_sum / finite;
    }
    return row;
}

static PyObject *ledger_rows(Ledger *self, PyObject *Py_UNUSED(args))
{
    PyObject *rows = PyBytes_FromStringAndSize(NULL, self->used * (Py_ssize_t)sizeof(Row));
    if (!rows) return NULL;
    char *out = PyBytes_AsString(rows);
    for (int64_t i = 0; i < self->used; i++) {
        Row row = row_of(&self->entries[i], self->step);
        memcpy(out + i * sizeof row, &row, sizeof row);
    }
    return rows;
}

static PyObject *ledger_turn(Ledger *self, PyObject *number)
{
    int64_t step = PyLong_AsLongLong(number);
    if (step == -1 && PyErr_Occurred()) return NULL;
    PyObject *rows = ledger_rows(self, NULL);
    self->used = 0;
    self->step = step;
    return rows;
}

static void ledger_dealloc(Ledger *self)
{
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    free(self->entries);
    free(self->position);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {
    {"add", (PyCFunction)(void (*)(void))ledger_add, METH_FASTCALL, NULL},
    {"add_output", (PyCFunction)(void (*)(void))ledger_add_output, METH_FASTCALL, NULL},
    {"add_gradient", (PyCFunction)(void (*)(void))ledger_add_gradient, METH_FASTCALL, NULL},
    {"merge", (PyCFunction)(void (*)(void))ledger_merge, METH_VARARGS, NULL},
    {"rows", (PyCFunction)(void (*)(void))ledger_rows, METH_NOARGS, NULL},
    {"turn", (PyCFunction)(void (*)(void))ledger_turn, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyMemberDef members[] = {
    {"seconds", T_DOUBLE, offsetof(Ledger, seconds), READONLY, NULL},
    {"calls", T_LONGLONG, offsetof(Ledger, calls), READONLY, NULL},
    {"gradients_may_change", T_BOOL, offsetof(Ledger, gradients_may_change), 0, NULL},
    {NULL, 0, 0, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_members, members},
    {Py_tp_new, PyType_GenericNew},
    {Py_tp_dealloc, ledger_dealloc},
    {Py_tp_methods, methods},
    {0, NULL},
};

PyType_Spec ledger_spec = {
    "tensorvitals.stats._kernel.Ledger", sizeof(Ledger), 0, Py_TPFLAGS_DEFAULT, slots,
};
