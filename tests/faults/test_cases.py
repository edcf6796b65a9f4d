"""Each run with a known fault is named rightly, and each healthy one raises no alarm."""

import functools
import runpy
from pathlib import Path

import pytest
import torch
from audit import experiment_cases
from crossing import slow
from faults import collapses, faulty, later, look_alikes
from faults.kit import Case

import tensorvitals as vitals
from tensorvitals.analysis.check import check
from tensorvitals.core.findings import KINDS

# torch's own warnings, of a loss that broadcasts and of Adagrad's sparse tensors.
pytestmark = pytest.mark.filterwarnings("ignore:Using a target size", "ignore:Sparse invariant")


def from_script(path):
    script = runpy.run_path(str(path))
    return Case(path.stem, script["EXPECT"], script["build"], script["train"])


SCRIPTS = [from_script(path) for path in sorted((Path(__file__).parent / "cases").glob("*.py"))]
CASES = [*SCRIPTS, *faulty.CASES, *look_alikes.CASES, *later.CASES, *collapses.CASES]


def in_default_suite():
    """Return the names of one case of each kind of fault, and of every third of the others."""
    of_each_kind = {case.expect["kind"]: case for case in reversed(CASES) if case.expect}
    return {case.name for case in [*of_each_kind.values(), *CASES[::3]]}


def each(cases):
    quick = in_default_suite()
    cases = [case if case.name in quick else slow(case) for case in cases]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def as_list(value):
    return value if isinstance(value, list) else [value]


def final_state(model):
    tensors = [*model.state_dict().values(), torch.get_rng_state()]
    return [t.detach().reshape(-1).contiguous().view(torch.uint8).clone() for t in tensors]


def matches(finding, expect):
    places = as_list(expect["where"])
    is_inside = finding.where.startswith(tuple(f"{place}." for place in places))
    return (
        finding.kind == expect["kind"]
        and (finding.where in places or (is_inside and finding.kind != "nonfinite"))
        and all(getattr(finding, key) == expect[key] for key in ("phase", "step") if key in expect)
    )


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """Give a function that trains a case once, and returns its folder and its final state."""
    by_name = {case.name: case for case in CASES}

    @functools.cache
    def train(name):
        model, optimizer = by_name[name].build()
        with vitals.watch(model, optimizer, dir=tmp_path_factory.mktemp("case")) as run:
            by_name[name].train(model, optimizer, run.log)
        return run.path, final_state(model)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield lambda case: train(case.name)
    torch.set_num_threads(threads)


@pytest.mark.one_in(2)
@each([case for case in CASES if case.expect])
def test_a_fault_is_among_the_first_two_alarms(case, watched):
    findings = vitals.load(watched(case)[0]).findings
    alarms = [finding for finding in findings if finding.is_alarm]
    # A batch that never changed may be full-batch training, so a note is enough for it.
    candidates = findings if case.name == "same_batch_every_step" else alarms[:2]
    assert any(matches(finding, case.expect) for finding in candidates), findings
    assert len(alarms) <= 3


@each([case for case in CASES if not case.expect])
def test_a_healthy_run_raises_no_alarm(case, watched):
    assert [str(f) for f in vitals.load(watched(case)[0]).findings if f.is_alarm] == []


@each([case for case in SCRIPTS if "op" in (case.expect or {})])
def test_a_nan_is_traced_to_its_op_and_line(case, watched):
    finding = next(f for f in vitals.load(watched(case)[0]).findings if matches(f, case.expect))
    assert any(op in (finding.op or "").lower() for op in as_list(case.expect["op"]))
    assert f"{case.name}.py" in (finding.source or "")


@pytest.mark.one_in(3)
@each(CASES)
def test_watching_leaves_the_result_bit_identical(case, watched):
    _, state = watched(case)
    model, optimizer = case.build()
    case.train(model, optimizer, lambda **_: None)
    assert all(torch.equal(a, b) for a, b in zip(final_state(model), state, strict=True))


@each(CASES)
def test_the_rules_find_the_same_offline(case, watched):
    path, _ = watched(case)
    assert check(path) == vitals.load(path).findings


def test_every_kind_has_a_faulty_case():
    needing_processes = {
        "replica_drift",
        "duplicate_data",
        "stall",
        "memory_growth",
        "out_of_memory",
        "straggler",
        "data_bound",
        "slowdown",
        "reward_collapse",
        "entropy_collapse",
        "kl_runaway",
        "zero_advantage",
    }  # which have tests of their own
    kinds = {case.expect["kind"] for case in CASES if case.expect}
    kinds |= {case.kind for case in experiment_cases.CASES if case.kind}
    assert kinds == set(KINDS) - needing_processes
    assert {rule.kind for rule in vitals.rules.defaults()} == set(KINDS)
