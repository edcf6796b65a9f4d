#include <Python.h>

#include "torch_abi.h"

/* A handle points to an at::Tensor, whose one member is the address that `_cdata` gives. */
typedef void **Handle;
typedef int32_t GetInt32(Handle, int32_t *);
typedef int32_t GetInt64(Handle, int64_t *);
typedef int32_t GetArray(Handle, int64_t **);

static struct {
    PyObject *tensor_type, *parameter_type;
    PyObject *data_pointer, *is_negated;   /* unbound methods */
    PyObject *backward_id, *running_node;
    PyObject *is_nested, *cdata, *requires_grad, *grad_fn, *base, *hooks; /* attribute names */
    PyObject *register_hooks, *node_number, *device_index;
    GetInt32 *layout, *device_type, *dtype;
    GetInt64 *dim, *storage_offset, *storage_size;
    GetArray *sizes, *strides;
    int32_t (*thread_count)(uint32_t *);
    int32_t (*parallel_for)(int64_t, int64_t, int64_t, Task *, void *);
    int32_t strided, cpu, dtype_codes[DTYPE_COUNT];
} torch;

static int to_address(PyObject *number, void *address)
{
    void *pointer = PyLong_AsVoidPtr(number);
    memcpy(address, &pointer, sizeof pointer);
    return !PyErr_Occurred();
}

PyObject *bind_torch(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *tensor_type;
    int32_t *code = torch.dtype_codes;
    torch.tensor_type = NULL; /* until all is bound, no tensor is read */
    if (!PyArg_ParseTuple(
            args, "OOOOOO(O&O&O&O&O&O&O&O&)(O&O&)ii(iiiiiiiiii)", &tensor_type,
            &torch.parameter_type, &torch.data_pointer, &torch.is_negated, &torch.backward_id,
            &torch.running_node, to_address, &torch.layout, to_address,
            &torch.device_type, to_address, &torch.dtype, to_address, &torch.dim, to_address,
            &torch.storage_offset, to_address, &torch.storage_size, to_address, &torch.sizes,
            to_address, &torch.strides, to_address, &torch.thread_count, to_address,
            &torch.parallel_for, &torch.strided, &torch.cpu, code + F32, code + BF16, code + F16,
            code + F64, code + I64, code + I32, code + I16, code + I8, code + U8, code + BOOL))
        return NULL;
    if (!(torch.is_nested = PyUnicode_InternFromString("is_nested")) ||
        !(torch.device_index = PyUnicode_InternFromString("get_device")) ||
        !(torch.cdata = PyUnicode_InternFromString("_cdata")) ||
        !(torch.requires_grad = PyUnicode_InternFromString("requires_grad")) ||
        !(torch.grad_fn = PyUnicode_InternFromString("grad_fn")) ||
        !(torch.base = PyUnicode_InternFromString("_base")) ||
        !(torch.hooks = PyUnicode_InternFromString("_backward_hooks")) ||
        !(torch.register_hooks = PyUnicode_InternFromString("_register_hook_dict")) ||
        !(torch.node_number = PyUnicode_InternFromString("_sequence_nr")))
        return NULL;
    Py_INCREF(args); /* keeps the types and methods alive for good */
    torch.tensor_type = tensor_type;
    Py_RETURN_NONE;
}

/* These two take over a call's result, and treat an exception as a no. */
static bool is_false(PyObject *result)
{
    if (!result) PyErr_Clear();
    bool answer = result == Py_False;
    Py_XDECREF(result);
    return answer;
}

static void *address_from(PyObject *result)
{
    void *address = result ? PyLong_AsVoidPtr(result) : NULL;
    if (!address) PyErr_Clear();
    Py_XDECREF(result);
    return address;
}

/* The number of values if they fill one stretch of memory in some order of the dims, else -1. */
static int64_t dense_count(int64_t dims, const int64_t *sizes, const int64_t *strides)
{
    int64_t unplaced = 0, count = 1;
    for (int64_t d = 0; d < dims; d++) {
        if (sizes[d] == 0) return 0;
        unplaced += sizes[d] > 1;
    }
    while (unplaced--) {
        int64_t d = dims - 1;
        while (d >= 0 && !(sizes[d] > 1 && strides[d] == count)) d--;
        if (d < 0) return -1;
        count *= sizes[d];
    }
    return count;
}

enum { CUDA = 1 }; /* of c10::DeviceType, whose numbers torch keeps fixed */

