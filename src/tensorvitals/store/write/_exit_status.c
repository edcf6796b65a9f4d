/* Replaces a file if the process exits with a failure. Python's exit handlers are not told the
 * status. glibc's are, but they run after Python has shut down. */
#include <Python.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef __GLIBC__
typedef struct {
    pid_t owner; /* a forked child inherits the handler */
    char *path, *staging, *text;
} Replacement;

static void replace(int status, void *argument) {
    const Replacement *wanted = argument;
    if ((status & 0xFF) == 0 || getpid() != wanted->owner) return;
    FILE *file = fopen(wanted->staging, "w");
    if (!file) return;
    int is_written = fputs(wanted->text, file) >= 0;
    if (fclose(file) || !is_written || rename(wanted->staging, wanted->path)) unlink(wanted->staging);
}
#endif

static PyObject *replace_on_failure(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *path, *staging, *text;
    if (!PyArg_ParseTuple(arguments, "yyy", &path, &staging, &text)) return NULL;
#ifdef __GLIBC__
    Replacement *wanted = malloc(sizeof *wanted); /* kept until the exit */
    if (!wanted) return PyErr_NoMemory();
    *wanted = (Replacement){getpid(), strdup(path), strdup(staging), strdup(text)};
    if (!wanted->path || !wanted->staging || !wanted->text || on_exit(replace, wanted))
        return PyErr_NoMemory();
#endif
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"replace_on_failure", replace_on_failure, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_exit_status", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__exit_status(void) { return PyModule_Create(&definition); }
