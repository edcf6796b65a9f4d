"""Adding a built-in rule takes three list entries. These tests name the one that is missing."""

import importlib
import inspect
import pkgutil

import pytest

from tensorvitals import rules
from tensorvitals.core.findings import KINDS, Finding
from tensorvitals.rules.engine import root_cause
from tensorvitals.rules.engine.runner import describe_rules
from tensorvitals.rules.watchpoints.base import Watchpoint


def defined_rules():
    for info in pkgutil.walk_packages(rules.__path__, f"{rules.__name__}."):
        for _, cls in inspect.getmembers(importlib.import_module(info.name), inspect.isclass):
            is_rule = issubclass(cls, rules.Rule) and not issubclass(cls, Watchpoint)
            if is_rule and cls.__module__ == info.name and "kind" in vars(cls):
                yield cls


@pytest.mark.parametrize("rule", list(defined_rules()), ids=lambda rule: rule.__name__)
def test_every_built_in_rule_is_in_every_list(rule):
    entries = {
        f"{rule.__name__} to BUILT_IN_RULES in rules/__init__.py": rule in rules.BUILT_IN_RULES,
        f"{rule.__name__!r} to __all__ in rules/__init__.py": rule.__name__ in rules.__all__,
        f"{rule.kind!r} to KINDS in core/findings.py": rule.kind in KINDS,
    }
    missing = [entry for entry, is_listed in entries.items() if not is_listed]
    assert not missing, f"Add {', and '.join(missing)}."


def test_no_list_names_a_kind_without_a_rule():
    kinds = {rule.kind for rule in defined_rules()}
    assert set(KINDS) <= kinds, "KINDS in core/findings.py has a kind that no rule has."
    linked = set(root_cause._EFFECTS).union(*root_cause._EFFECTS.values())
    assert linked <= kinds, "_EFFECTS in rules/engine/root_cause.py has a kind that no rule has."


def test_a_new_kind_needs_no_entry_among_the_root_causes(monkeypatch):
    monkeypatch.setattr(root_cause, "KINDS", (*KINDS, "new"))
    findings = [
        Finding(kind=kind, severity="warning", step=0, where="", message=kind, advice="")
        for kind in ("dead_units", "new")
    ]
    reported = []
    root_cause.RootCauseFilter(reported.append).submit(findings)
    assert reported == findings


def test_a_subclass_of_a_built_in_rule_is_not_stored_as_built_in():
    class Mine(rules.Plateau):
        pass

    assert describe_rules([Mine()]) == {"plateau": None}
