import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import Net

import tensorvitals as vitals
from tensorvitals.capture.probes.attention import logits
from tensorvitals.torch_internals import op_observer

BATCH = 3
LENGTH = 6
HEADS = 4
WIDTH = 16
CAUSAL = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
KEPT = torch.arange(LENGTH) >= torch.tensor([0, 2, 1])[:, None]  # padded on the left
ALLOWED = CAUSAL & KEPT[:, None, None]  # the first rows are fully masked
BIAS = torch.linspace(-2, 3, HEADS * LENGTH**2).view(HEADS, LENGTH, LENGTH)


def record(model, *inputs, steps=1, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with vitals.watch(model, optimizer, audit=False, incidents=False, rules=[], **options) as run:
        train(model, optimizer, inputs, steps)
    return vitals.load(run.path)


def train(model, optimizer, inputs, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(*inputs).square().mean().backward()
        optimizer.step()


def recorded(recording):
    """Return the first step's largest logits and entropies, by module."""
    found = {}
    for index, signal in enumerate(("attention_max_logit", "attention_entropy")):
        for row in recording.stats(signal=signal, steps=0).to_pylist():
            assert row["calls"] == 1
            found.setdefault(row["name"], ([], []))[index].append(row["mean"])
    return found


def expected(scores, allowed=True, tolerance=1e-4):
    """Compute the statistics row by row, in float64."""
    allowed = torch.as_tensor(allowed).expand(scores.shape)
    largest = []
    entropies = []
    for head in range(scores.shape[1]):
        pairs = zip(scores[:, head].flatten(0, 1), allowed[:, head].flatten(0, 1), strict=True)
        rows = [row.detach().double()[keep] for row, keep in pairs if keep.any()]
        largest.append(max(row.max().item() for row in rows))
        each = [torch.distributions.Categorical(logits=row).entropy().item() for row in rows]
        entropies.append(sum(each) / len(each))
    return tuple(pytest.approx(one, rel=tolerance, abs=tolerance) for one in (largest, entropies))


def gaps(recording):
    own = (gap for gap in recording.coverage if gap["signal"] == "attention_max_logit")
    return {gap["name"]: gap["reason"] for gap in own}


class Mixer(nn.Module):
    """Its name says nothing about attention."""

    def __init__(self, attend):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.softmax = nn.Softmax(-1)
        self.attend = attend

    def project(self, x):
        return 3 * self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)

    def forward(self, x):
        return self.attend(self, *self.project(x))


def sdpa(**options):
    return lambda m, q, k, v: F.scaled_dot_product_attention(q, k, v, **options)


def grouped(m, q, k, v):
    return F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], enable_gqa=True)


def with_matmul(m, q, k, v):
    return m.softmax((q @ k.mT / 2).masked_fill(~ALLOWED, torch.finfo(q.dtype).min)) @ v


def with_bmm(m, q, k, v):
    q, k, v = (one.flatten(0, 1) for one in (q, k, v))
    return torch.bmm(torch.softmax(torch.bmm(q, k.mT) / 2, dim=2), v)


def with_einsum(layout):
    def attend(m, q, k, v):
        weights = (torch.einsum(f"bhid,bhjd->{layout}", q, k) / 2).softmax(layout.index("j"))
        return torch.einsum(f"{layout},bhjd->bhid", weights, v)

    return attend


def capped_and_shifted(m, q, k, v):
    scores = 2 * torch.tanh(q @ k.mT / 4)
    return (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1) @ v


def plain(q, k):
    return q @ k.mT / 2


CASES = {
    "causal": (sdpa(is_causal=True), plain, CAUSAL),
    "bool_mask": (sdpa(attn_mask=ALLOWED), plain, ALLOWED),
    "bias": (sdpa(attn_mask=BIAS, scale=1.0), lambda q, k: q @ k.mT + BIAS, True),
    "grouped": (grouped, lambda q, k: plain(q, k[:, [0, 0, 1, 1]]), True),
    "matmul": (with_matmul, plain, ALLOWED),
    "bmm": (with_bmm, plain, True),
    "einsum": (with_einsum("bhij"), plain, True),
    "einsum_heads_third": (with_einsum("bihj"), plain, True),
    "einsum_keys_second": (with_einsum("ijbh"), plain, True),
    "capped_and_shifted": (capped_and_shifted, lambda q, k: 2 * (plain(q, k) / 2).tanh(), True),
}


def model_of(attend):
    torch.manual_seed(0)
    return Net(lambda m, x: m.mixer(x), mixer=Mixer(attend)), torch.randn(BATCH, LENGTH, WIDTH)


