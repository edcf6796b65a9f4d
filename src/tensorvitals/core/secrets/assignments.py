"""Masks the values that text assigns to secret names, in code, JSON, YAML, headers and commands.

The scan moves forward only and consumes what it looks at, so it takes linear time.
"""

import re
from collections.abc import Callable

from tensorvitals.core.secrets.setting_names import Secrecy, is_readable, is_secret, secrecy_of
from tensorvitals.core.secrets.shapes import MASK

_ASSIGNMENT = re.compile(
    r"(?<![\w.-])(?:(?<=%)[0-9A-F]{2}|(?<=\\)[nrt])?"  # after an escape, too
    r"(?P<name>(?i:(?:api|access|secret|private) (?=key|token))?[\w.-]+)(?P<operator>"
    r"""(?:\\?["'])?\]?[ \t]{0,40}"""
    r"(?:: ?(?:str|Optional\[str\]|str \| None) ?=|[=!:]=|=>|[=:]|%3[Dd])[ \t]{0,40}"
    r"""|\\?["'], ?(?=\\?["'])"""  # setdefault("name", "value"), or a command as a list
    r"|>(?=[^<>\s]{1,200}</)"  # XML
    r"|(?: is| was| provided:)? (?!(?i:key|token))"  # a flag, or a sentence
    r")"
)
_QUOTED = re.compile(
    r'''[bfru]{0,2}(?:"""(?P<a>.*?)(?:"""|\Z)|\\"(?P<b>.*?)(?:\\"|\Z)'''
    r"""|"(?P<c>(?:[^"\\\n]|\\.)*)"?|'(?P<d>(?:[^'\\\n]|\\.)*)'?)""",
    re.DOTALL,
)
_FIELD = re.compile(r"\{[^{}]*\}")
_CLOSING_QUOTE = re.compile(r"""(?<=[ =:])(["'])(?:\)|, | [+%] )""")
_BARE = re.compile(r"""[^\s&,;)}\]"'`]+""")
_WORD = re.compile(r"""[^\s"']+""")
_LINE = re.compile(r"[^\r\n]+")
_HEADER_VALUE = re.compile(r"""[^\r\n"']+""")
_XML_VALUE = re.compile(r"[^<]+")
_SCHEME = re.compile(r"(?i:basic|bearer|token|digest|apikey) (?=\S)")
_CONSTANT = re.compile(r"(?i:none|null|true|false|nan|-?inf|str|\*+|\.\.\.)[.:]?")
_SENTENCE = re.compile(r"(?i:an?|its?|the|no|not|cannot|expected|invalid|missing|unable) [a-z]")
_EXPRESSION = re.compile(
    r"-?[A-Za-z_][\w.]{0,80}[(\[]|(?:self|args|cfg|config|os|opt|settings|torch)\.|\$\{|\$[A-Z_]+\b"
)
_CALL = re.compile(r"[A-Za-z_][\w.]{0,80}(?=\()")
_INSIDE_BRACKETS = re.compile(r"""[(\[{]|[)\]}]|\\?["']|[^\s,:=(){}\[\]"'\\]+""")
_BLOCK_START = re.compile(r"(?:[|>][-+]?)?\r?(?=\n)")
_INDENTED_LINE = re.compile(r"\n([ \t]*)(- )?[^\n]*")
_QUERY_NAMES = re.compile(r"(?i:key|sig|code|session_?id|.{0,20}signature)")
# Code that gives a name a string to fall back on. Each match ends where the string starts.
_FALLBACKS = (
    re.compile(  # add_argument("--name", default="value")
        r"""["'](?P<name>--[\w-]{1,80})["'],[^()]{0,200}?\bdefault ?= ?"""
        r"""(?:os\.[\w.]{1,20}\(["']\w{1,80}["'], ?)?(?=["'])"""
    ),
    re.compile(  # name = given or "value"
        r"""(?<![\w.-])(?P<name>[\w.-]{1,80})(?:["']\]? ?[=:]|(?:: ?[\w\[\] |]{1,30})? ?=)"""
        r"""[^=:;\n]{1,200}? (?:or|else) (?=["'])"""
    ),
    re.compile(r"""["'](?P<name>\w{1,80})["'][)\]] or (?=["'])"""),  # getenv("NAME") or "value"
)

