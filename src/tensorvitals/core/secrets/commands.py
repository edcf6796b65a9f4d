"""Masks the secrets that a command takes by position, or after an option that does not name them.

A command may be a line for a shell or a printed list. The distance from a program to its secret is
bounded, so matching takes linear time.
"""

import re

from tensorvitals.core.secrets.setting_names import is_readable
from tensorvitals.core.secrets.shapes import MASK

MAX_ARGUMENTS = 16  # between a program and its secret

_GAP = r"""(?:["']? (?:\\\n)? {0,16}(?:\\?["'])?|\\?["'], ?\\?["'])"""  # between two arguments
_ARGUMENT = r"""(?!\\\n)[^\s"'`|;&]{1,200}"""
_OTHERS = rf"(?:{_GAP}{_ARGUMENT}){{0,{MAX_ARGUMENTS}}}?{_GAP}"
_JOINED = r"""(?:\\?["'])?"""  # between an option and its value
_JOINED_OR_NEXT = rf"(?:{_GAP}|=?{_JOINED})"
_USER = r"[\w.@\\+-]{0,80}"
_VALUE = r"""(?<=')[^'\n]{1,200}(?=')|(?<=")[^"\n]{1,200}(?=")|[^\s"'`,\\][^\s"'`]{0,4000}"""

# Each ends where the secret starts.
_PREFIXES = (
    # After `-p ` these ask for the password, and the next argument is something else.
    rf"(?:mysql\w{{0,12}}|mariadb[\w-]{{0,12}}|7z[arz]?|(?:un)?rar){_OTHERS}-p(?![\"'][,\])]){_JOINED}",
    rf"sshpass(?:{_GAP}-v)?{_GAP}-p{_JOINED_OR_NEXT}",
    rf"(?:login|twine|mongo(?:sh|dump|restore|import|export)?){_OTHERS}-p{_JOINED_OR_NEXT}",
    rf"(?:(?:un)?zip|sqlcmd|bcp|ipmitool|mosquitto_[ps]ub){_OTHERS}-P{_JOINED_OR_NEXT}",
    rf"redis-cli{_OTHERS}-a{_GAP}",
    rf"ldap[a-z]{{3,6}}{_OTHERS}-w{_GAP}",
    rf"ssh-keygen{_OTHERS}-[NP]{_GAP}",
    rf"(?:openssl|login){_OTHERS}-k{_GAP}",
    rf"openssl{_OTHERS}pass:",
    rf"htpasswd{_GAP}-\w{{0,3}}b\w{{0,3}}(?:{_GAP}{_ARGUMENT}){{2}}{_GAP}",
    rf"mc{_GAP}alias{_GAP}set(?:{_GAP}{_ARGUMENT}){{3}}{_GAP}",
    rf"ngrok{_OTHERS}(?:add-)?authtoken{_GAP}",
    # A user's name comes first.
    rf"curl{_OTHERS}(?:-[A-Za-z]{{0,6}}[uU]|--proxy-user){_JOINED_OR_NEXT}{_USER}:",
    rf"https?{_OTHERS}-a{_GAP}{_USER}:",
    rf"lftp{_OTHERS}-u{_GAP}{_USER},",
    rf"smbclient{_OTHERS}-U{_JOINED_OR_NEXT}{_USER}%",
    rf"sqlplus{_OTHERS}\w{{1,80}}/",
)
_PATTERNS = [re.compile(rf"(?<![\w.-])({prefix})({_VALUE})") for prefix in _PREFIXES]
_PATTERNS.append(
    re.compile(
        rf"\b((?:echo(?: -n)?|printf(?: \S?%s\S?)?) {_JOINED})({_VALUE})"
        r"""(?=(?:\\?["'])? ?\|[^|\n]{0,200}(?:sudo -S|--password-stdin|--with-token|chpasswd))"""
    )
)
_LOGIN = re.compile(
    rf"\b((?:wandb|vault){_GAP}login(?:{_GAP}(?:--|https?://){_ARGUMENT}){{0,4}}{_GAP}(?!https?:))"
    rf"({_VALUE})"
)
# Any program may take `-u user:password`, but to these it is a group, a module or a remote path.
_USER_OPTION = re.compile(
    rf"\b(?:(?:docker|podman){_GAP}(?:run|exec|create)|rsync|python[\d.]{{0,4}}){_OTHERS}"
    rf"(?:-u|--user)(?={_GAP}|=)"
    rf"""|(?<![^\s"'])((?:-u|--user)(?:{_GAP}|={_JOINED})[\w.@-]{{1,80}}: ?)({_VALUE})"""
)
# Another option, or the place where a shell, a format string or a help text puts the value.
_NOT_A_VALUE = re.compile(r"-.*|\$[A-Z_]+|\$[({].*|\{[^{}]*\}|%s|<\w+>|[|;&]+")


def mask_commands(text: str) -> str:
    """Return text without the secrets of commands such as `wandb login`, `mysql` and `curl`."""
    if " " not in text and "," not in text:
        return text
    text = _USER_OPTION.sub(_mask_after_user, text)
    text = _LOGIN.sub(_mask_unless_prose, text)
    for pattern in _PATTERNS:
        text = pattern.sub(_mask, text)
    return text


def _mask(match: re.Match[str]) -> str:
    return match[0] if _NOT_A_VALUE.fullmatch(match[2]) else match[1] + MASK


def _mask_after_user(match: re.Match[str]) -> str:
    return match[0] if match[2] is None or match[2].isdigit() else _mask(match)


def _mask_unless_prose(match: re.Match[str]) -> str:
    return match[0] if is_readable(match[2]) else _mask(match)
