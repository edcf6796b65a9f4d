"""What goes into a store comes out the same, or is refused by row and field."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tensorvitals as vitals
from tensorvitals.samples import Writer, load

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def stored(path, schema=None, **columns):
    with Writer(path, schema) as writer:
        writer.add_batch(columns)
    return load(path)


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        *((name, [int(np.iinfo(name).min), int(np.iinfo(name).max), 1]) for name in INTEGERS),
        ("bool", [True, False, True]),
        ("float32", [-0.0, float("nan"), float("-inf"), 2.0**-149, 0.5]),
        ("float64", [-0.0, 0.0, float("nan"), float("inf"), 5e-324, 0.1]),
        ("string", ["", "naïve 猫 🐈", "a\0b\0", "x" * 100_000]),
        ("bytes", [b"", b"\0\0", bytes(range(256))]),
    ],
)
@pytest.mark.parametrize("gaps", [[], [None]])
def test_plain_values_come_back_exactly(tmp_path, kind, values, gaps):
    values = gaps + values + gaps
    samples = stored(tmp_path, {"x": kind}, x=values)
    assert [repr(row["x"]) for row in samples] == list(map(repr, values))
    assert list(map(repr, samples.column("x").tolist())) == list(map(repr, values))


@settings(max_examples=60)
@given(st.data())
def test_arrays_come_back_with_their_dtype_shape_and_values(tmp_path_factory, data):
    dtype = data.draw(st.sampled_from([*INTEGERS, "bool", "float16", "float32", "float64"]))
    declared = data.draw(st.lists(st.integers(-1, 3), min_size=1, max_size=3))
    shapes = st.tuples(*(st.integers(0, 4) if n == -1 else st.just(n) for n in declared))
    values = data.draw(st.lists(st.none() | arrays.arrays(dtype, shapes), min_size=1, max_size=6))
    path = tmp_path_factory.mktemp("arrays")
    with Writer(path, {"x": (dtype, declared)}) as writer:
        for value in values:
            writer.add(x=value)
            if data.draw(st.booleans()):
                writer.commit()
    for row, value in zip(load(path), values, strict=True):
        np.testing.assert_array_equal(row["x"], value, strict=True)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"])
def test_an_image_keeps_its_mode_and_pixels(tmp_path, mode):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    picture = PIL.Image.fromarray(pixels if mode != "I;16" else pixels[..., 0] * np.uint16(257))
    picture = picture.convert(mode)
    found = stored(tmp_path, image=[picture])[0]["image"]
    assert found.mode == mode
    assert np.array_equal(found, picture)
    assert np.array_equal(found.convert("RGB"), picture.convert("RGB"))


def test_a_batch_of_tensors_becomes_an_image_for_each_row(tmp_path):
    pixels = torch.arange(2 * 3 * 5 * 6, dtype=torch.uint8).view(2, 3, 5, 6)
    marked = stored(tmp_path / "marked", image=vitals.Image(pixels / 255))
    declared = stored(tmp_path / "declared", {"image": "image"}, image=pixels)
    for samples in (marked, declared):
        assert np.array_equal([row["image"] for row in samples], pixels.permute(0, 2, 3, 1))


@pytest.mark.parametrize(
    ("column", "kind"),
    [
        ([1, 2], "int64"),
        ([1, 0.5], "float64"),
        ([0, torch.tensor(0.5)], "float64"),
        ([np.float32(1), 0.1], "float64"),
        ([None, "a"], "string"),
        (np.array(["a", "b"]), "string"),
        ([b"a", bytearray(b"b")], "bytes"),
        (torch.tensor([True, False]), "bool"),
        (torch.ones(2, requires_grad=True), "float32"),
        (torch.ones(2).half(), "float32"),
        (torch.ones(2, 3).bfloat16(), ("bfloat16", (3,))),
        (np.ones((2, 3, 4), ">i2"), ("int16", (3, 4))),
        ([np.ones((3, 1), "uint8"), np.ones((3, 2), "uint8")], ("uint8", (3, -1))),
        ([[], [1, 2]], ("int64", (-1,))),
        ([[1, 2], [0.5, 1]], ("float64", (2,))),
    ],
)
def test_the_first_batch_tells_the_schema(tmp_path, column, kind):
    def plain(value):
        return value.tolist() if hasattr(value, "tolist") else value

    samples = stored(tmp_path, x=column)
    assert samples.schema == {"x": kind}
    assert [plain(row["x"]) for row in samples] == list(map(plain, column))


def test_values_are_copied_when_added_and_when_read(tmp_path):
    reused = np.zeros((1, 2))
    with Writer(tmp_path) as writer:
        writer.add_batch(x=reused)
        reused += 1
        writer.add(x=reused[0])
        reused += 1
    samples = load(tmp_path)
    samples[0]["x"][:] = 9
    assert samples.column("x").tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ("int64", 1, 1.5),
        ("int64", 1, "1"),
        ("int64", 1, True),
        ("int64", 1, 2**63),
        ("int64", 1, 2**70),
        ("int64", 1, [1]),
        ("uint8", 1, -1),
        ("uint8", 1, 256),
        ("bool", True, 1),
        ("float32", 1.0, 1e39),
        ("float32", 1.0, 2**24 + 1),
        ("float64", 1.0, 2**53 + 1),
        ("float64", 1.0, 1j),
        ("string", "a", b"a"),
        ("string", "a", "\ud800"),
        ("bytes", b"a", "a"),
        ("image", PIL.Image.new("L", (2, 2)), PIL.Image.new("CMYK", (2, 2))),
        ("image", PIL.Image.new("L", (2, 2)), np.zeros((2, 2))),
        (("int8", (2,)), [1, 2], [1, 2, 3]),
        (("int8", (2,)), [1, 2], [1, 200]),
        (("int8", (-1, -1)), [[1]], [[1], [1, 2]]),
        (("float32", (1,)), [0.5], np.array([0.1])),
        (("float64", (1,)), [0.5], np.ma.array([0.1], mask=[True])),
    ],
)
def test_a_misfit_names_its_row_and_field_and_its_call_adds_nothing(tmp_path, kind, good, bad):
    with Writer(tmp_path, {"id": "int64", "x": kind}) as writer:
        writer.add_batch(id=[0, 1], x=[good, good])
        with pytest.raises(vitals.Error, match="Row 3, field 'x'"):
            writer.add_batch(id=[7, 8], x=[good, bad])
        with pytest.raises(vitals.Error, match="Row 2, field 'x'"):
            writer.add(id=9, x=bad)
        writer.add(id=2, x=good)
    assert load(tmp_path).column("id").tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": [1]}, "Row 1 lacks the field 'b'"),
        ({"a": [1], "b": ["x"], "c": [1]}, "Row 1 has the field 'c'"),
        ({"a": [1, 2], "b": ["x"]}, "Row 2 lacks the field 'b'"),
        ({"a": [1, 2], "b": "xy"}, "Row 1, field 'b'.*not a single str"),
        ({"a": [0.5], "b": ["x"]}, "Row 1, field 'a'"),
    ],
)
def test_an_inferred_schema_binds_the_next_writer_too(tmp_path, columns, message):
    stored(tmp_path, a=[1], b=["x"])
    with Writer(tmp_path, append=True) as writer, pytest.raises(vitals.Error, match=message):
        writer.add_batch(columns)


@pytest.mark.parametrize(
    ("value", "message"),
    [(None, "declare a schema"), (Path("a"), "string, bytes.*not .*Path"), ({}, "not dict")],
)
def test_a_value_that_tells_no_type_is_refused(tmp_path, value, message):
    with pytest.raises(vitals.Error, match=f"Row 0, field 'x'.*{message}"):
        stored(tmp_path, x=[value])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schema": {"x": "int"}}, "'x' cannot have the type 'int'"),
        ({"schema": {"x": ("string", (2,))}}, "'x' cannot have the type"),
        ({"schema": {"": "int64"}}, "printable"),
        ({"schema": ["x"]}, "maps fields to types"),
        ({"schema": {"x": "image"}, "index": ["x"]}, "An index takes"),
        ({"schema": {"x": "int64"}, "index": "y"}, "no field 'y'"),
        ({"schema": {"x": "int64"}, "index": 5}, "no field 5"),
        ({"shard_mb": 0}, "shard_mb"),
    ],
)
def test_a_wrong_argument_raises_before_the_folder_is_made(tmp_path, options, message):
    with pytest.raises(vitals.Error, match=message):
        Writer(tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()