@pytest.mark.parametrize("case", CASES)
def test_each_head_agrees_with_float64(case):
    attend, scores_of, allowed = CASES[case]
    model, x = model_of(attend)
    q, k, _ = copy.deepcopy(model.mixer).double().project(x.double())
    assert recorded(record(model, x)) == {"mixer": expected(scores_of(q, k), allowed)}


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_agrees_with_float64(any_reader, need_weights):
    def forward(m, x):
        return m.mha(x, x, x, key_padding_mask=~KEPT, need_weights=need_weights)[0]

    model = Net(forward, mha=nn.MultiheadAttention(WIDTH, HEADS))
    x = 3 * torch.randn(LENGTH, BATCH, WIDTH)
    projected = x.double() @ model.mha.in_proj_weight.double().T
    q, k, _ = projected.unflatten(-1, (3, HEADS, -1)).permute(2, 1, 3, 0, 4)
    assert recorded(record(model, x)) == {"mha": expected(plain(q, k), KEPT[:, None, None])}


def test_other_softmaxes_are_not_attention():
    def similarities_and_router(m, q, k, v):
        return (q @ k.mT).softmax(-1).sum() + (v.softmax(-1) @ k.mT).sum()

    recording = record(*model_of(similarities_and_router))
    assert (recorded(recording), gaps(recording)) == ({}, {})


def test_a_long_context_is_sampled_within_a_bound():
    q = torch.empty(2, 32, 131072, 128, device="meta", dtype=torch.bfloat16)
    assert logits.of_sdpa(q, q[:, :8], q[:, :8], None, 0.0, True).numel() == 32 * 131072


def test_a_sample_takes_the_rows_of_the_mask_that_belong_to_its_queries():
    q, k = torch.randn(2, 9, 2, 300, 4)
    bias = torch.randn(9, 1, 300, 300)
    whole = (plain(q, k) + bias).masked_fill(torch.ones(300, 300).triu(1) > 0, -math.inf)
    sample = logits.Sample.of(*whole.shape)
    found = logits.of_sdpa(q, k, k, bias, 0.0, True)
    assert 64 <= found[:, 0, :, 0].numel() <= 128
    torch.testing.assert_close(found, whole[sample.sequences, :, sample.queries])


def test_training_is_bit_identical_with_a_frozen_fast_path_checkpoints_and_dropout():
    def forward(m, x):
        with torch.no_grad():
            x = m.frozen(x)
        with torch.autocast("cpu"):
            return checkpoint(m.layer, x, use_reentrant=False).float()

    frozen, layer = (nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True) for _ in range(2))
    bare = Net(forward, frozen=frozen.eval(), layer=layer)
    watched = copy.deepcopy(bare)
    x = torch.randn(BATCH, LENGTH, WIDTH)
    torch.manual_seed(1)
    train(bare, torch.optim.SGD(bare.parameters(), 0.01), [x], 3)
    torch.manual_seed(1)
    recording = record(watched, x, steps=3)
    assert all(map(torch.equal, bare.parameters(), watched.parameters()))
    assert list(recorded(recording)) == ["layer.self_attn"]
    assert list(gaps(recording)) == ["frozen.self_attn"]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_interrupted_forward_leaves_nothing_active(error):
    def interrupt(m, q, k, v):
        raise error

    def state():
        wrapped = torch._dynamo.eval_frame._maybe_set_eval_frame
        return str(torch._C._dispatch_tls_local_include_set()), wrapped

    before = state()
    with pytest.raises(error):
        record(*model_of(interrupt))
    assert state() == before


def test_a_higher_order_op_that_is_defined_in_a_forward_runs(monkeypatch):
    class Sine(torch._ops.HigherOrderOperator):
        def __call__(self, x):
            return super().__call__(x)

    def attend(m, q, k, v):  # as when a module is imported at its first use
        sine = Sine("sine")
        sine.py_impl(torch._C.DispatchKey.Autograd)(torch.sin)
        return sine(F.scaled_dot_product_attention(q, k, v))

    monkeypatch.setattr(torch._ops, "_higher_order_ops", dict(torch._ops._higher_order_ops))
    assert list(recorded(record(*model_of(attend)))) == ["mixer"]


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_trace_made_in_a_forward_holds_only_the_users_ops():
    def attend(m, q, k, v):
        traced = torch.jit.trace(lambda x: sdpa()(m, x, x, x), q, check_trace=False)
        return traced(q)

    # The probe's ops would warn under the tracer, which switches it off here.
    assert list(recorded(record(*model_of(attend)))) == ["mixer"]


@pytest.mark.parametrize(
    "name",
    [
        "torch._C._dispatch_call_boxed",
        "torch._dynamo.eval_frame._is_skip_guard_eval_unsafe_stance",
    ],
)
def test_a_torch_without_a_private_name_costs_only_a_line_in_the_coverage(name, monkeypatch):
    model = Net(lambda m, x: m.mha(x, x, x)[0], mha=nn.MultiheadAttention(WIDTH, HEADS))
    monkeypatch.delattr(name)
    monkeypatch.setattr(op_observer, "_libraries", [])  # in case another test left a run open
    recording = record(model, torch.randn(LENGTH, BATCH, WIDTH))
    assert gaps(recording) == {"mha": "this version of torch does not let its ops be observed"}


