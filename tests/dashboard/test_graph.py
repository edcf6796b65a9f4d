import itertools

import pytest
import torch
from dashboard.browsing import settle
from playwright.sync_api import expect
from torch import nn

import tensorvitals as vitals
from tensorvitals.analysis.graph.tree import outline
from tensorvitals.analysis.open_path import open_reader

HOSTILE = "<img src=x onerror=alert(1)>"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.late, self.early = nn.Linear(4, 4), nn.Linear(4, 4)
        self.floor = 0.0

    def forward(self, x):
        squares = self.early(x).square() + 1
        roots = torch.sqrt(squares - self.floor)
        return x + self.late(roots)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(12))
        self.shared = nn.Tanh()
        self.add_module(HOSTILE, nn.Linear(4, 4))

    def forward(self, x):
        aside, x = getattr(self, HOSTILE)(x), self.shared(x)
        for block in self.blocks:
            x = block(x)
        return self.shared(x) + aside


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    for name in ("traced", "untraced"):
        torch.manual_seed(0)
        model, x = Net(), torch.randn(2, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        with vitals.watch(
            model, optimizer, dir=folder, name=name, dump=0 if name == "traced" else None
        ):
            for step in range(4):
                model.blocks[9].floor = 1e9 if step == 3 else 0.0
                optimizer.zero_grad()
                model(x).sum().backward()
                optimizer.step()
    with vitals.start(dir=folder, name="numbers") as run:
        run.log(loss=1.0)
    return folder


def node(page, name):
    return page.locator(f'.handle[data-key="{name}"]')


@pytest.mark.slow
def test_without_a_trace_modules_follow_the_order_they_ran_in_not_their_definition(runs):
    found = outline(open_reader(runs / "untraced"))
    parts = {part.name: part for part in found.parts}
    assert (found.basis, found.culprit) == ("ran", "blocks.9")
    assert parts["blocks.0.late"].inputs == ["blocks.0.early"]
    assert found.downstream == [
        f"blocks.{n}.{leaf}" for n in (10, 11) for leaf in ("early", "late")
    ]


def test_the_culprits_op_is_marked_in_sight_with_only_what_it_reaches_tinted(visit, runs):
    page = visit(runs, view="graph", run="traced")
    culprit = page.locator(".culprit > .handle")
    expect(culprit).to_have_attribute("data-key", "blocks.9/sqrt")
    expect(culprit).to_be_in_viewport()
    expect(page.locator("aside .node")).to_contain_text("test_graph.py:")
    tinted = page.locator(".downstream > .handle").evaluate_all(
        "all => all.map(e => e.dataset.key)"
    )
    assert {"blocks.9.late", "blocks.10", "shared"} <= set(tinted)
    assert not {"blocks.9.early", "blocks.8", HOSTILE} & set(tinted)

    boxes = page.locator(".handle > rect").evaluate_all(
        "all => all.map(e => e.getBoundingClientRect())"
    )
    for a, b in itertools.combinations(boxes, 2):
        across = min(a["right"], b["right"]) - max(a["left"], b["left"])
        assert min(across, min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])) <= 0
    path = ["blocks.8", "blocks.9.early", "blocks.9/sqrt", "blocks.9.late", "blocks.10"]
    tops = [node(page, name).bounding_box()["y"] for name in path]
    assert tops == sorted(set(tops))


@pytest.mark.slow
def test_the_keyboard_folds_and_chooses_and_the_url_restores_it(visit, runs):
    page = visit(runs, view="graph", run="traced")
    node(page, "blocks.2").press("Space")
    expect(node(page, "blocks.2")).to_have_attribute("aria-expanded", "true")
    settle(page)
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator("aside .node h2")).to_have_text("blocks.2.early")
    expect(page.locator("aside .node")).to_contain_text("blocks.2.early.weight")
    settle(page)
    node(page, "blocks.9").locator(".toggle").click()
    expect(page.locator(".culprit > .handle")).to_contain_text("culprit inside")
    page.reload()
    expect(page.locator(".culprit > .handle")).to_have_attribute("data-key", "blocks.9")
    expect(page.locator(".chosen > .handle")).to_have_attribute("data-key", "blocks.2.early")

    settle(page)
    node(page, HOSTILE).click()
    expect(page.locator("aside .node h2")).to_have_text(HOSTILE)
    expect(page.locator("main img")).to_have_count(0)
    page.get_by_role("link", name="Its tensors").click()
    expect(page.locator(".inspector h2")).to_contain_text(HOSTILE)


@pytest.mark.slow
def test_a_run_without_a_trace_says_so_and_still_marks_the_culprit(visit, runs):
    page = visit(runs, view="graph", run="untraced")
    expect(page.locator(".caption")).to_contain_text("No traced graph")
    expect(page.locator(".culprit > .handle")).to_have_attribute("data-key", "blocks.9")
    expect(page.locator(".culprit > .handle")).to_be_in_viewport()
    link = page.get_by_role("link", name="Open in Layers").get_attribute("href")
    assert {"view=layers", "layer=blocks.9"} <= set(link[1:].split("&"))
    page.evaluate("location.hash = 'view=graph&run=numbers'")
    expect(page.locator("main .notice")).to_contain_text("watched no model")
