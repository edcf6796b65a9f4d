"""Masks secrets that are recognised by their shape: tokens, private keys and parts of URLs.

Every pattern either has a bounded length or consumes what it scans, so matching takes linear time.
"""

import functools
import re
from typing import Any

from tensorvitals.core.secrets.setting_names import is_readable

MASK = "***"

# Shapes that the library lacks. A token may follow an escape such as `\n` or `%20`.
_TOKEN = re.compile(
    r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))(?:"
    r"(?:hf|api_org|gsk|r8|gh[pousr])_[A-Za-z0-9]{20,}"  # Hugging Face, Groq, Replicate, GitHub
    r"|(?:github_pat|wandb_v1|lsv2|dckr_pat|KGAT)_[\w-]{20,}"
    r"|(?:sk|xai|pplx|nvapi|sq0csp|GOCSPX)-[\w-]{20,}"  # OpenAI, Anthropic and others
    r"|(?:gl(?:pat|dt|ft|rt|soat|cbt|imt|ptt|agent|oas)-|GR1348941)[\w-]{20,}"  # GitLab
    r"|[rs]k_(?:live|test)_[A-Za-z0-9]{16,}"  # Stripe
    r"|(?:xox[abeoprs]|xapp)-[\w-]{10,}"  # Slack
    r"|(?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16}"  # AWS
    r"|(?:AIza|ya29\.|hvs\.|pypi-AgE|AKCp)[\w-]{24,}"  # Google, Vault, PyPI, Artifactory
    r"|SG\.[\w-]{22}\.[\w-]{43}|SK[0-9a-f]{32}|[0-9a-f]{32}-us\d{1,2}"  # SendGrid, Twilio, ...
    r"|(?:bot)?\d{8,10}:[\w-]{35}(?![\w-])"  # Telegram
    r"|[MNO][\w-]{23,25}\.[\w-]{6}\.[\w-]{27,}"  # Discord
    r"|eyJ[\w=-]{16,}(?:\.[\w=-]+){0,4}|eyJ[\w-]{8,15}\.[\w-]{8,}\.[\w-]+"  # JWT, Neptune
    r")",
    re.ASCII,
)
_LONG_WORD = re.compile(r"[\w+/~.-]{36}", re.ASCII)
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----.*?(?:-----END [A-Z0-9 ]{1,50}-----|\Z)",
    re.DOTALL,
)
_BEARER = re.compile(r"\b(bearer(?: |%20))([\w.~+/=-]{4,})", re.IGNORECASE)
_URL = re.compile(r"""://((?:(?!://)(?:[^\s"'`]|'(?=\w)))+)""")
_HOST = re.compile(r"(?:\[[^\]]*\]|[^/?#:@]*)(?::(?:\d*|\{\w*\}))?(?:[/?#,;]|\Z)")
# Either a host, a port and a path with `@`, or a login whose password starts like a port.
_PORT_OR_PASSWORD = re.compile(r"[\w.-]+:\d*[/?#,;]([^@=]*)@")
_DATABASE_SCHEME = re.compile(r"(?:postgres|mysql|mariadb|mssql|mongodb|redis|amqp)[\w+]*\Z")
_LOGIN = re.compile(r"(?<![\w.:/@-])([\w.-]+:)[^\s:/@]+(?=@(?:tcp\(|[\w-]+(?:\.[\w-]+)*:\d))")
# pathlib turns the `//` of a URL into `/`.
_LOGIN_IN_PATH = re.compile(r"(?<=\w\w)(:/[\w.-]+:)[^\s:/@]+(?=@)")
_WEBHOOK = re.compile(
    r"(\bhooks\.(?:slack|zapier)\.com/\w+/|\.webhook\.office\.com/|\bhc-ping\.com/|\bntfy\.sh/"
    r"|\bwebhook\.site/|/api/webhooks/|/with/key/|/services/(?=T[A-Z0-9]{1,20}/B))"
    r"""[^\s"'`<>,;)]+"""
)
_HOOK_PATH = re.compile(r"(?:\b|web)hooks?\b", re.IGNORECASE)
_PATH_PART = re.compile(r"(?<=/)[\w-]+")


def mask_shapes(text: str) -> str:
    """Return text without the secrets that need no name to be recognised."""
    text = _PRIVATE_KEY.sub(MASK, text)
    if _LONG_WORD.search(text):
        text = _mask_library_shapes(text)
    text = _TOKEN.sub(_mask_token, text)
    text = _BEARER.sub(_mask_bearer, text)
    text = _WEBHOOK.sub(rf"\1{MASK}", text)
    text = _URL.sub(_mask_url, text)
    if "@" not in text:
        return text
    return _LOGIN_IN_PATH.sub(rf"\1{MASK}", _LOGIN.sub(rf"\1{MASK}", text))


@functools.cache
def _library_patterns() -> list[Any]:
    from microsoft_security_utilities_secret_masker import load_regex_patterns_from_json_file

    return list(load_regex_patterns_from_json_file("HighConfidenceSecurityModels.json"))


def _mask_library_shapes(text: str) -> str:
    found = [hit for pattern in _library_patterns() for hit in pattern.get_detections(text)]
    parts = []
    position = 0
    for start, end in sorted((hit.start, hit.end) for hit in found):
        if start >= position:
            parts += [text[position:start], MASK]
        position = max(position, end)
    return "".join([*parts, text[position:]])


def _mask_token(match: re.Match[str]) -> str:
    # Such as sk-learn-baseline-accuracy.
    is_name = is_readable(match[0]) and not match[0].startswith("xox")
    return match[0] if is_name else MASK


def _mask_bearer(match: re.Match[str]) -> str:
    is_prose = match[2].rstrip(".").isalpha() and is_readable(match[2])
    return match[0] if is_prose else match[1] + MASK


def _mask_url(match: re.Match[str]) -> str:
    before = match.string[max(0, match.start() - 30) : match.start()]
    rest = _mask_userinfo(match[1], before.lower())
    if hook := _HOOK_PATH.search(rest):
        tail = _PATH_PART.sub(lambda m: m[0] if is_readable(m[0]) else MASK, rest[hook.end() :])
        rest = rest[: hook.end()] + tail
    return f"://{rest}"


def _starts_with_host(rest: str, scheme: str) -> bool:
    if unclear := _PORT_OR_PASSWORD.match(rest):
        has_domain = "." in rest.partition(":")[0]
        return not _DATABASE_SCHEME.search(scheme) and (has_domain or is_readable(unclear[1]))
    return bool(_HOST.match(rest))


def _mask_userinfo(rest: str, scheme: str) -> str:
    """Mask the login in the part of a URL after `://`. A password may hold `/`, `?` or `@`."""
    if "@" not in rest or _starts_with_host(rest, scheme):
        return rest
    is_http = scheme.endswith(("http", "https"))
    authority = rest.partition("/")[0]
    login, _, host = authority.rpartition("@")
    has_plain_host = bool(login) and ("." in host or ":" in host or ":" not in login)
    end = len(login) if has_plain_host else rest.rindex("@")
    user, colon, password = rest[:end].partition(":")
    if not colon:
        # Elsewhere it is a user's name, as in ssh://git@host.
        return MASK + rest[end:] if is_http or not is_readable(user) else rest
    is_token = is_http and (password in ("", "x-oauth-basic") or not is_readable(user))
    return f"{MASK if is_token else user}:{MASK}{rest[end:]}"
