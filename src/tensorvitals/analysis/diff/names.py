"""Matches each layer of run A to its counterpart in run B."""

from collections.abc import Mapping
from difflib import SequenceMatcher

from tensorvitals.store.format.jsonl import Document


class NameMatcher:
    """Matches layers by `rename`, then by name, then by position, type and shape."""

    def __init__(self, a: Document, b: Document, rename: Mapping[str, str]) -> None:
        self._rename = rename
        self._a, self._b = ({m["name"]: m for m in one.get("modules", ())} for one in (a, b))
        self._partners = self._match_modules()
        for name, partner in list(self._partners.items()):
            self._partners |= self._match_parameters(self._a[name], self._b[partner])
        self.renamed = {
            name: partner
            for name, partner in self._partners.items()
            if name != partner and (name in self._a or _leaf(name) != _leaf(partner))
        }
        self._taken = set(self._partners.values())

    def in_b(self, name: str) -> str | None:
        """Return what B calls a module, parameter, buffer or attribute of A."""
        if (given := self.given(name)) is not None:
            return given
        if name in self._partners:
            return self._partners[name]
        owner = name.rpartition(".")[0]
        if owner in self._partners and name not in self._a:
            name = _join(self._partners[owner], _leaf(name))
        elif owner in self._a and self._b:
            return None
        return None if name in self._taken else name

    def metric_in_b(self, name: str) -> str:
        return self._rename.get(name, name)

    def unknown(self) -> list[str]:
        """Return the keys of `rename` that name neither a layer of A nor a member of one."""
        owners = {key: key.rpartition(".")[0] for key in self._rename if key not in self._a}
        return [key for key, owner in owners.items() if not (owner and owner in self._a)]

    def given(self, name: str) -> str | None:
        """Apply the longest key of `rename` that is `name` or one of its ancestors."""
        above = name
        while above not in self._rename:
            if not above:
                return None
            above = above.rpartition(".")[0]
        return _join(self._rename[above], name[len(above) :].removeprefix("."))

    def _match_modules(self) -> dict[str, str]:
        a = self._a
        b = self._b
        partners = {name: given for name in a if (given := self.given(name)) in b and given}
        if "" in a and "" in b:
            partners.setdefault("", "")

        def unmatched() -> tuple[list[str], list[str]]:
            taken = set(partners.values())
            return [n for n in a if n not in partners], [n for n in b if n not in taken]

        def by_name() -> None:
            from_a, from_b = unmatched()
            shared = set(from_a) & set(from_b)
            partners.update({name: name for name in from_a if name in shared})

        # Inserting a layer into a Sequential shifts the later names, so they cannot be trusted.
        is_shifted = a.keys() != b.keys() and any(
            a[name]["type"] != b[name]["type"] for name in a.keys() & b.keys() if name
        )
        if not is_shifted:
            by_name()
        from_a, from_b = unmatched()
        kinds = [_kind(a[name]) for name in from_a], [_kind(b[name]) for name in from_b]
        for i, j, size in SequenceMatcher(None, *kinds, autojunk=False).get_matching_blocks():
            partners.update(zip(from_a[i : i + size], from_b[j : j + size], strict=True))
        by_name()
        return partners

    def _match_parameters(self, a: Document, b: Document) -> dict[str, str]:
        from_a, from_b = ({_leaf(p["name"]): p for p in m.get("parameters", ())} for m in (a, b))
        pairs = [(from_a.pop(leaf), from_b.pop(leaf)) for leaf in list(from_a) if leaf in from_b]
        if [p["shape"] for p in from_a.values()] == [p["shape"] for p in from_b.values()]:
            pairs += zip(from_a.values(), from_b.values(), strict=True)
        return {p["name"]: self.given(p["name"]) or q["name"] for p, q in pairs}


def _kind(module: Document) -> tuple[str, ...]:
    return module["type"], *(str(p["shape"]) for p in module.get("parameters", ()))


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _join(owner: str, leaf: str) -> str:
    return ".".join(filter(None, (owner, leaf)))
