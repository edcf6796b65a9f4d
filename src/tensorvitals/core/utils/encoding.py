"""Decodes the text files that users give: logs, watchpoints and the demo's data."""

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def decode_text(data: bytes) -> str:
    """Return the text of a file in Unicode or Windows-1252. Invalid bytes become U+FFFD."""
    import chardet  # slow to import, and a run folder is read without it

    # A crash leaves runs of zeros, and DOS a last Ctrl-Z. Removing four at a time keeps alignment.
    content = data.replace(bytes(4), b"").removesuffix(b"\x1a")
    detected = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)
    # chardet names no encoding for text with control characters, such as terminal colours.
    return data.decode(detected["encoding"] or "utf-8", errors="replace")
