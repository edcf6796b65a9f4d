"""Finds the op, line and samples of a NaN or Inf in the code around the model's calls.

That code cannot simply run again, since it also loads data, logs and steps environments. So
`frames` keeps the variables that it had at each call of the model and at `backward`. After a fault,
`interpreter` evaluates its source again, running only what `access` knows to have no side effect,
and `replay` accepts the result only if it reproduces the fault.
"""
