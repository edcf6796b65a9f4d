"""Where the page's files are."""

import importlib.util
import re
from pathlib import Path

from tensorvitals.core.errors import Error

STATIC = Path(__file__).with_name("static")
_STYLE_IMPORT = re.compile(r'@import "([^"]+)";')


def text(path: Path) -> str:
    """A style sheet comes with those that it imports, which saves a request for each."""
    content = path.read_text(encoding="utf-8")
    if path.suffix != ".css":
        return content
    return _STYLE_IMPORT.sub(lambda match: text(path.parent / match[1]), content)


def plotly_js() -> Path:
    """Find it in the installed package, which is slow to import."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise Error("The charts are drawn by plotly, which is not installed: pip install plotly")
    return Path(spec.origin).with_name("package_data") / "plotly.min.js"
