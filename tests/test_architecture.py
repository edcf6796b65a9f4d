import graphlib
import re
import sys
from pathlib import Path

import grimp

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
    assert rows == layers


def test_the_files_that_are_named_exist():
    named = re.findall(r"`([\w/]+\.(?:py|js))`", PAGE)
    assert named
    assert [name for name in named if not any((ROOT / "src").rglob(name))] == []


def test_no_modules_import_each_other_in_a_cycle():
    graph = grimp.build_graph("tensorvitals", exclude_type_checking_imports=True, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 400
