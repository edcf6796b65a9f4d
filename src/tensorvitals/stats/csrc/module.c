/* The extension's functions. _kernel.pyi says what each one does. */
#include "ledger.h"
#include "sample.h"
#include "torch_abi.h"

/* Moments for a list of tensors, and what the caller wants to know without unpacking them. */
typedef struct {
    PyObject *packed, *missed;
    int64_t flags;
    double squares;
} Batch;

static bool open_batch(Batch *batch, Py_ssize_t count)
{
    Py_ssize_t size = count * (Py_ssize_t)sizeof(Moments);
    *batch = (Batch){PyByteArray_FromStringAndSize(NULL, size), PyList_New(0), 0, 0};
    if (batch->packed && size) memset(PyByteArray_AsString(batch->packed), 0, (size_t)size);
    return batch->packed && batch->missed;
}

static void put(Batch *batch, Py_ssize_t index, Moments moments)
{
    batch->flags |= moments.flags;
    batch->squares += moments.m2 + moments.mean * moments.mean * (double)finite_count(&moments);
    memcpy(PyByteArray_AsString(batch->packed) + index * sizeof moments, &moments, sizeof moments);
}

static bool append_index(PyObject *list, Py_ssize_t index)
{
    PyObject *number = PyLong_FromSsize_t(index);
    bool done = number && !PyList_Append(list, number);
    Py_XDECREF(number);
    return done;
}

static PyObject *close_batch(Batch *batch, bool fine)
{
    PyObject *result = fine ? Py_BuildValue("OLdO", batch->packed, (long long)batch->flags,
                                            batch->squares, batch->missed)
                            : NULL;
    Py_XDECREF(batch->packed);
    Py_XDECREF(batch->missed);
    return result;
}

static PyObject *measure_all(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *tensors;
    double scale;
    if (!PyArg_ParseTuple(args, "O!d", &PyTuple_Type, &tensors, &scale)) return NULL;
    Batch batch;
    bool fine = open_batch(&batch, PyTuple_Size(tensors));
    for (Py_ssize_t i = 0; fine && i < PyTuple_Size(tensors); i++) {
        PyObject *tensor = PyTuple_GetItem(tensors, i);
        Values values;
        if (view_tensor(tensor, &values)) {
            Moments moments = measure(values);
            divide_moments(&moments, scale);
            put(&batch, i, moments);
        } else if (tensor != Py_None) {
            fine = append_index(batch.missed, i);
        }
    }
    return close_batch(&batch, fine);
}

/* The samples' buffer starts with one of these for each weight. A count of 0: none was taken. */
typedef struct {
    int64_t offset, count, dtype;
} SampleHeader;

static PyObject *sample_all(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *weights, *buffer;
    if (!PyArg_ParseTuple(args, "O!Y", &PyTuple_Type, &weights, &buffer)) return NULL;
    Py_ssize_t count = PyTuple_Size(weights), used = count * (Py_ssize_t)sizeof(SampleHeader);
    PyObject *missed = PyList_New(0);
    for (Py_ssize_t i = 0; missed && i < count; i++) {
        PyObject *weight = PyTuple_GetItem(weights, i);
        Values values = {NULL, 0, F32};
        bool fine = view_tensor(weight, &values) || weight == Py_None || append_index(missed, i);
        SampleHeader header = {used, values.count, values.dtype};
        used += sample_count(values) * ITEM_SIZE[values.dtype];
        if (!fine || (used > PyByteArray_Size(buffer) && PyByteArray_Resize(buffer, used))) {
            Py_CLEAR(missed);
            break;
        }
        char *bytes = PyByteArray_AsString(buffer);
        memcpy(bytes + i * sizeof header, &header, sizeof header);
        if (values.count) take_sample(values, bytes + header.offset);
    }
    return missed;
}

