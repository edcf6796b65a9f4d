"""Run with `make bench`. docs/overhead.md has the method and the current figures."""
