"""Compares the command lines and configs of two processes, to tell a restart from a sweep."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

# What changes when one job is started again: how it resumes, where it runs, and for how long.
_RESTART_KEY = re.compile(
    r"""
      (\w+_)?(resumed?|restarts?|restore|requeue|continue)(_\w+)?
    | ((load|last|from)_)?(checkpoint|ckpt)(_(path|file|step))? | load(_from|_path)? | init_from
    | (local|node|global)_rank | world_size | nnodes | (n|num)_(gpus?|nodes|workers)
    | device | gpu(_id)? | host(name)? | (master_)?(addr|port) | dist_url | pid
    | (slurm_)?job_id | timestamp | start_time | log(ging)?_dir | \w+_version
    | ((n|num|max|total|start|first|initial|global|train|training)_)*(epoch|step|iter|iteration)s?
    """,
    re.VERBOSE,
)
_OPTION = re.compile(r"--?([A-Za-z][\w.-]*)(?:=(.*))?|\+*([A-Za-z][\w./-]*)=(.*)", re.DOTALL)
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_MASK = "***"


def same_arguments(first: Sequence[str], second: Sequence[str], is_distributed: bool) -> bool:
    """Whether two lists of arguments ask for the same training, in whatever order."""
    first_positional, first_options = _parse(first)
    second_positional, second_options = _parse(second)
    pairs = zip(first_positional, second_positional, strict=False)
    return all(_same_value(*pair) for pair in pairs) and same_config(
        first_options, second_options, is_distributed
    )


def same_config(first: Mapping[str, Any], second: Mapping[str, Any], is_distributed: bool) -> bool:
    """Whether two configs agree in everything that a restart would not change."""
    ours = dict(_settings(first, is_distributed))
    theirs = dict(_settings(second, is_distributed))
    return ours.keys() == theirs.keys() and all(_same_value(ours[key], theirs[key]) for key in ours)


def _parse(arguments: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Return the positional arguments, and the values of `--key value` and `key=value`."""
    positional: list[str] = []
    options: dict[str, list[str]] = {}
    values = positional
    for argument in arguments:
        if not (match := _OPTION.fullmatch(argument)):
            values.append(argument)
            continue
        values = options.setdefault((match[1] or match[3]).replace("-", "_"), [])
        if "=" in argument:
            values.append(argument.partition("=")[2])
            values = positional
    return [item for item in positional if not item.endswith(_CHECKPOINT_SUFFIXES)], options


def _settings(
    config: Mapping[str, Any], is_distributed: bool, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        name = key.rpartition(".")[2].lower().replace("-", "_").strip("_")
        # In one process, "rank" is more likely that of a LoRA.
        if _RESTART_KEY.fullmatch(name) or (is_distributed and name == "rank" and not prefix):
            continue
        if isinstance(value, Mapping):
            yield from _settings(value, is_distributed, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _same_value(first: Any, second: Any) -> bool:
    if first == second:
        return True
    texts = [_ADDRESS.sub("", str(value)) for value in (first, second)]
    if any(_MASK in text for text in texts):
        return True
    if all(text.startswith(("{", "frozenset({")) for text in texts):  # a set's order varies
        return sorted(texts[0]) == sorted(texts[1])
    return texts[0] == texts[1]
