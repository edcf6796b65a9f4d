"""What the shades of a leak map mean, in a real browser."""

from playwright.sync_api import expect
from recorded import finding, record, start


def test_an_output_with_no_target_that_sees_the_future_has_its_own_shade(visit, tmp_path):
    writer = start(tmp_path, world_size=1)
    record(writer, range(4))
    writer.add_finding(finding(kind="future_leak", severity="warning"))
    # Only position 1 has a target.
    data = {"kind": "future_leak", "where": "stem", "unit": "position", "edges": [0, 1, 2, 3]}
    data |= {"moved": [None, None, [1, 1, 1]], "forbidden": ["", "", "010"]}
    writer.add_event("fact", {"kind": "leak_map", "step": 3, "data": data})
    writer.close(last_step=3)
    picture = visit(tmp_path).locator(".leak-map")
    for shade in ("exempt", "leak", "allowed"):
        expect(picture.locator(f"rect.{shade}")).to_have_count(1)
    expect(picture.locator(".key")).to_contain_text("sees the future, but has no target")
    picture.locator("svg").press("ArrowUp")
    expect(picture.locator(".readout")).to_contain_text("It has no target, so it may.")


def test_an_input_whose_change_reshapes_the_output_is_shown_as_not_measured(visit, tmp_path):
    writer = start(tmp_path, world_size=1)
    record(writer, range(4))
    writer.add_finding(finding(kind="sample_leak", severity="warning"))
    data = {"kind": "sample_leak", "where": "stem", "unit": "sample", "edges": [0, 1, 2]}
    data |= {"moved": [[1, 0.5], None], "forbidden": ["01", ""]}
    writer.add_event("fact", {"kind": "leak_map", "step": 3, "data": data})
    writer.close(last_step=3)
    picture = visit(tmp_path).locator(".leak-map")
    expect(picture.locator("rect.leak")).to_have_count(1)
    expect(picture.locator(".key")).to_contain_text("not measured")
    picture.locator("svg").press("ArrowRight")
    expect(picture.locator(".readout")).to_have_text("Not measured.")
