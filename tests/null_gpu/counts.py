"""Counts what training steps ask of the null GPU, bare and watched."""

import contextlib
import ctypes
import tempfile
import time
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

import tensorvitals as vitals
from tensorvitals.capture.budget import EARLY_STEPS
from tensorvitals.capture.recorder import _HISTOGRAM_PERIOD
from tensorvitals.stats.device import DeviceReader, launcher, ops

# Every value reads as zero, which these rules would rightly report.
TRIPPED_BY_ZEROS = (
    "dead_units",
    "input_scale",
    "no_gradient",
    "not_updating",
    "plateau",
    "repeated_batch",
)
BARE_STEPS = 4  # before watching, and again after
STEPS = 128  # a multiple of the periods of the layers and of the probes

torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_cudnn_sdp(False)


def in_driver(name, kind=ctypes.c_long):
    return kind.in_dll(ctypes.CDLL("libcuda.so.1"), f"null_{name}")


class Counts(NamedTuple):
    """Those of one step, or of a typical one. All but the three times are exact."""

    launches: float
    waits: float
    event_records: float
    bytes_read: float  # by the statistics, and by copies within the device
    host_seconds: float  # of CPU time, in all threads
    idle_seconds: float  # of the host, from a wait that empties the queue until training launches
    between_seconds: float  # of the host, from the update's last launch until the next forward


def typical(steps):
    """Return the means of the counts, and the medians of the times, which load disturbs less."""
    columns = np.transpose(steps)
    return np.array([*columns[:-3].mean(axis=1), *np.median(columns[-3:], axis=1)])


class Training:
    """Trains a workload in bfloat16 with fused AdamW, and counts each step."""

    def __init__(self, workload):
        self.model = workload.model
        self._loss = workload.loss
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, fused=True)
        self.optimizer._init_group = self._update_begins
        self.optimizer.register_step_post_hook(self._update_ends)
        self._updated_at = time.process_time()
        self._between_seconds = 0.0
        self._bytes_scanned = 0
        self._counters = [in_driver(name) for name in ("launches", "waits", "event_records")]
        self._bytes_copied = in_driver("bytes_copied")
        self._idle_seconds = in_driver("idle_seconds", ctypes.c_double)
        self._is_between_phases = in_driver("is_between_phases", ctypes.c_bool)

    def step(self, run=None):
        before = self._totals()
        last_hook = self.model.register_forward_pre_hook(self._forward_begins)
        with last_hook, torch.autocast("cuda", torch.bfloat16):
            loss = self._loss()
        loss.backward()
        self._is_between_phases.value = True
        self.optimizer.step()
        self.optimizer.zero_grad()
        if run:
            run.log(loss=loss)
        return Counts(*(self._totals() - before))

    @contextlib.contextmanager
    def watched(self, **options):
        rules = vitals.rules.defaults(**dict.fromkeys(TRIPPED_BY_ZEROS, False))
        options |= {"rules": rules, "system": False}
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            for patch in self._scan_counters():
                stack.enter_context(patch)
            yield stack.enter_context(
                vitals.watch(self.model, self.optimizer, dir=folder, **options)
            )

    def _update_begins(self, *args):
        """Replaces the optimizer's first call after the hooks of tensorvitals."""
        self._is_between_phases.value = False
        return torch.optim.AdamW._init_group(self.optimizer, *args)

    def _update_ends(self, *args):
        self._updated_at = time.process_time()

    def _forward_begins(self, *args):
        self._between_seconds += time.process_time() - self._updated_at

    def _totals(self):
        counted = [counter.value for counter in self._counters]
        bytes_read = self._bytes_scanned + self._bytes_copied.value
        times = time.process_time(), self._idle_seconds.value, self._between_seconds
        return np.array([*counted, bytes_read, *times])

    def _scan_counters(self):
        def counting(owner, name, tensors_of):
            original = getattr(owner, name)

            def wrapper(*args):
                self._bytes_scanned += sum(tensor.nbytes for tensor in tensors_of(*args[1:]))
                return original(*args)

            return mock.patch.object(owner, name, wrapper)

        kernels = launcher.KernelLauncher
        yield counting(kernels, "measure", lambda first, group: group.tensors)
        yield counting(kernels, "histogram", lambda tensor, factor: [tensor])
        yield counting(ops, "measure", lambda entries, tensors: tensors)
        yield counting(DeviceReader, "unit_sums", lambda tensor, axis: [tensor])


class Comparison(NamedTuple):
    bare: Counts
    watched: Counts
    period: float  # layers are read in one step of this many
    added_peak_bytes: int
    trained_bytes: int

    @property
    def added(self):
        return Counts(*np.subtract(self.watched, self.bare))


def compare(workload, **options):
    """Return the counts of a long run, from whole periods of its steps and one with histograms."""
    training = Training(workload)
    training.step()
    torch.cuda.reset_peak_memory_stats()
    training.step()
    bare_peak = torch.cuda.max_memory_allocated()
    bare = [training.step() for _ in range(BARE_STEPS)]
    with training.watched(**options) as run:
        recorder = run._watcher.recorder
        for _ in range(EARLY_STEPS):  # all of which are read
            counts = training.step(run)
            if recorder.details is not None:
                with_histograms = counts
        reads = []
        others = []
        for _ in range(STEPS):
            counts = training.step(run)
            (reads if run._watcher.steps.step.recorded else others).append(counts)
        added_peak = torch.cuda.max_memory_allocated() - bare_peak
    bare += [training.step() for _ in range(BARE_STEPS)]
    period = STEPS / len(reads)
    read = typical(reads) + (with_histograms - typical(reads)) / _HISTOGRAM_PERIOD
    watched = (read + (period - 1) * typical(others or reads)) / period
    trained = sum(weight.nbytes for weight in training.optimizer.param_groups[0]["params"])
    return Comparison(Counts(*typical(bare)), Counts(*watched), period, added_peak, trained)
