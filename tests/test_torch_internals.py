"""Pins each private torch API, so that a new torch that changes one fails here and by name."""

import pickle

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tensorvitals import torch_internals as internals
from tensorvitals.torch_internals import dynamo, saved


def test_backward_id_differs_for_each_backward_and_is_minus_one_outside():
    x, ids = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: ids.append(internals.backward_id()))
    (x * 2).backward()
    (x * 2).backward()
    assert internals.backward_id() == -1
    assert len({-1, *ids}) == 3


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_jit_tracer_is_true_only_while_tracing():
    seen = []

    def function(x):
        seen.append(bool(internals.jit_tracer()))
        return x * 2

    torch.jit.trace(function, function(torch.ones(1)), check_trace=False)
    assert seen == [False, True]


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad])
def test_is_func_wrapper_knows_the_tensors_of_a_transform(transform):
    seen = []

    def function(x):
        seen.append(internals.is_func_wrapper(x))
        return x.sum()

    function(torch.ones(2))
    transform(function)(torch.ones(2))
    assert seen == [False, True]


def test_base_of_leads_from_a_view_to_its_owner():
    owner = torch.ones(4)
    assert internals.base_of(owner) is None
    assert internals.base_of(owner.view(2, 2).T) is owner


def test_hook_gradient_is_kept_by_the_node_and_disarmed_by_emptying():
    y, seen = torch.ones((), requires_grad=True) * 2, []
    hooks = {0: lambda gradient: seen.append(gradient.item())}
    internals.hook_gradient(y, y.grad_fn, hooks)
    assert pickle.loads(pickle.dumps(y)) == 2  # which warns if the tensor has a hook
    loss = y * 3
    del y
    loss.backward(retain_graph=True)
    hooks.clear()
    loss.backward()
    assert seen == [3]


def test_hook_gradient_leaves_the_users_hooks_alone():
    y, seen = torch.ones((), requires_grad=True) * 2, []
    y.register_hook(lambda _: seen.append("earlier"))
    internals.hook_gradient(y, y.grad_fn, {0: lambda _: seen.append("ours")})
    y.register_hook(lambda _: seen.append("later"))
    y.backward()
    assert sorted(seen) == ["earlier", "later", "ours"]


def test_hook_tables_are_all_the_places_that_know_of_a_forward_hook():
    module = nn.ReLU()
    module.register_forward_pre_hook(print, with_kwargs=True)
    module.register_forward_hook(print, with_kwargs=True, always_call=True)
    filled = [value for value in vars(module).values() if isinstance(value, dict) and value]
    assert {id(table) for table in internals.hook_tables(module)} == set(map(id, filled))


def test_own_parameters_and_buffers_are_live_and_leave_out_children():
    module = nn.BatchNorm1d(2)
    parameters, buffers = internals.own_parameters(module), internals.own_buffers(module)
    module.child = nn.BatchNorm1d(2)
    module.bias, module.running_var = nn.Parameter(torch.ones(2)), torch.ones(2)
    assert list(parameters) == ["weight", "bias"]
    assert parameters["bias"] is module.bias
    assert buffers["running_var"] is module.running_var


@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, checkpoint_wrapper, lambda m: torch.compile(m, backend="eager")]
)
def test_wrapped_module_looks_through_a_wrapper(wrap):
    module = nn.Linear(1, 1)
    assert internals.wrapped_module(wrap(module)) is module


def test_wrapped_module_is_not_misled_by_a_child_called_module():
    assert internals.wrapped_module(nn.ModuleDict({"module": nn.ReLU()})) is None


@pytest.fixture
def one_rank():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
def test_wrapped_module_knows_the_distributed_wrappers():
    from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

    module = nn.Linear(1, 1)
    assert internals.wrapped_module(nn.parallel.DistributedDataParallel(module)) is module
    assert internals.wrapped_module(nn.ModuleDict({FSDP_WRAPPED_MODULE: module})) is module


@pytest.mark.usefixtures("one_rank")
def test_local_shard_is_a_plain_tensor():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    plain = torch.arange(4.0)
    shard = internals.local_shard(
        DTensor.from_local(plain, init_device_mesh("cpu", (1,)), [Shard(0)])
    )
    assert type(shard) is torch.Tensor
    assert shard.data_ptr() == plain.data_ptr()
    assert internals.local_shard(plain) is plain


def test_loss_scale_appears_with_the_first_scaled_loss():
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    assert internals.loss_scale(scaler) is None
    scaler.scale(torch.ones(()))
    assert internals.loss_scale(scaler).item() == 8


def test_registered_children_opens_only_what_a_library_registered():
    class Pair:
        first, second = "a", "b"

    assert internals.registered_children(Pair()) is None
    _pytree.register_pytree_node(Pair, lambda p: ([p.first, p.second], None), lambda *_: Pair())
    assert internals.registered_children(Pair()) == ["a", "b"]


def test_jagged_values_are_the_rows_end_to_end():
    nested = torch.nested.nested_tensor([torch.ones(1), torch.zeros(2)], layout=torch.jagged)
    assert internals.jagged_values(nested).tolist() == [1, 0, 0]