static bool view(PyObject *tensor, Values *values, bool may_be_cuda)
{
    PyObject *type = (PyObject *)Py_TYPE(tensor);
    if (!torch.tensor_type || (type != torch.tensor_type && type != torch.parameter_type))
        return false;
    /* is_neg may let go of the GIL, so it comes before anything that we rely on is read. */
    if (!is_false(PyObject_CallFunctionObjArgs(torch.is_negated, tensor, NULL))) return false;
    if (!is_false(PyObject_GetAttr(tensor, torch.is_nested))) return false;
    void *impl = address_from(PyObject_GetAttr(tensor, torch.cdata));
    if (!impl) return false;

    int32_t layout, device, code;
    /* An older torch has no such getter. Its other layouts give no address below. */
    if (torch.layout && (torch.layout(&impl, &layout) || layout != torch.strided)) return false;
    if (torch.device_type(&impl, &device)) return false;
    if (device != torch.cpu && !(may_be_cuda && device == CUDA)) return false;
    if (torch.dtype(&impl, &code)) return false;
    Dtype dtype = 0;
    while (dtype < DTYPE_COUNT && torch.dtype_codes[dtype] != code) dtype++;
    if (dtype == DTYPE_COUNT) return false;

    /* Empty, zero, functional and torch.func tensors give no address, or raise. */
    const char *data = address_from(PyObject_CallFunctionObjArgs(torch.data_pointer, tensor, NULL));
    if (!data) return false;

    /* The storage is sized through C: a Python storage object would be one more owner, and
     * autograd accumulates in place only into a gradient whose storage has no other. */
    int64_t dims, *sizes, *strides, offset, storage_bytes;
    if (torch.dim(&impl, &dims) || torch.sizes(&impl, &sizes) || torch.strides(&impl, &strides) ||
        torch.storage_offset(&impl, &offset) || torch.storage_size(&impl, &storage_bytes))
        return false;
    int64_t count = dense_count(dims, sizes, strides);
    if (count < 0 || (offset + count) * ITEM_SIZE[dtype] > storage_bytes) return false;
    *values = (Values){data, count, dtype};
    return true;
}

bool view_tensor(PyObject *tensor, Values *values) { return view(tensor, values, false); }

bool locate_tensor(PyObject *tensor, Values *values, long *device)
{
    if (!view(tensor, values, true)) return false;
    PyObject *index = PyObject_CallMethodObjArgs(tensor, torch.device_index, NULL);
    *device = index ? PyLong_AsLong(index) : -1;
    Py_XDECREF(index);
    bool failed = PyErr_Occurred();
    PyErr_Clear();
    return !failed;
}

static int attribute_is(PyObject *object, PyObject *name, PyObject *expected)
{
    PyObject *value = PyObject_GetAttr(object, name);
    if (!value) return -1;
    int answer = value == expected;
    Py_DECREF(value);
    return answer;
}

int requires_grad(PyObject *tensor) { return attribute_is(tensor, torch.requires_grad, Py_True); }

int hook_gradient(PyObject *tensor, PyObject *hooks)
{
    int status = attribute_is(tensor, torch.base, Py_None);
    if (status == 1) status = attribute_is(tensor, torch.hooks, Py_None);
    if (status != 1) return status;
    PyObject *node = PyObject_GetAttr(tensor, torch.grad_fn);
    if (!node) return -1;
    if (node == Py_None) {
        status = 0;
    } else if (PyObject_SetAttr(tensor, torch.hooks, hooks)) {
        status = -1;
    } else {
        PyObject *result = PyObject_CallMethodObjArgs(node, torch.register_hooks, tensor, NULL);
        /* After a failure the caller tries again, and reports it. */
        if (!result) PyErr_Clear();
        status = PyObject_SetAttr(tensor, torch.hooks, Py_None) ? -1 : result != NULL;
        Py_XDECREF(result);
    }
    Py_DECREF(node);
    return status;
}

int running_node(NodeRun *run)
{
    PyObject *node = PyObject_CallNoArgs(torch.running_node);
    if (node == Py_None) return Py_DECREF(node), 0;
    PyObject *number = node ? PyObject_CallMethodObjArgs(node, torch.node_number, NULL) : NULL;
    PyObject *backward = number ? PyObject_CallNoArgs(torch.backward_id) : NULL;
    if (backward) *run = (NodeRun){PyLong_AsLongLong(backward), PyLong_AsUnsignedLongLong(number)};
    Py_XDECREF(node);
    Py_XDECREF(number);
    Py_XDECREF(backward);
    if (PyErr_Occurred()) return -1;
    return run->node != UINT64_MAX; /* the number that the nodes of all leaves share */
}

int64_t usable_threads(int64_t wanted)
{
    uint32_t threads = 1;
    if (!torch.parallel_for || !torch.thread_count || torch.thread_count(&threads)) return 1;
    return threads < wanted ? threads : wanted;
}

void run_in_parallel(int64_t shares, Task *task, void *context)
{
    if (shares == 1 || torch.parallel_for(0, shares, 1, task, context)) task(0, shares, context);
}