Span = tuple[int, int]


def mask_assignments(text: str) -> str:
    """Return text with `***` for each value that it gives to a secret name."""
    for pattern in _FALLBACKS:
        text = _mask_matches(text, pattern, _fallback_spans)
    return _mask_matches(text, _ASSIGNMENT, _secret_spans)


def _mask_matches(
    text: str,
    pattern: re.Pattern[str],
    find_spans: Callable[[str, re.Match[str]], tuple[list[Span], int]],
) -> str:
    parts = []
    copied = 0
    position = 0
    while match := pattern.search(text, position):
        spans, position = find_spans(text, match)
        for start, end in spans:
            parts += [text[copied:start], MASK]
            copied = end
    return "".join([*parts, text[copied:]])


def _fallback_spans(text: str, match: re.Match[str]) -> tuple[list[Span], int]:
    quoted = _QUOTED.match(text, match.end()) if secrecy_of(match["name"]) else None
    if quoted is None:
        return [], match.end()
    return [quoted.span()] if is_secret(match["name"], _content(quoted)) else [], quoted.end()


def _secret_spans(text: str, match: re.Match[str]) -> tuple[list[Span], int]:
    """Return the secrets in the value after a name, and where the scan continues."""
    name = match["name"]
    operator = match["operator"]
    start = match.end()
    before = text[max(0, match.start() - 1) : match.start()]
    if before in ("?", "&", ";") and operator == "=" and _QUERY_NAMES.fullmatch(name):
        name = "secret"
    elif name == "pass" and before == " " and _indent(text, match.start()) is None:
        name = "key"  # as in "backward pass: ..."
    secrecy = secrecy_of(name)
    if secrecy is Secrecy.NONE:
        return [], start
    is_listed = "," in operator
    is_spaced = operator.strip() in ("", "is", "was", "provided:")
    is_flag = name.startswith("-")
    if is_spaced and not is_flag:
        return _in_sentence(text, start, is_certain=secrecy is Secrecy.CERTAIN)
    if _ends_string(text, start):
        return [], start
    if quoted := _QUOTED.match(text, start):
        value = _content(quoted)
        # A list of column names may hold "password" too.
        is_pair = is_flag or name.isupper() or text.startswith(")", quoted.end())
        is_other_name = is_listed and not is_pair and is_readable(value)
        is_next_flag = is_flag and value.startswith("--")
        if is_other_name or is_next_flag or not is_secret(name, value):
            return [], start
        return [quoted.span()], quoted.end()
    if secrecy is Secrecy.CERTAIN and (block := _yaml_block(text, match)):
        return [block], block[1]
    if text.startswith(("(", "[", "{"), start):
        return _in_brackets(text, start, name)
    if expression := _EXPRESSION.match(text, start):
        call = _CALL.match(text, start)
        if call and secrecy is Secrecy.CERTAIN and is_readable(call[0].replace("HTTP", "")):
            return _in_brackets(text, call.end(), name)
        # A password may hold a bracket, but a token or key does not.
        if secrecy < Secrecy.CERTAIN or is_readable(expression[0].strip("([${")):
            return [], start
    return _bare_value(text, match, name)


def _bare_value(text: str, match: re.Match[str], name: str) -> tuple[list[Span], int]:
    start = match.end()
    operator = match["operator"]
    is_certain = secrecy_of(name) is Secrecy.CERTAIN
    if ":" in operator and _SENTENCE.match(text, start):
        return [], start
    if scheme := _SCHEME.match(text, start):
        start = scheme.end()
    first = _BARE.match(text, start)
    if first is None or (name.startswith("-") and first[0].startswith("--")):
        return [], start
    value = first[0]
    if _CONSTANT.fullmatch(value) or not is_secret(name, value.rstrip(".:")):
        # A long value is skipped, so that it is not scanned again for each name inside it.
        return [], start if len(value) < 200 else first.end()
    if _is_variable(text, match, first, is_certain=is_certain):
        return [], first.end()
    pattern = _BARE
    if operator == ">":
        pattern = _XML_VALUE
    elif name.lower().endswith("cookie") and ":" in operator:
        pattern = _HEADER_VALUE
    elif is_certain and operator.startswith(":") and _indent(text, match.start()) is not None:
        pattern = _LINE
    elif name.startswith("-") or (operator == "=" and _indent(text, match.start()) is not None):
        pattern = _WORD if is_certain else _BARE
    end = (pattern.match(text, start) or first).end()
    return [(start, end)], end


