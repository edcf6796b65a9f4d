"""The files of a run folder, as docs/format.md describes them."""
