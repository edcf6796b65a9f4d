"""The kinds of the facts that describe what the loss was given."""

LABEL_OFFSET = "label_offset"
END_TOKEN = "end_token"
FROZEN_ROWS = "frozen_rows"
PADDING_TARGETS = "padding_targets"
NO_LABELS = "no_labels"
