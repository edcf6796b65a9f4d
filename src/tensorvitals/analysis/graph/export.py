"""A graph as DOT and as CSV. In both, a name is only ever text."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING

from tensorvitals.core.utils.spreadsheets import escape_formula

if TYPE_CHECKING:
    from tensorvitals.analysis.graph.nodes import Node

_VALUES = ("parameter", "buffer", "constant", "input", "output")


def dot(nodes: Sequence["Node"]) -> str:
    ids = {node: f"n{place}" for place, node in enumerate(nodes)}
    lines = []
    for node in nodes:
        texts = [node.name or "(model)", node.op, node.source and PurePath(node.source).name]
        label = "\\n".join(_in_quotes(text) for text in texts if text)
        shape = "ellipse" if node.op in _VALUES else "box"
        lines.append(f'{ids[node]} [label="{label}", shape={shape}];')
    lines += [f"{ids[source]} -> {ids[node]};" for node in nodes for source in node.inputs]
    return "digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def table(nodes: Iterable["Node"]) -> str:
    file = io.StringIO()
    file.write("name,op,source,inputs,consumers\n")
    writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for node in nodes:
        sides = ([other.name for other in side] for side in (node.inputs, node.consumers))
        lists = (json.dumps(names, ensure_ascii=False) for names in sides)
        cells = [node.name, node.op, node.source or "", *lists]
        writer.writerow(map(escape_formula, cells))
    text = file.getvalue()
    # Without this mark, Excel reads the file in a legacy encoding.
    return text if text.isascii() else f"\ufeff{text}"


def _in_quotes(text: str) -> str:
    printable = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return re.sub(r'["\\]', r"\\\g<0>", printable).replace("&", "&amp;")
