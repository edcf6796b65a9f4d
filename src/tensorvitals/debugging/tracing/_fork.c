/* Forks once no other Python thread is computing. Before a fork, OpenBLAS stops its thread pool, and
 * a thread that is inside a NumPy product then waits for the pool for ever. Only C can keep the GIL,
 * without which no thread begins another product, from the check until the fork. */
#include <Python.h>

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static bool is_busy(long thread) {
    char path[64], line[128];
    snprintf(path, sizeof path, "/proc/self/task/%ld/stat", thread);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return false; /* it has ended */
    ssize_t size = read(descriptor, line, sizeof line - 1);
    close(descriptor);
    line[size > 0 ? size : 0] = '\0';
    /* The line begins "id (name) state". A caller of OpenBLAS spins while it waits for the pool. */
    const char *end = strrchr(line, ')');
    return end && end[1] && (end[2] == 'R' || end[2] == 'D');
}

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static bool wait_until_idle(PyObject *threads, double seconds) {
    const struct timespec pause = {.tv_nsec = 500000};
    double deadline = seconds_now() + seconds;
    for (Py_ssize_t i = 0; i < PyList_Size(threads); i++) {
        while (is_busy(PyLong_AsLong(PyList_GetItem(threads, i)))) {
            if (seconds_now() > deadline) return false;
            nanosleep(&pause, NULL);
        }
    }
    return true;
}

static PyObject *fork_when_idle(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *threads;
    double seconds;
    if (!PyArg_ParseTuple(arguments, "O!d", &PyList_Type, &threads, &seconds)) return NULL;
    PyOS_BeforeFork(); /* first, since it runs Python code, which may release the GIL */
    bool is_idle = wait_until_idle(threads, seconds);
    pid_t child = is_idle ? fork() : -1;
    int error = is_idle ? errno : ETIMEDOUT;
    if (child == 0) {
        PyOS_AfterFork_Child();
    } else {
        PyOS_AfterFork_Parent();
    }
    errno = error;
    return child < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(child);
}

static PyMethodDef functions[] = {
    {"fork_when_idle", fork_when_idle, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_fork", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__fork(void) { return PyModule_Create(&definition); }
