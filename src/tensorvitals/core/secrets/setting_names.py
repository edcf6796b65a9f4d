"""Decides from a setting's name, and from how its value looks, whether the value is a secret."""

import enum
import functools
import re


class Secrecy(enum.IntEnum):
    """How strongly a name suggests that its value is a secret."""

    NONE = 0  # pad_token, num_key_value_heads
    POSSIBLE = 1  # my_key: a secret unless the value reads like a name
    LIKELY = 2  # my_token: a secret unless the value is a number or a vocabulary token
    CERTAIN = 3  # password, hf_token


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SECRET_NOUNS = _words(
    "password passwd passphrase passcode pwd secret credential creds authorization apikey cookie"
)
# These are ordinary words in machine learning, so the word before them decides.
_AMBIGUOUS_NOUNS = {
    "auth": Secrecy.LIKELY,
    "bearer": Secrecy.LIKELY,
    "jwt": Secrecy.LIKELY,
    "token": Secrecy.LIKELY,
    "key": Secrecy.POSSIBLE,
    "pass": Secrecy.POSSIBLE,
    "pat": Secrecy.POSSIBLE,
    "pw": Secrecy.POSSIBLE,
}
_SERVICES = _words(
    "anthropic api aws azure clearml cohere comet databricks discord docker gcp gemini gh git"
    " github gitlab google groq hf hub huggingface kaggle mlflow mongo mysql neptune npm openai"
    " openrouter pg postgres pypi redis sendgrid slack stripe telegram twilio vault wandb"
)
_SECRET_QUALIFIERS = _SERVICES | _words(
    "access account admin app auth basic bearer bot client consumer csrf database db decryption"
    " deploy email encryption ftp hmac http jwt license login mail master oauth personal"
    " private proxy refresh registry root sas security service session signing smtp ssh ssl"
    " storage subscription tls webhook"
)
# Before "key", these may also name a field of the data.
_DATA_QUALIFIERS = _words("client email session storage")
_HARMLESS_QUALIFIERS = _words(
    "action added answer audio backward begin blank boa boi bos cache class cls column completion"
    " context data decoder delimiter dict drop embed encoder end eoa eod eoi eos eot eval extra"
    " fill first foreign forward generated global group idx ignore image img index input label lang"
    " language last loss mask max meta metric min model monitor n new next num output pad padding"
    " partition past patch per placeholder pooling prefix primary prompt public query register"
    " response rng second seed sep sink sort source special src start state stop suffix target"
    " task text tgt think to total train unk unknown val video vision word"
    " concept initializer instance modifier pool router style subject trigger"
)
# After a secret's name, these describe the secret or say where it is kept.
_DESCRIPTORS = _words(
    "backend bits class count dim dir enabled encoder decoder env error expiry field file filename"
    " folder format id len length limit loss manager method mode name path policy prob provider"
    " rate ratio required scale scope shape size source ttl type url var variable weight"
)
_VARIANTS = _words(
    "b backup dev header list new old prod production raw staging str string test v value"
)
_COUNTERS = _words("max min n num total")
_JOINED_ENDINGS = ("password", "passwd", "secret", "apikey")

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_JOINED = re.compile(r"(.+)(token|key|pass)")
_READABLE_PART = re.compile(
    r"(?:[a-z]{1,15}|[A-Z]{1,3}|[A-Z][a-z]{1,14})\d{0,3}"
    r"|[a-z]{0,15}(?:[A-Z][a-z]{2,14}){1,6}\d{0,3}|\d{1,4}[a-zA-Z]?|NaN|"
)
_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?")
_VOCABULARY_TOKEN = re.compile(r"<.*>|\[.*\]|[▁Ġ#].*|\W*", re.DOTALL)
_ABBREVIATION = re.compile(r"[A-Za-z]{1,6}(?:\d{1,3}[kK]?)?")
_LONGEST_NAME = 200
_SHORTEST_TOKEN = 5


def secrecy_of(name: str) -> Secrecy:
    """Return how strongly a name in snake, camel, kebab or dotted case suggests a secret."""
    return _secrecy_of(name[-_LONGEST_NAME:])


