"""Masks the secrets that code passes by position, as in `login("...")`.

Only a bounded number of arguments of bounded length is read for a call, so this takes linear time.
"""

import re
from collections.abc import Iterator

from tensorvitals.core.secrets.setting_names import Secrecy, is_readable, secrecy_of, split_name
from tensorvitals.core.secrets.shapes import MASK

_MAX_ARGUMENTS = 6
_SHORTEST_TOKEN = 16

_CALL = re.compile(r"(?<!\w)(\w{1,80})\(")
_ARGUMENT = re.compile(
    r"\s{0,80}(?:(?P<keyword>\w{1,80}) ?=(?!=)|"
    r"""(?P<string>[bfru]{0,2}(?P<quote>\\?["'])(?P<value>(?:\\.|[^\\\n]){0,4000}?)(?:(?P=quote)|$))?"""
    r"(?P<rest>(?:[^,()\[\]]|[(\[][^()\[\]]{0,200}[)\]]){0,200})(?P<comma>,)?)",
    re.MULTILINE,
)
# These match the words of a function's name, joined by spaces.
_LOGS_IN = re.compile(
    r"\b(?:(?:log|sign) ?in|authenticate)(?: (?:to|with|as) \w+| user| hf| wandb)?$"
    r"|\b(?:basic|digest|proxy|ntlm|bearer|token|o) auth$|^(?:auth|secret (?:str|bytes))$"
)
_STORES = re.compile(r"(?:set|add|save|store|update|check|verify|hash|use|with) ")
_LOOKS_UP = re.compile(r"(?:get|load|read|fetch|find|has|is|ask|prompt|require|delete|from)\b")
_IS_CLIENT = re.compile(r"\b(?:client|api|bot|session|github|open ai|anthropic|experiment|fernet)$")
_CONNECTS = re.compile(r"(?:connect|connection|ftp|ftp tls|minio)")
_HOST = re.compile(r"(?:localhost|[\w-]+(?:\.[\w-]+){2,}|[\w-]+\.(?:com|net|org|io|local))(:\d+)?")
_NETWORK_LIBRARY = re.compile(r"(?i:sql|db|ssh|ftp)\w*\.\Z")
_NOT_A_SECRET = re.compile(
    r"|anonymous|allow|must|never|\*+|\.+|<\w+>|https?://.*|[~.]?/.*|\S*\.(?:json|ya?ml|txt|pem)"
)

Arguments = list[re.Match[str]]


def mask_calls(text: str) -> str:
    """Return text with `***` for each string literal that a call takes as a credential."""
    parts = []
    copied = 0
    spans = [span for call in _CALL.finditer(text) for span in _secret_spans(text, call)]
    for start, end in sorted(spans):
        if start >= copied:
            parts += [text[copied:start], MASK]
            copied = end
    return "".join([*parts, text[copied:]])


def _secret_spans(text: str, call: re.Match[str]) -> Iterator[tuple[int, int]]:
    name = " ".join(split_name(call[1]))
    secrecy = secrecy_of(call[1])
    is_named = secrecy is Secrecy.CERTAIN and not _LOOKS_UP.match(name)
    logs_in = bool(_LOGS_IN.search(name))
    connects = bool(_CONNECTS.fullmatch(name))
    if not (secrecy >= Secrecy.LIKELY or logs_in or connects or _IS_CLIENT.search(name)):
        return
    arguments, keyword = _positional_arguments(text, call.end())
    certain: Arguments = []
    if is_named and _STORES.match(name):
        certain = arguments[-1:]  # after a service and a user
    elif is_named or logs_in:
        has_user = len(arguments) > 1 or secrecy_of(keyword) >= Secrecy.LIKELY
        certain = arguments[has_user:]
    elif connects and len(arguments) > 2 and _is_network_call(text, call, arguments[0]):
        has_port = arguments[1]["rest"].strip().isdigit() or arguments[1]["rest"] == "port"
        certain = arguments[2 + has_port :][:1]  # after a host and a user
    for argument in arguments:
        if _may_be_secret(argument) and (argument in certain or _is_random(argument["value"])):
            yield argument.span("string")


def _positional_arguments(text: str, position: int) -> tuple[Arguments, str]:
    """Return the arguments that start at `position`, and the keyword that follows them, if any."""
    arguments: Arguments = []
    while len(arguments) < _MAX_ARGUMENTS and (argument := _ARGUMENT.match(text, position)):
        if argument["keyword"]:
            return arguments, argument["keyword"]
        if argument["string"] or argument["rest"]:
            arguments.append(argument)
        if not argument["comma"]:
            break
        position = argument.end()
    return arguments, ""


def _is_network_call(text: str, call: re.Match[str], first: re.Match[str]) -> bool:
    """Return whether a call connects to a server, and not, say, two nodes of a graph."""
    owner = text[max(0, call.start() - 40) : call.start()]
    is_protocol = not call[1].lower().startswith("connect")
    return bool(
        is_protocol or _NETWORK_LIBRARY.search(owner) or _HOST.fullmatch(first["value"] or "")
    )


def _may_be_secret(argument: re.Match[str]) -> bool:
    if not argument["string"] or _NOT_A_SECRET.fullmatch(argument["value"]):
        return False
    return not (argument["string"].startswith("f") and re.fullmatch(r"\{.*\}", argument["value"]))


def _is_random(value: str) -> bool:
    is_one_word = len(value) >= _SHORTEST_TOKEN and re.fullmatch(r"[\w+/=-]+", value)
    return bool(is_one_word) and not is_readable(value)
