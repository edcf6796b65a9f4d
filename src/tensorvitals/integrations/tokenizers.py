"""Finds a script's tokenizer, to show token ids as text."""

import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tensorvitals.core.interrupts import suppress

# Libraries whose tokenizers decode a list of ids, by the name of a base class.
_TOKENIZERS = {
    "PreTrainedTokenizerBase": {"skip_special_tokens": False},
    "Tokenizer": {"skip_special_tokens": False},
    "Encoding": {},
    "SentencePieceProcessor": {},
}
_PACKAGES = ("transformers", "tokenizers", "tiktoken", "sentencepiece")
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
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if kind.__module__ != "builtins"}
    for name, options in _TOKENIZERS.items():
        matching = {kind for kind in kinds if _has_base(kind, name)}
        for tokenizer in (value for value in objects if type(value) in matching):
            yield lambda token, t=tokenizer, o=options: t.decode([token], **o)  # type: ignore[misc]
    # A character-level script keeps a table, as a global or in a dict of its metadata.
    script = vars(sys.modules["__main__"])
    for namespace in (script, *(value for value in script.values() if type(value) is dict)):
        for table in map(namespace.get, _TABLES):
            if isinstance(table, Mapping | list):
                yield table.__getitem__


def _has_base(kind: type, name: str) -> bool:
    return any(
        base.__name__ == name and str(base.__module__).startswith(_PACKAGES)
        for base in type.mro(kind)
    )
