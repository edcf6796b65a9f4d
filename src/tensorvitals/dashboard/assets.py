"""Locates and reads the dashboard's static files."""

import re
from pathlib import Path

STATIC = Path(__file__).with_name("static")
_STYLE_IMPORT = re.compile(r'@import "([^"]+)";')


def text(path: Path) -> str:
    """Return a file's text. A style sheet has its imports inlined, which saves a request each."""
    content = path.read_text(encoding="utf-8")
    if path.suffix != ".css":
        return content
    return _STYLE_IMPORT.sub(lambda match: text(path.parent / match[1]), content)
