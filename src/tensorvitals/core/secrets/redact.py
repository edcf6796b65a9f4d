"""Masks secrets in text, configs and command lines before they are stored, printed or sent."""

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

from tensorvitals.core.secrets.assignments import mask_assignments
from tensorvitals.core.secrets.calls import mask_calls
from tensorvitals.core.secrets.commands import MAX_ARGUMENTS, mask_commands
from tensorvitals.core.secrets.setting_names import Secrecy, is_readable, is_secret, secrecy_of
from tensorvitals.core.secrets.shapes import MASK, mask_shapes

_SHORTEST_BARE_SECRET = 8
_NAME = re.compile(r"[\w.+/-]+")
_SWITCH = re.compile(r"(?i:true|false|none|null)")
# Most strings are names of layers, which have neither a separator nor a long word.
_MAY_HOLD_SECRET = re.compile(r"[^\w.]|[A-Za-z0-9]{11}")

_remembered: set[str] = set()
# For each masked name, the names that gave it, and their numbers in order of appearance.
_masked_names: dict[str, dict[str, int]] = {}


def redact_text(text: str) -> str:
    """Return text with `***` in place of each secret. The time is linear in its length.

    A secret is recognised by its shape, by the name that the text gives it, by its place in a call
    or a command, or by its value if that is in a secret environment variable or was passed to
    `remember_secrets`.
    """
    return _Redactor().text(text)


@functools.lru_cache(maxsize=1 << 16)
def redact_name(name: str) -> str:
    """Mask the name of a series. Names that differ only in their secrets get " (2)" and so on.

    A hash would be the same in every process, but would let a weak password be guessed.
    """
    if (masked := redact_text(name)) == name:
        return name
    numbers = _masked_names.setdefault(masked, {})
    number = numbers.setdefault(name, len(numbers) + 1)
    return masked if number == 1 else f"{masked} ({number})"


def redact_strings(value: Any) -> Any:
    """Return a copy of nested dicts, lists and tuples with `redact_text` applied to each string.

    Keys are kept and say nothing about their values, since they may be names of layers or metrics.
    """
    return _Redactor().strings(value)


def redact_config(value: Any, name: str = "") -> Any:
    """Return a copy of a setting called `name`, masked by its keys and by how its strings look.

    Dicts, lists and tuples are searched at any depth. Objects of other types are kept as they are,
    unless their name marks a secret.
    """
    return _Redactor().config(value, name)


def redact_command(arguments: Sequence[str]) -> list[str]:
    """Return the arguments of a command line, without the values of its secret options."""
    return _Redactor().command(arguments)


def remember_secrets(value: Any, name: str = "") -> None:
    """Mask the secrets of a config or command line from now on, also where text repeats them bare.

    An error such as "invalid value 3f9a..." gives a key neither a name nor a known shape.
    """
    if isinstance(value, dict):
        for key, item in value.items():
            remember_secrets(item, _name_inside(value, str(key), name))
    elif isinstance(value, list | tuple):
        for before, item in zip(["", *value], value, strict=False):
            is_flag = isinstance(before, str) and before.startswith("-") and "=" not in before
            remember_secrets(item, before if is_flag else name)
    elif isinstance(value, str):
        if secrecy_of(name) is not Secrecy.CERTAIN or value.startswith("-"):
            name, _, value = value.partition("=")
        if _NAME.fullmatch(name) and secrecy_of(name) is Secrecy.CERTAIN and _is_unique(value):
            _remembered.add(value)


