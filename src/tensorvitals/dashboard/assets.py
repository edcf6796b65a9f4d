"""Where the page's files are."""

import importlib.util
from pathlib import Path

from tensorvitals.errors import Error

STATIC = Path(__file__).with_name("static")


def plotly_js() -> Path:
    """Find it in the installed package, which is slow to import."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise Error("The charts are drawn by plotly, which is not installed: pip install plotly")
    return Path(spec.origin).with_name("package_data") / "plotly.min.js"
