"""The local page: a server that only reads, and the ES modules in `static/` that ask it."""
