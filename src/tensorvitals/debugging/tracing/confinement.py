"""Cuts a forked child off from everything that it shares with the training process.

After `confine`, the child can read files and compute. Its writes go to /dev/null or fail, and it
cannot open a socket, start a process or send a signal. This guards against a model's ordinary side
effects. It is no security boundary against hostile code.
"""

import builtins
import contextlib
import ctypes
import errno
import gc
import io
import mmap
import os
import platform
import signal
import stat
import struct
import sys
from pathlib import Path
from typing import Any

import torch

_MAX_COPIED_MAPPING_BYTES = 1 << 20
_MAP_FIXED = 0x10
_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2
_CLONE_THREAD = 0x10000

# Each tuple has the value for x86_64 and then for aarch64. None: there is no such system call.
_MACHINES = ("x86_64", "aarch64")
_AUDIT_ARCH = (0xC000003E, 0xC00000B7)
_OPEN = (2, None)
_OPENAT = (257, 56)
_CLONE = (56, 220)
# These report success and do nothing, so that a forward that saves or signals still finishes.
_IGNORED = {
    "kill": (62, 129),
    "tkill": (200, 130),
    "tgkill": (234, 131),
    "rt_sigqueueinfo": (129, 138),
    "pidfd_send_signal": (424, 424),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "rmdir": (84, None),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "link": (86, None),
    "linkat": (265, 37),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "truncate": (76, 45),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "chown": (92, None),
    "lchown": (94, None),
    "fchown": (93, 55),
    "fchownat": (260, 54),
    "utimensat": (280, 88),
    "flock": (73, 32),
}
_REFUSED = {
    "creat": (85, None),
    "mknodat": (259, 33),
    "setxattr": (188, 5),
    "fsetxattr": (190, 7),
    "socket": (41, 198),
    "fork": (57, None),
    "vfork": (58, None),
    "execve": (59, 221),
    "execveat": (322, 281),
    "shmat": (30, 196),
    "semop": (65, 193),
    "semtimedop": (220, 192),
    "msgsnd": (69, 189),
    "msgrcv": (70, 188),
}
# A filter cannot read these calls' flags. Callers fall back to older calls, whose flags it can.
_UNIMPLEMENTED = {"openat2": (437, 437), "clone3": (435, 435), "io_uring_setup": (425, 425)}

# Classic BPF, as in linux/filter.h and linux/seccomp.h.
_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_ANY_BIT = 0x45
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_FAIL_WITH = 0x00050000
_NUMBER_OFFSET = 0
_ARCH_OFFSET = 4
_ARGUMENTS_OFFSET = 16


class _FilterProgram(ctypes.Structure):
    """The kernel's `struct sock_fprog`."""

    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def is_supported() -> bool:
    """Return whether a child can be confined on this platform."""
    return sys.platform == "linux" and hasattr(os, "fork") and platform.machine() in _MACHINES