def is_secret(name: str, value: str) -> bool:
    """Return whether a string or a number, given as text, is a secret under this name."""
    secrecy = secrecy_of(name)
    if secrecy is Secrecy.NONE or not value:
        return False
    if _NUMBER.fullmatch(value):
        is_count = not _COUNTERS.isdisjoint(split_name(name)) or name.lower().endswith("s")
        return secrecy is Secrecy.CERTAIN and value.isdigit() and len(value) > 3 and not is_count
    if name.lstrip("-") in ("PWD", "OLDPWD") and value.startswith("/"):
        return False
    if secrecy is Secrecy.CERTAIN:
        return True
    if _VOCABULARY_TOKEN.fullmatch(value):
        return False
    if len(value) < _SHORTEST_TOKEN and _is_ambiguous(split_name(name)[-1]):
        return False
    return secrecy is Secrecy.LIKELY or not all(map(_is_label, value.split()))


def is_readable(text: str) -> bool:
    """Return whether text is made of words, like `val/top1_acc`, and not of random characters."""
    parts = re.split(r"[-_./:@]", text)
    is_constant = "_" in text and text.isupper()
    return all(_READABLE_PART.fullmatch(part.lower() if is_constant else part) for part in parts)


def _is_label(text: str) -> bool:
    """Return whether text is readable except for one abbreviation, like `val/mAP@0.5`."""
    if is_readable(text):
        return True
    unreadable = [part for part in re.split(r"[-_./:@]", text) if not is_readable(part)]
    return len(unreadable) == 1 and bool(_ABBREVIATION.fullmatch(unreadable[0]))


@functools.lru_cache(maxsize=4096)
def _secrecy_of(name: str) -> Secrecy:
    words = split_name(name)
    while len(words) > 1 and words[-1] in _VARIANTS:
        words.pop()
    if not words or words[-1] in _DESCRIPTORS:
        return Secrecy.NONE
    if len(words) > 1 and words[-1] in _SERVICES and words[-2] in _AMBIGUOUS_NOUNS:
        # token_hf means hf_token, but pad_token_hf means pad_token.
        service = words.pop()
        if _HARMLESS_QUALIFIERS.isdisjoint(words[-2:-1]):
            words.insert(-1, service)
    last = words[-1]
    if last in ("key", "keys") and _is_data_field(words[:-1]):
        return Secrecy.POSSIBLE
    marks = [_marks_secret(*pair) for pair in zip(["", *words], words, strict=False)]
    if any(marks):
        # A name that continues with another word, such as secret_head, may be a layer's.
        ends_as_secret = marks[-1] or _is_ambiguous(last) or last in _SECRET_QUALIFIERS
        return Secrecy.CERTAIN if ends_as_secret else Secrecy.LIKELY
    if len(words) > 1 and words[-2] in _HARMLESS_QUALIFIERS:
        return Secrecy.NONE
    if words == ["pass"] or words == ["auth"]:
        return Secrecy.CERTAIN
    if last in ("keys", "tokens"):
        return Secrecy.POSSIBLE
    return _AMBIGUOUS_NOUNS.get(last, Secrecy.NONE)


def _is_data_field(qualifiers: list[str]) -> bool:
    """Return whether the words before "key" are like `buffer_storage`, unlike `azure_storage`."""
    if not qualifiers or qualifiers[-1] not in _DATA_QUALIFIERS:
        return False
    return not any(
        word in _SECRET_QUALIFIERS or _marks_secret("", word) for word in qualifiers[:-1]
    )


def _marks_secret(before: str, word: str) -> bool:
    noun = word.removesuffix("s")
    if word in _SECRET_NOUNS or noun in _SECRET_NOUNS or noun.endswith(_JOINED_ENDINGS):
        return True
    return _is_ambiguous(word) and before in _SECRET_QUALIFIERS


def _is_ambiguous(word: str) -> bool:
    return word in _AMBIGUOUS_NOUNS or word.removesuffix("s") in _AMBIGUOUS_NOUNS


def split_name(name: str) -> list[str]:
    """Return the words of a name, in lower case."""
    words: list[str] = []
    for word in _WORD.findall(name[-_LONGEST_NAME:]):
        joined = _JOINED.fullmatch(word.lower())
        is_joined = joined and (joined[1] in _SECRET_QUALIFIERS or joined[1] == "secret")
        words += joined.groups() if joined and is_joined else [word.lower()]
    return words
