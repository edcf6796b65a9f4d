"""The dotted names of modules and parameters, and the patterns that choose among names."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase


def owner(name: str) -> str:
    return name.rpartition(".")[0]


def lineage(name: str) -> Iterator[str]:
    """Yield the name, then each module around it, ending with the model, whose name is ""."""
    yield name
    while name:
        yield (name := owner(name))


def is_within(name: str, module: str) -> bool:
    return not module or name == module or name.startswith(f"{module}.")


def matches(name: str, patterns: Iterable[str | re.Pattern[str]]) -> bool:
    """A name matches itself even if it has brackets. A regex may match any part of it."""
    return any(
        name == p or fnmatchcase(name, p) if isinstance(p, str) else p.search(name)
        for p in patterns
    )


def is_under(name: str, patterns: Iterable[str]) -> bool:
    """Like `matches`, but a pattern also takes in everything under what it names."""
    return any(name == p or fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in patterns)


def differing_prefixes(name: str, other: str) -> tuple[str, str]:
    """Drop the parts that two names end with: "a.fc.weight" and "b.fc.weight" give "a" and "b"."""
    while name and other and name.rpartition(".")[2] == other.rpartition(".")[2]:
        name = owner(name)
        other = owner(other)
    return name, other
