"""Locates and reads the dashboard's static files."""

import importlib.util
import re
from pathlib import Path

from tensorvitals.core.errors import Error

STATIC = Path(__file__).with_name("static")
_STYLE_IMPORT = re.compile(r'@import "([^"]+)";')


def text(path: Path) -> str:
    """Return a file's text. A style sheet has its imports inlined, which saves a request each."""
    content = path.read_text(encoding="utf-8")
    if path.suffix != ".css":
        return content
    return _STYLE_IMPORT.sub(lambda match: text(path.parent / match[1]), content)


def plotly_js() -> Path:
    """Return the path of Plotly's script, without importing that slow package."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise Error("The charts are drawn by plotly, which is not installed: pip install plotly")
    return Path(spec.origin).with_name("package_data") / "plotly.min.js"