static PyObject *measure_changes(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *weights, *buffer;
    if (!PyArg_ParseTuple(args, "O!Y", &PyTuple_Type, &weights, &buffer)) return NULL;
    Batch batch;
    bool fine = open_batch(&batch, PyTuple_Size(weights));
    for (Py_ssize_t i = 0; fine && i < PyTuple_Size(weights); i++) {
        Values values;
        if (!view_tensor(PyTuple_GetItem(weights, i), &values)) continue;
        const char *bytes = PyByteArray_AsString(buffer);
        Py_ssize_t size = PyByteArray_Size(buffer);
        if ((i + 1) * (Py_ssize_t)sizeof(SampleHeader) > size) break;
        SampleHeader header = LOAD(SampleHeader, bytes + i * sizeof header);
        bool same_kind = header.count == values.count && header.dtype == values.dtype;
        int64_t room = size - sample_count(values) * ITEM_SIZE[values.dtype];
        if (same_kind && header.offset >= 0 && header.offset <= room)
            put(&batch, i, measure_change(values, bytes + header.offset));
    }
    return close_batch(&batch, fine);
}

/* The copies' buffer starts with the count of each weight, which is 0 if it was not copied. */
static PyObject *copy_all(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *weights, *buffer;
    if (!PyArg_ParseTuple(args, "O!Y", &PyTuple_Type, &weights, &buffer)) return NULL;
    Py_ssize_t count = PyTuple_Size(weights), used = count * (Py_ssize_t)sizeof(int64_t);
    PyObject *missed = PyList_New(0);
    for (Py_ssize_t i = 0; missed && i < count; i++) {
        Values values;
        bool is_read = view_tensor(PyTuple_GetItem(weights, i), &values) && values.dtype == F32;
        int64_t copied = is_read ? values.count : 0, offset = used;
        used += copied * ITEM_SIZE[F32];
        if ((!is_read && !append_index(missed, i)) ||
            (used > PyByteArray_Size(buffer) && PyByteArray_Resize(buffer, used))) {
            Py_CLEAR(missed);
            break;
        }
        char *bytes = PyByteArray_AsString(buffer);
        memcpy(bytes + i * sizeof copied, &copied, sizeof copied);
        if (copied) copy_values(values, bytes + offset);
    }
    return missed;
}

static PyObject *measure_differences(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *weights, *buffer;
    if (!PyArg_ParseTuple(args, "O!Y", &PyTuple_Type, &weights, &buffer)) return NULL;
    Py_ssize_t count = PyTuple_Size(weights), offset = count * (Py_ssize_t)sizeof(int64_t);
    Batch batch;
    bool fine = open_batch(&batch, count);
    for (Py_ssize_t i = 0; fine && i < count; i++) {
        Values values;
        bool is_read = view_tensor(PyTuple_GetItem(weights, i), &values) && values.dtype == F32;
        char *bytes = PyByteArray_AsString(buffer);
        Py_ssize_t room = PyByteArray_Size(buffer) - offset;
        if (room < 0) break;
        int64_t copied = LOAD(int64_t, bytes + i * sizeof copied);
        if (copied < 0 || copied > room / ITEM_SIZE[F32]) break;
        if (is_read && copied && copied == values.count)
            put(&batch, i, measure_difference(values, bytes + offset));
        offset += copied * ITEM_SIZE[F32];
    }
    return close_batch(&batch, fine);
}

static PyObject *digest_tables(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *owners, *names;
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &owners, &PyTuple_Type, &names)) return NULL;
    uint64_t digest = 0;
    for (Py_ssize_t i = 0; i < PyTuple_Size(owners); i++) {
        for (Py_ssize_t n = 0; n < PyTuple_Size(names); n++) {
            PyObject *table = PyObject_GetAttr(PyTuple_GetItem(owners, i), PyTuple_GetItem(names, n));
            if (!table) return NULL;
            if (!PyDict_Check(table)) {
                Py_DECREF(table);
                Py_RETURN_NONE;
            }
            digest = mix(digest + 1);
            PyObject *key, *value;
            for (Py_ssize_t at = 0; PyDict_Next(table, &at, &key, &value);) {
                /* A freed key's address may be used again for another name. */
                uint64_t name = PyUnicode_CheckExact(key) ? (uint64_t)PyObject_Hash(key) : 0;
                digest = mix(mix(digest ^ name) ^ (uintptr_t)value);
            }
            Py_DECREF(table);
        }
    }
    return PyLong_FromUnsignedLongLong(digest);
}

