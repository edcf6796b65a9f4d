"""What a rule is."""

from collections.abc import Iterable
from typing import Any, ClassVar

from tensorvitals.findings import Finding
from tensorvitals.records import Fact
from tensorvitals.rules.block import Block


class Rule:
    """Set `kind`, and override `check` or `notice`. Each run works on a copy of its own."""

    kind: ClassVar[str]

    def check(self, block: Block) -> Iterable[Finding]:
        """Judge the next few steps. Every step comes in exactly one block."""
        return ()

    def notice(self, fact: Fact) -> Iterable[Finding]:
        """Judge something at once, while its step is still running."""
        return ()

    def finding(self, *, severity: str = "warning", advice: str = "", **fields: Any) -> Finding:
        return Finding(kind=self.kind, severity=severity, advice=advice, **fields)
