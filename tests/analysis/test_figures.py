import numpy as np
import pytest
from recorded import SERIES, describe, finding, rows_of, start, tensor

import tensorvitals as vitals
from tensorvitals.core.records import MetricsRecord

STEPS, FAULT = 12, 7


@pytest.fixture
def recording(tmp_path):
    writer = start(tmp_path, world_size=1)
    for step in range(STEPS):
        tensors = [tensor(step, index) for index in range(len(SERIES))]
        tensors[1][-1] = np.nan if step == FAULT else tensors[1][-1]
        writer.add_rows(rows_of(step, tensors))
        values = (np.nan if step == FAULT else 1 / (step + 1), step, -step)
        writer.add_metrics(MetricsRecord(step, 0.0, ("loss", "val/a", "val/<b>"), values))
    writer.add_finding(finding(step=FAULT))
    writer.close(last_step=STEPS - 1)
    return vitals.load(writer.path)


def rms_of_stem(steps):
    return [describe(tensor(step, 1))["rms"] for step in steps]


def test_by_default_it_is_the_loss_with_its_faults_and_alarms_marked(recording):
    figure = recording.plot()
    line, faults = figure.data
    expected = [np.nan if step == FAULT else 1 / (step + 1) for step in range(STEPS)]
    assert line.y == pytest.approx(expected, nan_ok=True)
    assert (list(faults.x), [shape.x0 for shape in figure.layout.shapes]) == ([FAULT], [FAULT])


def test_metrics_are_chosen_by_glob_and_steps_and_their_names_stay_text(recording):
    lines = recording.plot("val/*", steps="2-4").data
    assert {one.name: list(one.y) for one in lines} == {
        "val/a": [2, 3, 4],
        "val/&#60;b&#62;": [-2, -3, -4],
    }


def test_a_signal_gives_the_layer_map(recording):
    cells, faults = recording.plot(signal="output").data
    assert cells.y[0] == "stem"
    assert cells.customdata[0][:FAULT] == pytest.approx(rms_of_stem(range(FAULT)))
    assert (faults.name, list(faults.x), list(faults.y)) == ("NaN", [FAULT], ["stem"])


def test_a_layer_and_a_signal_give_its_curve(recording):
    (line,) = recording.plot("stem", signal="output", steps=range(5)).data
    assert line.y == pytest.approx(rms_of_stem(range(5)))


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["los"], {}, "Closest: loss"),
        ([["loss"]], {}, "takes names"),
        ([], {"signal": "update"}, "The run has input, output"),
        (["stem"], {"signal": "buffer"}, "It has output"),
        ([], {"signal": "output", "statistic": "median"}, "Choose from"),
        ([], {"rank": 3}, "rank takes"),
    ],
)
def test_what_cannot_be_drawn_says_what_can(recording, names, options, message):
    with pytest.raises(vitals.Error, match=message):
        recording.plot(*names, **options)
