"""Finds a script's tokenizer, to show token ids as text."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tensorvitals.core.interrupts import suppress
from tensorvitals.core.utils.heap import instances_of

_KEEP_SPECIAL = {"skip_special_tokens": False}
# The base classes of tokenizers that decode a list of ids, by module, with options for `decode`.
_TOKENIZERS: tuple[tuple[str, str, dict[str, bool]], ...] = (
    ("transformers.tokenization_utils_base", "PreTrainedTokenizerBase", _KEEP_SPECIAL),
    ("tokenizers", "Tokenizer", _KEEP_SPECIAL),
    ("tiktoken", "Encoding", {}),
    ("sentencepiece", "SentencePieceProcessor", {}),
)
_TABLES = ("itos", "id2token", "idx2word", "id_to_token", "idx_to_char", "int_to_char")


def decode_each(ids: list[int]) -> list[str] | None:
    """Return the text of each id, from the first tokenizer that knows them all."""
    for decode in _decoders():
        with suppress(Exception):
            pieces = [decode(token) for token in ids]
            if all(isinstance(piece, str) for piece in pieces):
                return pieces
    return None


def _decoders() -> Iterator[Callable[[int], Any]]:
    for module, name, options in _TOKENIZERS:
        base = getattr(sys.modules.get(module), name, None)
        for tokenizer in instances_of(base) if base else ():
            yield lambda token, t=tokenizer, o=options: t.decode([token], **o)  # type: ignore[misc]
    # A character-level script keeps a table, as a global or in a dict of its metadata.
    script = vars(sys.modules["__main__"])
    for namespace in (script, *(value for value in script.values() if type(value) is dict)):
        for table in map(namespace.get, _TABLES):
            if isinstance(table, Mapping | list):
                yield table.__getitem__
