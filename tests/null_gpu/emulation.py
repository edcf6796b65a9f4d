"""Gives the null GPU values. Load it before Triton, with `pytest -p null_gpu.emulation`.

The null GPU's memory is host memory. So each CUDA op runs as the CPU op on the same addresses, and
Triton's interpreter reads those addresses too.
"""

import contextlib
import functools
import os
import warnings

import pytest
import torch

CPU = torch.device("cpu")
# These only allocate or describe memory, and work on the null GPU as they are.
NOT_REPLACED = (
    "empty",
    "resize",
    "set_",
    "record_stream",
    "is_pinned",
    "_pin_memory",
    "is_set_to",
    "_reshape_alias",
    "_fused_sdp_choice",
    "_efficientzerotensor",
    "_scaled_dot",
)
WAITING_OPS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount")
SKIPPED_TESTS = {
    "awkward_tensors": "sparse CUDA tensors are not emulated",
    "more_values_than_int32": "it takes too long on a CPU",
    "test_random_tensors_match_float64_and_the_c_kernel[triton": "tests/stats interprets it",
    "side_stream_is_read_in_its_order[triton": "it takes too long in Triton's interpreter",
}

_library = torch.library.Library("aten", "IMPL")
_captured = []  # the ops of the latest CUDA graph, as functions


def on_host(tensor):
    """Return a CPU tensor with the memory of a CUDA tensor, which it does not keep alive."""
    shape = tensor.shape
    if 0 in shape:
        return torch.empty(shape, dtype=tensor.dtype, device=CPU)
    strides = tensor.stride()
    reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch._C._construct_storage_from_data_pointer(
        tensor.data_ptr(), CPU, reach * tensor.itemsize
    )
    return torch.empty(0, dtype=tensor.dtype, device=CPU).set_(storage, 0, shape, strides)


class Call:
    """One call of a CUDA op, with its arguments moved to the CPU."""

    def __init__(self, op, args, kwargs):
        self.op = op
        self.name = op.overloadpacket.__name__
        self.originals = {}  # by the id of the CPU tensor
        self.devices = []
        self.args = self._to_host(args)
        self.kwargs = {name: self._to_host(value) for name, value in kwargs.items()}
        self.device = self.devices[0] if self.devices else kwargs.get("device") or "cuda"
        if self.name != "copy_" and len(set(self.devices)) > 1:
            raise RuntimeError(f"{self.name} got tensors on two devices")

    def waits(self):
        """Return whether the CUDA op would wait for the device."""
        if self.name == "copy_":
            is_non_blocking = len(self.args) > 2 and self.args[2]
            return len(self.devices) == 1 and not is_non_blocking
        if self.name == "index":
            return any(index is not None and index.dtype == torch.bool for index in self.args[1])
        return self.name in WAITING_OPS

    def run(self):
        op = self.op
        # A number that torch had wrapped in a tensor arrives unwrapped, and needs another overload.
        if any(not isinstance(self.args[index], torch.Tensor) for index in tensor_positions(op)):
            op = op.overloadpacket
        is_random = torch.Tag.nondeterministic_seeded in self.op.tags
        with seeded_by(self.device) if is_random else contextlib.nullcontext():
            return op(*self.args, **self.kwargs)

    def to_device(self, result):
        if isinstance(result, list | tuple):
            return type(result)(map(self.to_device, result))
        if not isinstance(result, torch.Tensor):
            return result
        tensor = self.originals.get(id(result))
        if tensor is None:
            tensor = torch.empty_like(result, device=self.device)
        elif tensor.shape == result.shape:
            return tensor
        else:  # an `out` argument
            tensor.resize_(result.shape)
        on_host(tensor).copy_(result)
        return tensor

    def capture(self):
        """Add the op to the CUDA graph, and return its results, whose values are undefined."""
        if self.name.endswith("_"):  # in place, which must not happen until the replay
            self_argument = self.originals.get(id(self.args[0]))
            self.originals = {}
            _captured.append(self.run)
            return self_argument if self.op._schema.returns else None
        results = self.to_device(self.run())
        targets = [result if result is None else on_host(result) for result in as_list(results)]
        self.originals = {}

        def replay():
            for target, result in zip(targets, as_list(self.run()), strict=True):
                if target is not None:
                    target.copy_(result)

        _captured.append(replay)
        return results

    def _to_host(self, value):
        if isinstance(value, list | tuple):
            return [self._to_host(item) for item in value]
        if isinstance(value, torch.device):
            return CPU
        if not isinstance(value, torch.Tensor):
            return value
        alias = value
        if value.is_cuda:
            alias = on_host(value)
            self.devices.append(value.device)
        self.originals[id(alias)] = value
        return alias


def as_list(results):
    return list(results) if isinstance(results, list | tuple) else [results]


@functools.cache
def tensor_positions(op):
    arguments = enumerate(op._schema.arguments)
    return [i for i, each in arguments if str(each.type) == "Tensor" and not each.kwarg_only]


@contextlib.contextmanager
def seeded_by(device):
    """Draw from the device's random stream, and leave the CPU's as it is."""
    generator = torch.cuda.default_generators[torch.device(device).index or 0]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)))
        yield


def run_on_host(op, *args, **kwargs):
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        call = Call(op, args, kwargs)
        if call.waits():
            torch.cuda.current_stream(call.device).synchronize()  # which the sync debug mode sees
        if torch._C._cuda_isCurrentStreamCapturing():
            return call.capture()
        return call.to_device(call.run())


def replace_cuda_kernels():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace != "aten" or name.startswith(NOT_REPLACED):
            continue
        if has_kernel(qualified, "CUDA") or name == "copy_":
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not op.is_view:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # that a kernel is overridden
                    _library.impl(name, functools.partial(run_on_host, op), "CUDA")


def make_graphs_replay():
    capture_end = torch.cuda.CUDAGraph.capture_end

    def end(graph):
        capture_end(graph)
        graph.ops = _captured.copy()
        _captured.clear()

    def replay(graph):
        with torch.no_grad():
            for op in graph.ops:
                op()

    torch.cuda.CUDAGraph.capture_end = end
    torch.cuda.CUDAGraph.replay = replay


def make_integer_sums_wrap():
    """As on a GPU. Before Triton 3.9, the interpreter widens a sum and fails to narrow it."""
    from triton.runtime.interpreter import ReduceOps

    def wrapping_sum(self, tensor):
        values = tensor.handle.data
        total = values.sum(self.axis, values.dtype, keepdims=self.keep_dims)
        return self.to_tensor(total, tensor.dtype)

    ReduceOps.sum = wrapping_sum


@pytest.fixture(autouse=True)
def _triton_only_where_it_is_tested(request, monkeypatch):
    """The interpreter takes five times as long as torch ops, too long for whole trainings."""
    if "reader" not in request.fixturenames:
        monkeypatch.setattr("tensorvitals.stats.device.engine.TRITON_DEVICE", None)


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.filterwarnings("ignore::RuntimeWarning"))  # NumPy meets NaN
        # Triton 3.3's interpreter does this, so it also needs a NumPy before 2.3.
        item.add_marker(pytest.mark.filterwarnings("ignore:Conversion of an array with ndim > 0"))
        for part, reason in SKIPPED_TESTS.items():
            if part in item.name:
                item.add_marker(pytest.mark.skip(reason=reason))


os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)
torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_flash_sdp(False)
torch.backends.cuda.enable_mem_efficient_sdp(False)
torch.backends.cuda.enable_cudnn_sdp(False)
replace_cuda_kernels()
make_graphs_replay()
make_integer_sums_wrap()
