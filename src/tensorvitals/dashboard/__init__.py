"""The dashboard: a read-only local server, and the ES modules in `static/` that call its API."""