def _is_variable(text: str, match: re.Match[str], value: re.Match[str], is_certain: bool) -> bool:
    """Return whether a value without quotes is a variable in code, or a word in a sentence."""
    if not is_readable(value[0]) or match["name"].startswith("-"):
        return False
    is_argument = text.startswith((",", ")"), value.end())
    if is_certain:
        name = match["name"].lower().rpartition(".")[2]
        is_attribute = match["name"].startswith("self.")
        passes_itself = name.endswith(value[0]) if is_attribute else name == value[0].lower()
        return passes_itself and (is_argument or " =" in match["operator"])
    is_prose = ":" in match["operator"] and text.startswith(" ", value.end())
    # In `token=abcdef,` the value may as well be a token.
    is_variable_name = re.search("[_.]|tok|^.{1,4}$", value[0])
    if secrecy_of(match["name"]) is Secrecy.LIKELY and match["operator"] == "=":
        return is_argument and bool(is_variable_name)
    return is_argument or is_prose or match["operator"].startswith((" =", " !", "] ="))


def _in_sentence(text: str, start: int, is_certain: bool) -> tuple[list[Span], int]:
    """Find the secret in a sentence such as `invalid token 'a8Fk20Zq1x'`."""
    opening = start + text.startswith(("'", '"'), start)
    word = _BARE.match(text, opening)
    if word is None:
        return [], start
    value = word[0].rstrip(".:")
    is_mixed = re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w+/-]{6,}=*", value)
    if is_mixed and (is_certain or not is_readable(value)):
        return [(opening, opening + len(value))], word.end()
    return [], start


def _in_brackets(text: str, start: int, name: str) -> tuple[list[Span], int]:
    """Find the secrets in a list, tuple or dict. Keys and variables are kept."""
    spans = []
    depth = 0
    position = start
    while item := _INSIDE_BRACKETS.search(text, position):
        quoted = _QUOTED.match(text, item.start())
        span = (quoted or item).span()
        position = span[1]
        if quoted:
            value = _content(quoted)
            is_variable_name = value.isupper() and is_readable(value)
            is_hidden = is_secret(name, value) and not is_variable_name
        else:
            depth += (item[0] in "([{") - (item[0] in ")]}")
            is_random = item[0].isalnum() and not item[0].isalpha() and not is_readable(item[0])
            is_hidden = is_random and is_secret(name, item[0])
        if is_hidden and not text.startswith((":", "="), position):
            spans.append(span)
        if depth == 0:
            break
    return spans, position if item else len(text)


def _yaml_block(text: str, match: re.Match[str]) -> Span | None:
    """Return the indented lines below `name:`."""
    opening = _BLOCK_START.match(text, match.end())
    indent = _indent(text, match.start())
    if opening is None or indent is None or match["operator"].strip() != ":":
        return None
    start = opening.end()
    end = start
    while (line := _INDENTED_LINE.match(text, end)) and len(line[1]) + bool(line[2]) > indent:
        start = line.end(1) if end == opening.end() else start
        end = line.end()
    return (start, end) if end > start else None


def _ends_string(text: str, position: int) -> bool:
    """Return whether the quote at `position` closes a string, as in `input("Password: ")`."""
    closing = _CLOSING_QUOTE.match(text, position)
    if closing is None:
        return False
    line = text[max(0, position - 200) : position].rpartition("\n")[2]
    return line.count(closing[1]) % 2 == 1


def _indent(text: str, position: int) -> int | None:
    """Return the indentation of a name that starts its line, or else None."""
    line = text[max(0, position - 80) : position].rpartition("\n")[2]
    return len(line) if line.strip(" \t-") in ("", "export") else None


def _content(quoted: re.Match[str]) -> str:
    """Return the text of a string literal, without the fields of an f-string."""
    content = quoted["a"] or quoted["b"] or quoted["c"] or quoted["d"] or ""
    return _FIELD.sub("", content) if quoted[0].startswith("f") else content