def test_the_last_run_to_close_removes_the_kernels():
    def has_kernels():
        key = "TESTING_ONLY_GenericMode"
        parsed = torch._C._dispatch_key_parse(key)
        parts = {
            torch._C._dispatch_has_kernel_for_dispatch_key("aten::bmm", key),
            torch._C._dispatch_has_backend_fallback(parsed),
            not torch.ops.higher_order.cond.non_fallthrough_keys.has(parsed),
        }
        assert len(parts) == 1
        return parts.pop()

    op_observer._users.clear()  # in case another test left a run open
    model, *inputs = model_of(sdpa())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(2):
        with vitals.watch(model, optimizer, audit=False, rules=[]) as run:
            train(model, optimizer, inputs, 1)
            assert recorded(record(*model_of(sdpa())))
            assert has_kernels()
        assert not has_kernels()
        assert recorded(vitals.load(run.path))


def test_a_close_within_a_forwards_inference_mode_leaves_the_ops_working():
    def forward(m, x):
        with torch.inference_mode():  # as around a teacher, when a signal handler closes the run
            run.close()
        return m.mha(x, x, x)[0]

    op_observer._users.clear()  # in case another test left a run open
    model = Net(forward, mha=nn.MultiheadAttention(WIDTH, HEADS))
    run = vitals.watch(model, audit=False, rules=[])
    try:
        model(torch.randn(LENGTH, BATCH, WIDTH)).sum().backward()
    finally:
        op_observer._set_active(False)


@pytest.mark.slow
def test_compiled_code_is_compiled_once_and_listed_in_the_coverage():
    class Attention(Mixer):
        pass

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def forward(m, x):
        return m.hidden(activate(x)) + m.seen(activate(x))

    activate = torch.compile(lambda x: x.sin(), backend=backend, fullgraph=True)
    hidden = torch.compile(Attention(sdpa()), backend=backend, fullgraph=True)
    model = Net(forward, hidden=hidden, seen=Attention(sdpa()))
    recording = record(model, torch.randn(BATCH, LENGTH, WIDTH), steps=5)
    assert len(graphs) == 2
    assert list(recorded(recording)) == ["seen"]
    assert gaps(recording) == {"hidden": "it runs inside torch.compile"}


def flash_stand_in(module, query, key, value, attention_mask, **options):
    return F.scaled_dot_product_attention(query, key, value, enable_gqa=True).transpose(1, 2), None


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "sdpa", "flex_attention", "flash_attention_2"])
def test_the_back_ends_of_transformers_agree_with_float64(backend, monkeypatch):
    import transformers
    from torch.nn.attention.flex_attention import create_block_mask
    from transformers.models.gemma2 import modeling_gemma2 as gemma

    # Flash needs a GPU, and so does the backward of flex. Each is still given its own masks.
    functions = transformers.AttentionInterface._global_mapping
    if backend.startswith("fl"):
        monkeypatch.setitem(functions, backend, flash_stand_in)
    monkeypatch.setattr(
        "transformers.masking_utils.create_block_mask",
        lambda _compile, **options: create_block_mask(**options),  # compiling is slow
    )
    config = transformers.Gemma2Config(
        vocab_size=20,
        hidden_size=WIDTH,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=HEADS,
        num_key_value_heads=2,
        head_dim=4,
        query_pre_attn_scalar=4,
        attn_logit_softcapping=None if backend == "sdpa" else 5.0,
        sliding_window=3,
        initializer_range=0.5,
    )
    body = transformers.Gemma2Model(config)
    body.config._attn_implementation = backend
    rotated = []
    rotate = gemma.apply_rotary_pos_emb
    monkeypatch.setattr(
        gemma, "apply_rotary_pos_emb", lambda *args: rotated.append(rotate(*args)) or rotated[-1]
    )
    model = Net(lambda m, x: m.body(x, KEPT.long(), use_cache=False)[0], body=body)
    before = dict(gemma.ALL_ATTENTION_FUNCTIONS)
    recording = record(model, torch.randint(1, 20, (BATCH, LENGTH)))
    q, k = (one.double() for one in rotated[0])
    scores = plain(q, k[:, [0, 0, 1, 1]])
    if backend != "sdpa":
        scores = 5 * torch.tanh(scores / 5)
    window = ALLOWED & ~CAUSAL.tril(-3)
    assert recorded(recording) == {"body.layers.0.self_attn": expected(scores, window)}
    assert (gaps(recording), dict(gemma.ALL_ATTENTION_FUNCTIONS)) == ({}, before)
