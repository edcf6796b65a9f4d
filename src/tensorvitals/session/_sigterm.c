/* A handler for SIGTERM that writes one byte to a pipe. It can run on any thread and between any two
 * instructions, so it touches nothing of Python's. (faulthandler would also write to a pipe, but
 * it reads the frames of running threads, and now and then crashes on one.) */
#include <Python.h>

#include <errno.h>
#include <signal.h>
#include <unistd.h>

static volatile sig_atomic_t wake_pipe = -1;
static volatile pid_t owner;
static void (*volatile next_handler)(int) = SIG_DFL;

static void on_sigterm(int number) {
    int saved_errno = errno, descriptor = wake_pipe;
    /* A forked child has its parent's pipe, and a library may chain to us after we have left. */
    if (descriptor >= 0 && getpid() == owner && write(descriptor, ".", 1) == 1) {
        if (next_handler != SIG_DFL) next_handler(number);
    } else {
        signal(number, SIG_DFL);
        raise(number);
    }
    errno = saved_errno;
}

static PyObject *take(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int descriptor;
    if (!PyArg_ParseTuple(arguments, "i", &descriptor)) return NULL;
    struct sigaction ours = {.sa_handler = on_sigterm, .sa_flags = SA_RESTART | SA_ONSTACK};
    sigemptyset(&ours.sa_mask);
    next_handler = PyOS_getsig(SIGTERM);
    owner = getpid();
    wake_pipe = descriptor;
    sigaction(SIGTERM, &ours, NULL);
    Py_RETURN_NONE;
}

static PyObject *let_go(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    wake_pipe = -1;
    if (PyOS_getsig(SIGTERM) == on_sigterm) PyOS_setsig(SIGTERM, SIG_DFL);
    Py_RETURN_NONE;
}

static PyObject *would_kill(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    PyOS_sighandler_t handler = PyOS_getsig(SIGTERM);
    return PyBool_FromLong(handler == SIG_DFL || (handler == on_sigterm && wake_pipe < 0));
}

static PyMethodDef functions[] = {
    {"take", take, METH_VARARGS, NULL},
    {"let_go", let_go, METH_NOARGS, NULL},
    {"would_kill", would_kill, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_sigterm", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__sigterm(void) { return PyModule_Create(&definition); }