/* Returns a borrowed reference to the four lists of a device and dtype, or NULL if it fails. */
static PyObject *group_of(PyObject *groups, long device, Dtype dtype)
{
    PyObject *key = PyLong_FromLong(device * DTYPE_COUNT + dtype);
    PyObject *group = key ? PyDict_GetItem(groups, key) : NULL;
    if (key && !group && (group = Py_BuildValue("[][][][]"))) {
        bool failed = PyDict_SetItem(groups, key, group);
        Py_DECREF(group);
        if (failed) group = NULL;
    }
    Py_XDECREF(key);
    return group;
}

static PyObject *locate_all(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *tensors;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &tensors)) return NULL;
    PyObject *groups = PyDict_New(), *missed = PyList_New(0);
    bool fine = groups && missed;
    for (Py_ssize_t i = 0; fine && i < PyTuple_Size(tensors); i++) {
        PyObject *tensor = PyTuple_GetItem(tensors, i);
        Values values;
        long device;
        if (!locate_tensor(tensor, &values, &device) || !values.count) {
            fine = tensor == Py_None || append_index(missed, i);
            continue;
        }
        PyObject *group = group_of(groups, device, values.dtype);
        fine = group && append_index(PyTuple_GetItem(group, 0), i) &&
               !PyList_Append(PyTuple_GetItem(group, 1), tensor) &&
               append_index(PyTuple_GetItem(group, 2), (Py_ssize_t)values.data) &&
               append_index(PyTuple_GetItem(group, 3), values.count);
    }
    PyObject *result = fine ? Py_BuildValue("NO", PyDict_Values(groups), missed) : NULL;
    Py_XDECREF(groups);
    Py_XDECREF(missed);
    return result;
}

static PyObject *histogram(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *tensor;
    double scale;
    if (!PyArg_ParseTuple(args, "Od", &tensor, &scale)) return NULL;
    Values values;
    if (!view_tensor(tensor, &values)) Py_RETURN_NONE;
    int64_t counts[HISTOGRAM_BINS] = {0};
    count_bins(values, scale, counts);
    return PyBytes_FromStringAndSize((const char *)counts, sizeof counts);
}

static PyObject *get_instruction_set(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyUnicode_FromString(instruction_set());
}

static PyObject *use_instruction_set(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
    return PyBool_FromLong(choose_instruction_set(name));
}

static PyMethodDef functions[] = {
    {"bind_torch", bind_torch, METH_VARARGS, NULL},
    {"measure_all", measure_all, METH_VARARGS, NULL},
    {"sample_all", sample_all, METH_VARARGS, NULL},
    {"measure_changes", measure_changes, METH_VARARGS, NULL},
    {"copy_all", copy_all, METH_VARARGS, NULL},
    {"measure_differences", measure_differences, METH_VARARGS, NULL},
    {"digest_tables", digest_tables, METH_VARARGS, NULL},
    {"locate_all", locate_all, METH_VARARGS, NULL},
    {"histogram", histogram, METH_VARARGS, NULL},
    {"instruction_set", get_instruction_set, METH_NOARGS, NULL},
    {"use_instruction_set", use_instruction_set, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_size = -1, .m_methods = functions,
};

PyMODINIT_FUNC PyInit__kernel(void)
{
    init_scan();
    PyObject *module = PyModule_Create(&definition);
    PyObject *ledger = module ? PyType_FromSpec(&ledger_spec) : NULL;
    if (!ledger || PyModule_AddObjectRef(module, "Ledger", ledger)) Py_CLEAR(module);
    Py_XDECREF(ledger);
    return module;
}
