"""A small character transformer with a classic bug, which real text sets off."""