def test_member_tables_hold_children_parameters_and_buffers():
    norm = nn.BatchNorm1d(1)
    norm.child = nn.ReLU()
    firsts = [next(iter(table)) for table in internals.member_tables(norm)]
    assert firsts == ["child", "weight", "running_mean"]


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_code_that_runs_after_accumulation_is_seen():
    from torch.distributed.optim import _apply_optimizer_in_backward

    weights = [nn.Parameter(torch.ones(1)) for _ in range(3)]
    weights[1].register_post_accumulate_grad_hook(print)
    _apply_optimizer_in_backward(torch.optim.SGD, weights[2:], {"lr": 1})
    assert internals.hooked_after_accumulation([*weights, None]) == [1, 2]


def test_ragged_dim_follows_a_transpose():
    nested = torch.nested.nested_tensor([torch.ones(1, 3), torch.ones(2, 3)], layout=torch.jagged)
    assert [internals.ragged_dim(t) for t in (nested, nested.transpose(1, 2))] == [1, 2]


def test_has_own_dispatch_tells_wrappers_from_mere_subclasses():
    nested = torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged)
    assert internals.has_own_dispatch(nested)
    assert not internals.has_own_dispatch(nn.Parameter(torch.ones(1)))


def test_is_lazy_zero_tells_zeros_that_have_no_memory():
    assert internals.is_lazy_zero(torch._efficientzerotensor(3))
    assert not internals.is_lazy_zero(torch.zeros(3))


