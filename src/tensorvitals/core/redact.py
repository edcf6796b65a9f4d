"""Masks secrets in text, configs and command lines before they are stored, printed or sent."""

import os
import re
from collections.abc import Sequence
from typing import Any

from tensorvitals.core.secret_assignments import mask_assignments
from tensorvitals.core.secret_names import Secrecy, is_readable, is_secret, secrecy_of
from tensorvitals.core.secret_shapes import MASK, mask_shapes

__all__ = ["MASK", "redact_command", "redact_config", "redact_strings", "redact_text"]

_SHORTEST_BARE_SECRET = 8
_NAME = re.compile(r"[\w.+/-]+")
_SWITCH = re.compile(r"(?i:true|false|none|null)")


def redact_text(text: str) -> str:
    """Return text with `***` in place of each secret. The time is linear in its length.

    A secret is recognised by its shape, by the name that the text gives it, or by being the value
    of an environment variable with a secret name. Masking twice changes nothing more.
    """
    return _redact(text, _environment_secrets())


def redact_strings(value: Any) -> Any:
    """Return a copy of nested dicts, lists and tuples with `redact_text` applied to each string.

    Keys are kept and say nothing about their values, since they may be names of layers or metrics.
    """
    return _redact_strings(value, _environment_secrets())


def redact_config(value: Any, name: str = "") -> Any:
    """Return a copy of a setting called `name`, masked by its keys and by how its strings look.

    Dicts, lists and tuples are searched at any depth. Objects of other types are kept as they are,
    unless their name marks a secret.
    """
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return (
            MASK
            if is_secret(name, value) and not _SWITCH.fullmatch(value)
            else _redact_setting(value, name)
        )
    if isinstance(value, int | float):
        return MASK if is_secret(name, str(value)) else value
    if secrecy_of(name) is Secrecy.CERTAIN:
        return MASK
    if isinstance(value, dict):
        return {
            redact_strings(key): redact_config(item, _name_inside(value, str(key), name))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [redact_config(item, name) for item in value]
        if all(isinstance(item, str) for item in items):
            items = redact_command(items)
        if _is_secret_pair(items):
            items[1] = MASK
        return items if isinstance(value, list) else tuple(items)
    return value


def redact_command(arguments: Sequence[str]) -> list[str]:
    """Return the arguments of a command line, without the values of its secret options."""
    masked = []
    flag = ""
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if flag and not argument.startswith("--") and redact_config(argument, flag) == MASK:
            masked.append(MASK)
            # An option with a plural name takes several values.
            flag = flag if flag.endswith("s") else ""
            continue
        if equals and _NAME.fullmatch(name) and redact_config(value, name) == MASK:
            masked.append(f"{name}={MASK}")
        else:
            masked.append(_redact_setting(argument, name if equals else flag))
        flag = argument if argument.startswith("-") and not equals else ""
    return masked


def _redact(text: str, known: list[str]) -> str:
    for secret in known:
        text = text.replace(secret, MASK)
    return mask_assignments(mask_shapes(text))


def _redact_strings(value: Any, known: list[str]) -> Any:
    if isinstance(value, str):
        return _redact(value, known)
    if isinstance(value, dict):
        return {key: _redact_strings(item, known) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_redact_strings(item, known) for item in value)
    return value


def _environment_secrets() -> list[str]:
    """Return the secrets in the environment, longest first. Many have no shape, such as W&B's."""
    names = [name for name in list(os.environ) if secrecy_of(name) is Secrecy.CERTAIN]
    values = [os.environ.get(name, "") for name in names]
    secrets = [
        value
        for value in values
        if len(value) >= _SHORTEST_BARE_SECRET
        and not (is_readable(value) or value.isdigit() or value.startswith(("/", "~", ".")))
    ]
    return sorted(secrets, key=len, reverse=True)


def _redact_setting(text: str, name: str) -> str:
    """Mask a string. The whole path of a URL is a secret if the name says that it is a webhook."""
    if "webhook" in name.lower():
        text = re.sub(r"(://[^/\s]{1,300}/)\S+", rf"\1{MASK}", text)
    return redact_text(text)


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


def _is_secret_pair(items: list[Any]) -> bool:
    """Return whether a list is a pair such as `("X-Api-Key", ...)`."""
    if len(items) != 2 or not all(isinstance(item, str) for item in items):
        return False
    name, value = items
    is_name = _NAME.fullmatch(name) and secrecy_of(name) is Secrecy.CERTAIN
    return bool(is_name) and not is_readable(value)
