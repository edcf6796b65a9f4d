import re
import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "ARCHITECTURE.md").read_text()


def test_the_packages_stand_in_the_order_that_the_linter_holds():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    layers = [layer.split(" | ") for layer in contracts["contracts"][0]["layers"]]
    rows = [re.findall(r"`(\w+)`", cell) for cell in re.findall(r"^\| (`.*?) \|", PAGE, re.M)]
    assert rows == layers[: layers.index(["torch_internals"]) + 1]


def test_the_files_that_are_named_exist():
    named = re.findall(r"`([\w/]+\.(?:py|js))`", PAGE)
    assert named
    assert [name for name in named if not any((ROOT / "src").rglob(name))] == []
