"""The kinds of the facts that describe what the loss was given."""

from collections.abc import Mapping
from typing import Any

LABEL_OFFSET = "label_offset"
SEVERAL_OFFSETS = "several_offsets"
END_TOKEN = "end_token"
FROZEN_ROWS = "frozen_rows"
PADDING_TARGETS = "padding_targets"
NO_LABELS = "no_labels"


def is_double_shift(seen: Mapping[str, Any]) -> bool:
    """Return whether a `label_offset` skips one token, with no sign of an extra head."""
    may_be_extra = any(map(seen.get, ("is_extra_head", "trains_only_heads", "has_other_loss")))
    return seen["offset"] == 2 and not may_be_extra