def test_unobserved_ops_are_seen_by_no_mode_and_not_by_autograd():
    seen, x = [], torch.ones(1, requires_grad=True)

    class Dispatch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append("dispatch")
            return function(*args, **kwargs or {})

    class Function(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append("function")
            return function(*args, **kwargs or {})

    with Dispatch(), Function():
        with internals.unobserved():
            hidden = x.sin()
        while_hidden = list(seen)
        x.sin()
    assert while_hidden == []
    assert set(seen) == {"dispatch", "function"}
    assert not hidden.requires_grad


def test_call_outside_modes_leaves_only_a_subclass_its_dispatch():
    from torch.testing._internal.two_tensor import TwoTensor
    from torch.utils.flop_counter import FlopCounterMode

    weight = torch.ones(2, 2, requires_grad=True)
    pair = TwoTensor(torch.ones(2), torch.zeros(2))
    with torch.autocast("cpu"), FlopCounterMode(display=False) as counter:
        product = internals.call_outside_modes(torch.mm, weight, weight)
        assert (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == (True, True)
    assert (product.dtype, product.requires_grad) == (torch.float32, False)
    assert counter.get_total_flops() == 0
    assert internals.call_outside_modes(torch.exp, pair).b.tolist() == [1, 1]


def test_the_c_library_has_torchs_stable_functions():
    assert internals.c_library().aoti_torch_get_storage_size


def test_storage_bytes_is_that_of_the_owner_even_once_freed():
    owner = torch.ones(10)
    view = owner[2:4]
    assert internals.storage_bytes(view) == 40
    owner.untyped_storage().resize_(0)
    assert internals.storage_bytes(view) == 0


@pytest.mark.skipif(not hasattr(torch._C, "_storage_Use_Count"), reason="owners cannot be counted")
def test_foreach_norm_sums_in_the_given_dtype():
    norms = internals.foreach_norm(
        [torch.full([4], 6e4).half(), torch.ones(9).half()], torch.float64
    )
    assert [norm.item() for norm in norms] == [1.2e5, 3]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_current_cuda_stream_is_the_handle_of_the_current_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert internals.current_cuda_stream(stream.device.index) == stream.cuda_stream


def test_storage_bytes_does_not_become_an_owner():
    asked, untouched = torch.ones(3), torch.ones(3)
    internals.storage_bytes(asked)
    owners = [torch._C._storage_Use_Count(torch._C._storage_address(t)) for t in (asked, untouched)]
    assert owners[0] == owners[1]


def test_version_of_counts_in_place_changes():
    assert internals.version_of(torch.ones(1).add_(1).add_(1)) == 2
    with torch.inference_mode():
        assert internals.version_of(torch.ones(1).add_(1)) == 0


def test_storage_id_is_shared_by_views_only():
    owner, other = torch.ones(4), torch.ones(4)
    assert internals.storage_id(owner[1:]) == internals.storage_id(owner)
    assert internals.storage_id(other) != internals.storage_id(owner)
    assert internals.storage_id(owner.to_sparse()) is None


def test_the_running_node_has_the_number_that_was_next_when_it_was_made():
    x, running = torch.ones((), requires_grad=True), []
    number = internals.next_node_number()
    y = x.sin()
    y.grad_fn.register_prehook(lambda _: running.append(internals.running_node()))
    (y * 2).backward()
    assert [internals.node_number(node) for node in running] == [number]


def test_saved_by_gives_a_nodes_tensors_until_they_are_freed():
    y = torch.full((), 3.0, requires_grad=True).log()
    assert internals.saved_by(y.grad_fn) == {"self": 3}
    y.backward()
    assert internals.saved_by(y.grad_fn) == {}


def test_arguments_of_an_op_have_names():
    arguments = internals.arguments_of(torch.ops.aten.div.Tensor)
    assert [argument.name for argument in arguments] == ["self", "other"]


def test_is_inside_function_tells_a_functions_forward_from_no_grad():
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(internals.is_inside_function())
            return x

    Probe.apply(torch.ones(1))
    for context in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with context():
            seen.append(internals.is_inside_function())
    assert seen == [True, False, False, False]


def test_global_module_hooks_stand_in_for_the_users_and_then_give_way():
    fired, layer = [], torch.nn.ReLU()
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: fired.append("user")):
        with internals.global_module_hooks(lambda *_: fired.append(1), lambda *_: fired.append(2)):
            layer(torch.ones(1))
        layer(torch.ones(1))
    assert fired == [1, 2, "user"]


def test_a_modules_own_attributes_are_told_from_its_bookkeeping():
    layer = torch.nn.Dropout()
    layer.compile(backend="eager")
    assert [key for key in vars(layer) if not internals.is_module_bookkeeping(key)] == [
        "p",
        "inplace",
    ]
    assert vars(layer)[internals.COMPILED_CALL] is not None
    tables = [value for key, value in vars(layer).items() if internals.is_hook_table(key)]
    with layer.register_full_backward_hook(print), layer.register_forward_hook(print):
        assert sum(map(len, tables)) == 2


def test_a_dispatch_mode_sees_ops_and_their_generator_unless_modes_are_off():
    generator, seen = torch.Generator(), []

    class Mode(internals.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(internals.generator_id(kwargs["generator"]))
            return op(*args, **kwargs)

    with Mode():
        torch.rand(1, generator=generator)
        with internals.no_dispatch_modes():
            torch.rand(1, generator=generator)
    assert seen == [internals.generator_id(generator)]


def test_result_shape_is_that_of_the_nodes_op():
    result = torch.ones(3, 1, requires_grad=True) - torch.ones(4)
    assert internals.result_shape(result.grad_fn) == (3, 4)


def test_a_buffer_is_persistent_if_state_dict_has_it():
    module = nn.Module()
    module.register_buffer("kept", torch.zeros(1))
    module.register_buffer("rebuilt", torch.zeros(1), persistent=False)
    persistent = [name for name in ("kept", "rebuilt") if internals.is_persistent(module, name)]
    assert persistent == list(module.state_dict())


def test_hook_tables_are_the_pre_hooks_the_hooks_and_their_options():
    module = nn.Identity()
    before = module.register_forward_pre_hook(print, with_kwargs=True).id
    after = module.register_forward_hook(print, with_kwargs=True, always_call=True).id
    keys = [list(table) for table in internals.hook_tables(module)]
    assert keys == [[before], [after], [before], [after], [after]]


@pytest.mark.filterwarnings("ignore:::torch")
@pytest.mark.parametrize(
    ("mark", "compiled"),
    [
        (lambda f: f, [True, True]),
        (dynamo.not_compiled_itself, [False, True]),
        (dynamo.never_compiled, [False, False]),
    ],
)
def test_a_marked_function_is_run_as_it_is_where_the_graph_breaks(mark, compiled):
    torch.compiler.reset()
    code = {"torch": torch}
    # Marks stay on the code, so each case has its own.
    exec(
        "def inner(x):\n"
        "    return x + 1, torch.compiler.is_compiling()\n"
        "def outer(x):\n"
        "    x, own = x + 1, torch.compiler.is_compiling()\n"
        "    torch._dynamo.graph_break()\n"
        "    return [own, inner(x)[1]]\n",
        code,
    )
    outer = mark(code["outer"])
    assert torch.compile(lambda x: outer(x), backend="eager")(torch.ones(1)) == compiled


def test_dynamo_has_the_wrapper_and_the_hook_check_that_we_wrap():
    assert type(torch.compile(nn.Identity(), backend="eager")) is dynamo.compiled_module_type()
    has_hooks, module = getattr(*dynamo.hook_check()), nn.Identity()
    assert not has_hooks(module, check_forward_hooks=True)
    module.register_forward_hook(print)
    assert has_hooks(module, check_forward_hooks=True)


def test_saved_setting_gives_negative_dimensions_and_absent_limits():
    x = torch.ones(2, 3, requires_grad=True)
    assert saved.saved_setting(x.softmax(-1).grad_fn, "dim") == -1
    assert saved.saved_setting(x.permute(-1, 0).grad_fn, "dims") == (-1, 0)
    assert saved.saved_setting(x.clamp(min=0).grad_fn, "max") is None


@pytest.mark.parametrize("count", [1, 2])
def test_concatenating_keeps_the_dtype_under_autocast_and_shares_no_memory(count):
    tensors = [torch.ones(1, dtype=torch.float16), torch.ones(4, dtype=torch.float16)][:count]
    with torch.autocast("cpu"):
        flat = internals.concatenate(tensors)
    tensors[0].zero_()
    assert (flat.dtype, flat.tolist()) == (torch.float16, [1] * (4 * count - 3))
