"""Inspects out-of-memory exceptions, without keeping or changing them."""

import os
import re
import sys
import sysconfig
import traceback
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_TORCH = Path(torch.__file__).parent
_NEVER_THE_USERS = (f"{_TORCH}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}", "<frozen")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_OOM_MESSAGE = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
    r"|(CUDA|HIP|MPS backend)( error:)? out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED"
)
_REQUESTED_SIZE = re.compile(r"(?:[Tt]ried|Unable) to allocate (\d+\.?\d*) ?(bytes|[KMGTPE]i?B)")
_UNITS = "bKMGTPE"


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OOM_MESSAGE.search(str(error)))


def bytes_asked(error: BaseException) -> int | None:
    match = _REQUESTED_SIZE.search(str(error))
    return int(float(match[1]) * 1024 ** _UNITS.index(match[2][0])) if match else None


def is_of_host(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(re.search("CPUAllocator|bad_alloc", str(error)))


def is_in_optimizer(error: BaseException) -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(file.startswith(f"{_TORCH / 'optim'}{os.sep}") for file in files)


def users_line(error: BaseException) -> str | None:
    """Return the innermost "file:line" of the user's own code, or failing that of a library's."""
    raised = list(traceback.walk_tb(error.__traceback__))
    callers = traceback.walk_stack(raised[0][0].f_back) if raised and raised[0][0].f_back else ()
    locations = [(frame.f_code.co_filename, line) for frame, line in (*reversed(raised), *callers)]
    locations = [location for location in locations if not location[0].startswith(_NEVER_THE_USERS)]
    own = [location for location in locations if not location[0].startswith(_LIBRARIES)]
    return next((f"{file}:{line}" for file, line in own or locations), None)


def tensors_left_behind(error: BaseException) -> list[Tensor]:
    """Return the tensors among the local variables of the frames that the error has unwound."""
    values = (value for variables in _unwound(error) for value in list(variables.values()))
    return [value for value in values if issubclass(type(value), Tensor)]


def innermost_module(error: BaseException, names: dict[int, str]) -> str | None:
    """Return the name, from `names` by id, of the innermost module that the error has left."""
    owners = (id(variables.get("self")) for variables in reversed(_unwound(error)))
    return next((names[owner] for owner in owners if owner in names), None)


def _unwound(error: BaseException) -> list[dict[str, Any]]:
    """Return the variables of each frame that the error has unwound, the outermost first.

    Running frames are skipped: reading a frame's variables makes it keep a copy of them.
    """
    # By id: a frame that held itself would keep the error, and its tensors, until a collection.
    running = {id(frame) for frame, _ in traceback.walk_stack(sys._getframe())}
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return [frame.f_locals for frame in frames if id(frame) not in running]
