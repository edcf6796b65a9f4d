"""What users rely on is listed in interface.txt, so that an addition or a break shows as a diff.

After a change that is meant: python tests/test_interface.py > tests/interface.txt
"""

import dataclasses
import difflib
import enum
import importlib
import inspect
import re
import subprocess
import sys
import typing
from functools import cached_property
from pathlib import Path

import typer

import tensorvitals as vitals
from tensorvitals.cli import COMMANDS
from tensorvitals.dashboard.api import all_routes

PINNED = Path(__file__).with_name("interface.txt")
CALLBACKS = ("tensorvitals.integrations.lightning", "tensorvitals.integrations.transformers")
PROTOCOLS = ("__call__", "__enter__", "__getitem__", "__iter__", "__len__")
HEAVY = {"duckdb", "numpy", "pyarrow", "rich", "torch"}


def is_ours(kind):
    return kind.__module__.startswith("tensorvitals.")


def signature(function):
    """Leaves out types, which each Python prints in its own way."""
    found = inspect.signature(function)
    bare = [one.replace(annotation=one.empty) for one in found.parameters.values()]
    text = str(inspect.Signature([one for one in bare if one.name not in ("self", "cls")]))
    return re.sub(r" at 0x\w+", "", text)


def members(kind):
    """Leaves out what comes from another library's base."""
    found = {}
    for base in reversed([base for base in kind.__mro__ if is_ours(base)]):
        found |= vars(base)
    if dataclasses.is_dataclass(kind):
        found |= {field.name: field for field in dataclasses.fields(kind)}
    return found


def class_lines(path, kind):
    own = members(kind)
    bases = [base.__name__ for base in kind.__mro__[1:] if is_public(base)]
    if issubclass(kind, vitals.rules.Rule) and kind is not vitals.rules.Rule:
        settings = ", ".join(f"{key}={value!r}" for key, value in kind.default_settings().items())
        yield f"{path}({settings}): kind {kind.kind}"
        return
    call = signature(kind) if own.keys() & {"__init__", "__new__"} else ""
    yield f"{path}{call}: {', '.join(['class', *bases])}"
    for name, member in sorted(own.items()):
        if name.startswith("_") and name not in PROTOCOLS:
            continue
        if any(name in members(base) for base in kind.__mro__[1:] if is_public(base)):
            continue
        is_method = inspect.isroutine(member) and not isinstance(member, cached_property)
        yield f"{path}.{name}{signature(getattr(kind, name)) if is_method else ''}"


def exported(module=vitals, path="vitals"):
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from exported(value, f"{path}.{name}")
        else:
            yield f"{path}.{name}", value


def is_public(kind):
    return any(value is kind for _, value in exported())


def python_lines():
    for path, value in exported():
        if inspect.isclass(value):
            yield from class_lines(path, value)
        else:
            yield f"{path}{signature(value) if callable(value) else ''}"


def callback_lines():
    for name in CALLBACKS:
        yield f"{name}.VitalsCallback{signature(importlib.import_module(name).VitalsCallback)}"


def choices(hint):
    kinds = (kind for kind in (hint, *typing.get_args(hint)) if isinstance(kind, enum.EnumMeta))
    return [member.value for kind in kinds for member in kind]


def command_lines():
    app = typer.Typer(add_completion=False)
    functions = {function.__name__: app.command()(function) for function in COMMANDS}
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        yield f"tensorvitals {name}"
        types = typing.get_type_hints(functions[name])
        for one in command.params:
            is_option = one.param_type_name == "option"
            words = [*one.opts, *one.secondary_opts] if is_option else [one.name.upper()]
            if is_option and not one.is_flag:
                words.append("|".join(choices(types[one.name])) or "VALUE")
            if one.multiple or one.nargs == -1:
                words.append("...")
            if one.required:
                words.append("(required)")
            elif one.default is not None and one.default is not False:
                words.append(f"(default {str(getattr(one.default, 'value', one.default))!r})")
            yield f"tensorvitals {name} {' '.join(words)}"


def interface():
    routes = (f"GET /api/{route}" for route in sorted(all_routes()))
    return [*python_lines(), *callback_lines(), *command_lines(), *routes]


def test_the_public_interface_is_the_pinned_one():
    pinned = PINNED.read_text(encoding="utf-8").splitlines()
    changes = list(difflib.unified_diff(pinned, interface(), "pinned", "now", lineterm="", n=0))
    assert not changes, "\n".join([*changes, __doc__])


def test_importing_the_package_loads_no_large_library():
    code = "import sys, tensorvitals; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert HEAVY.intersection(loaded) == set()


if __name__ == "__main__":
    print(*interface(), sep="\n")