def confine(result_fd: int) -> None:
    """Confine this process, leaving `result_fd` as its only output.

    Raises:
        OSError: The kernel does not allow it.
    """
    import resource

    # A finalizer could delete the training's temporary files.
    gc.disable()
    libc = ctypes.CDLL(None, use_errno=True)
    _prctl(libc, _PR_SET_PDEATHSIG, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # If memory runs out, the kernel should kill this process and not the training.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    null_fd = os.open(os.devnull, os.O_RDWR)
    _detach_descriptors(null_fd, result_fd)
    _detach_shared_memory(libc)
    _discard_python_writes(null_fd)
    instructions = _syscall_filter(_MACHINES.index(platform.machine()))
    program = _FilterProgram(len(instructions), b"".join(instructions))
    _prctl(libc, _PR_SET_NO_NEW_PRIVS, 1)
    _prctl(libc, _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(program))


def _prctl(libc: ctypes.CDLL, option: int, first: int, second: int = 0) -> None:
    if libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def _detach_descriptors(null_fd: int, result_fd: int) -> None:
    """Point inherited descriptors at /dev/null, except for files that are only being read."""
    import fcntl

    for path in list(Path("/proc/self/fd").iterdir()):
        fd = int(path.name)
        if fd in (null_fd, result_fd) or not path.is_symlink():  # iterdir's fd, now closed
            continue
        replacement = os.dup(null_fd)
        is_read_only = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        if is_read_only and stat.S_ISREG(os.fstat(fd).st_mode):
            # A fork shares the file position, so the file is opened again.
            with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
                file.seek(os.lseek(fd, 0, os.SEEK_CUR))
                os.dup2(file.fileno(), replacement)
        os.dup2(replacement, fd)
        os.close(replacement)


def _detach_shared_memory(libc: ctypes.CDLL) -> None:
    """Copy small shared mappings, such as locks and counters, and make large ones read-only."""
    libc.mmap.restype = ctypes.c_void_p
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, *_ = line.split()
        if not (b"w" in permissions and b"s" in permissions):
            continue
        start, end = (int(address, 16) for address in span.split(b"-"))
        address = ctypes.c_void_p(start)
        size = ctypes.c_size_t(end - start)
        if size.value > _MAX_COPIED_MAPPING_BYTES:
            has_failed = libc.mprotect(address, size, mmap.PROT_READ) != 0
        else:
            content = ctypes.string_at(start, size.value)
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            protection = mmap.PROT_READ | mmap.PROT_WRITE
            has_failed = libc.mmap(address, size, protection, flags, -1, ctypes.c_long(0)) != start
            if not has_failed:
                ctypes.memmove(start, content, size.value)
        if has_failed:
            raise OSError(ctypes.get_errno(), "shared memory could not be detached")


def _discard_python_writes(null_fd: int) -> None:
    """Let the usual ways of writing a file succeed, since the filter would make them raise."""
    real_open = io.open

    def open_or_discard(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not isinstance(file, int) and set(mode) & set("wax+") and not kwargs.get("opener"):
            file = os.dup(null_fd)
        return real_open(file, mode, *args, **kwargs)

    builtins.open = open_or_discard
    io.open = open_or_discard
    torch.save = lambda *args, **kwargs: None
    # A notebook's streams send their text to the kernel over a socket.
    sys.stdout = open_or_discard(os.devnull, "w", errors="ignore")
    sys.stderr = sys.stdout


def _syscall_filter(machine: int) -> list[bytes]:
    """Return the seccomp program for the architecture `_MACHINES[machine]`."""
    refuse = _FAIL_WITH | errno.EPERM
    writes = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
    program = [
        _instruction(_LOAD, _ARCH_OFFSET),
        _instruction(_JUMP_IF_EQUAL, _AUDIT_ARCH[machine], if_true=1),
        _instruction(_RETURN, refuse),
        _instruction(_LOAD, _NUMBER_OFFSET),
    ]
    for calls, code in ((_IGNORED, 0), (_REFUSED, errno.EPERM), (_UNIMPLEMENTED, errno.ENOSYS)):
        for numbers in calls.values():
            if (number := numbers[machine]) is not None:
                program.append(_instruction(_JUMP_IF_EQUAL, number, if_false=1))
                program.append(_instruction(_RETURN, _FAIL_WITH | code))
    by_flags = (
        (_OPEN[machine], 1, writes, refuse, _ALLOW),
        (_OPENAT[machine], 2, writes, refuse, _ALLOW),
        (_CLONE[machine], 0, _CLONE_THREAD, _ALLOW, refuse),
    )
    for number, argument, bits, if_set, if_clear in by_flags:
        if number is not None:
            program += [
                _instruction(_JUMP_IF_EQUAL, number, if_false=4),
                _instruction(_LOAD, _ARGUMENTS_OFFSET + 8 * argument),
                _instruction(_JUMP_IF_ANY_BIT, bits, if_false=1),
                _instruction(_RETURN, if_set),
                _instruction(_RETURN, if_clear),
            ]
    return [*program, _instruction(_RETURN, _ALLOW)]


def _instruction(code: int, operand: int, if_true: int = 0, if_false: int = 0) -> bytes:
    """Encode one instruction. `if_true` and `if_false` are numbers of instructions to skip."""
    return struct.pack("HBBI", code, if_true, if_false, operand)
