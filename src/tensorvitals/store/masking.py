"""Keeps secrets out of the manifest, since run folders get shared."""

import re
from collections.abc import Sequence
from typing import Any

MASK = "***"

_SECRET_WORDS = {"password", "passwd", "passphrase", "secret", "credentials", "authorization"}
_SECRET_ENDINGS = ("apikey", "password", "authtoken", "accesstoken", "secretkey")
# "token" is a secret unless it is one of a vocabulary; "key" only when it is a key to something.
_VOCABULARY = {
    *("pad", "eos", "bos", "unk", "sep", "cls", "mask", "eot", "start", "end", "stop", "blank"),
    *("per", "next", "first", "last", "max", "min", "num", "special", "image", "class"),
}
_KEY_TO = {
    *("", "api", "access", "private", "auth", "license", "account", "client", "encryption"),
    *("wandb", "comet", "openai", "anthropic", "hf", "aws"),
}

_KNOWN_SHAPES = re.compile(
    r"(?<![A-Za-z0-9])(?:"
    r"hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}"
    r"|glpat-[\w-]{20,}|xox[abprs]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}"
    r"|wandb_v1_\w{20,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
)
_URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)[^/\s]+(?=@)")
_ASSIGNED_NAME = re.compile(r"""(?<![\w.-])([\w.-]+)(?:=|["']: ?)""")
_VALUE = re.compile(r"""'[^']*'|"[^"]*"|[^\s&,;)}]+""")


def mask_command(arguments: Sequence[str]) -> list[str]:
    masked = []
    follows_secret_flag = False
    for argument in arguments:
        name, equals, _ = argument.partition("=")
        names_secret = bool(re.fullmatch(r"[\w.+-]+", name)) and _is_secret_name(name)
        if follows_secret_flag and not argument.startswith("--"):
            masked.append(MASK)
            names_secret = False
        elif equals and names_secret:
            masked.append(f"{name}={MASK}")
        else:
            masked.append(_mask_text(argument))
        follows_secret_flag = names_secret and not equals and argument.startswith("-")
    return masked


def mask_config(value: Any, name: str = "") -> Any:
    """Mask a value of JSON's types, by the names of its keys and by what its strings look like."""
    if value is None or isinstance(value, bool):
        return value
    if _is_secret_name(name):
        return MASK
    if isinstance(value, dict):
        return {key: mask_config(item, key) for key, item in value.items()}
    if isinstance(value, list):
        if all(isinstance(item, str) for item in value):
            return mask_command(value)
        return [mask_config(item) for item in value]
    return _mask_text(value) if isinstance(value, str) else value


def _mask_text(text: str) -> str:
    text = _KNOWN_SHAPES.sub(MASK, _URL_PASSWORD.sub(rf"\1{MASK}", text))
    # Backwards, so that each replacement leaves the earlier positions as they were.
    for name in reversed(list(_ASSIGNED_NAME.finditer(text))):
        if _is_secret_name(name[1]) and (value := _VALUE.match(text, name.end())):
            text = text[: value.start()] + MASK + text[value.end() :]
    return text


def _is_secret_name(name: str) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    before, last = ["", "", *words][-2:]
    return (
        not _SECRET_WORDS.isdisjoint(words)
        or last.endswith(_SECRET_ENDINGS)
        or (last == "token" and before not in _VOCABULARY)
        or (last == "key" and before in _KEY_TO)
    )