class _Redactor:
    """Serves one call, so that the environment is read once and a repeated string masked once."""

    def __init__(self) -> None:
        self._known: list[str] | None = None
        self._masked: dict[str, str] = {}

    def text(self, text: str) -> str:
        if text not in self._masked:
            if self._known is None:
                self._known = _known_secrets()
            masked = text
            for secret in self._known:
                masked = masked.replace(secret, MASK)
            if _MAY_HOLD_SECRET.search(masked):
                masked = mask_assignments(mask_calls(mask_commands(mask_shapes(masked))))
            self._masked[text] = masked
        return self._masked[text]

    def strings(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {key: self.strings(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)([self.strings(item) for item in value])
        return value

    def config(self, value: Any, name: str) -> Any:
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):
            return MASK if _is_secret_string(name, value) else self._setting(value, name)
        if isinstance(value, int | float):
            return MASK if secrecy_of(name) and is_secret(name, str(value)) else value
        if secrecy_of(name) is Secrecy.CERTAIN:
            return MASK
        if isinstance(value, dict):
            return {
                self.strings(key): self.config(item, _name_inside(value, str(key), name))
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            items = [self.config(item, name) for item in value]
            if all(isinstance(item, str) for item in items):
                items = [items[0], MASK] if _is_secret_pair(items) else self.command(items)
            return items if isinstance(value, list) else tuple(items)
        return value

    def command(self, arguments: Sequence[str]) -> list[str]:
        masked: list[str] = []
        flag = ""
        for argument in arguments:
            if not argument.startswith("--") and _is_secret_string(flag, argument):
                masked.append(MASK)
                # An option with a plural name takes several values.
                flag = flag if flag.endswith("s") else ""
                continue
            name, equals, value = argument.partition("=")
            is_assignment = bool(equals and _NAME.fullmatch(name))
            if is_assignment and _is_secret_string(name, value):
                masked.append(f"{name}={MASK}")
            else:
                text = _mask_login_argument(masked[-MAX_ARGUMENTS:], argument)
                masked.append(self._setting(text, name if is_assignment else flag))
            flag = argument if argument.startswith("-") and not equals else ""
        return masked

    def _setting(self, text: str, name: str) -> str:
        """The whole path of a URL is a secret if the name says that it is a webhook."""
        if "webhook" in name.lower():
            text = re.sub(r"(://[^/\s]{1,300}/)\S+", rf"\1{MASK}", text)
        return self.text(text)


def _mask_login_argument(before: list[str], argument: str) -> str:
    """Mask an argument that the ones before it mark as a secret, as in `wandb login KEY`."""
    prefix = " ".join([*before, ""])
    word = argument.partition(" ")[0]  # a secret may have spaces, and is masked to the end
    masked = mask_commands(prefix + word)
    is_secret_here = masked.startswith(prefix) and masked != prefix + word
    return masked[len(prefix) :] if is_secret_here else argument


def _known_secrets() -> list[str]:
    """Return the values that are masked anywhere, longest first."""
    names = [name for name in list(os.environ) if secrecy_of(name) is Secrecy.CERTAIN]
    values = filter(_is_unique, (os.environ.get(name, "") for name in names))
    return sorted([*values, *_remembered], key=len, reverse=True)


def _is_unique(value: str) -> bool:
    """Return whether a value cannot also be an ordinary word, number or path."""
    if len(value) < _SHORTEST_BARE_SECRET or value.isdigit() or value.startswith(("/", "~", ".")):
        return False
    return not all(map(is_readable, value.split()))


def _is_secret_string(name: str, value: str) -> bool:
    return is_secret(name, value) and not _SWITCH.fullmatch(value)


def _name_inside(mapping: dict[Any, Any], key: str, parent: str) -> str:
    """Return the name that decides about `mapping[key]`, such as `wandb.key` for `key`."""
    if key == "value" and isinstance(mapping.get("name"), str):
        return str(mapping["name"])
    if "webhook" in parent.lower() and key.lower() == "url":
        return parent
    candidates = [key]
    if key.lower() in ("key", "keys", "token", "tokens"):
        candidates.append(f"{parent}.{key}")
    elif secrecy_of(parent) is not Secrecy.NONE:
        # Such as tokens={"github": ...}
        candidates += [f"{key}.{parent}", "key"]
    return max(candidates, key=secrecy_of)


def _is_secret_pair(items: list[str]) -> bool:
    """Return whether a list is a pair such as `("X-Api-Key", ...)`."""
    if len(items) != 2 or not _NAME.fullmatch(items[0]):
        return False
    return secrecy_of(items[0]) is Secrecy.CERTAIN and not is_readable(items[1])
