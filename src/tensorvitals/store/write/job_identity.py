"""Describes which job a process belongs to, and compares jobs to tell a restart from a sweep."""

import hashlib
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from tensorvitals.core import interrupts
from tensorvitals.core.utils import strict_json
from tensorvitals.store.format.jsonl import Document
from tensorvitals.store.format.layout import NO_LIMIT
from tensorvitals.store.read.reader import RunReader
from tensorvitals.store.write import provenance

_KERNEL_LAUNCHERS = ("ipykernel_launcher.py", "colab_kernel_launcher.py")
# What changes when one job is started again: how it resumes, where it runs, and for how long.
_RESTART_KEY = re.compile(
    r"""
      (\w+_)?(resumed?|restarts?|restore|requeue|continue)(_\w+)?
    | ((load|last|from)_)?(checkpoint|ckpt)(_(path|file|step))? | load(_from|_path)? | init_from
    | (local|node|global)_rank | world_size | nnodes | (n|num)_(gpus?|nodes|workers)
    | device | gpu(_id)? | host(name)? | (master_)?(addr|port) | dist_url | pid
    | (slurm_)?job_id | timestamp | start_time | log(ging)?_dir
    | (\w+_)?(python|(py)?torch|cuda|cudnn|nccl|driver|numpy|lightning|deepspeed|wandb)_version
    | (\w+_)?(transformers|diffusers|accelerate|tokenizers|peft|trl)_version
    | ((n|num|max|total|start|first|initial|global|train|training)_)*(epoch|step|iter|iteration)s?
    """,
    re.VERBOSE,
)
_OPTION = re.compile(r"--?([A-Za-z][\w.-]*)(?:=(.*))?|\+*([A-Za-z][\w./-]*)=(.*)", re.DOTALL)
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")
_CHECKPOINT_NAME = re.compile(r"checkpoint|ckpt|resume|(step|epoch|iter)[-_=]?\d", re.IGNORECASE)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_MASK = "***"


def describe_job(folder: Path, model: Document | None) -> Document:
    """Return the fields of `attempt.json` that identify a job, beside its command and config."""
    return {
        "script": _describe_script(folder),
        "array_task": os.environ.get("SLURM_ARRAY_TASK_ID"),
        "model": model,
    }


def describe_model(modules: Sequence[Document], learning_rates: list[float] | None) -> Document:
    """`modules` are as in the manifest. `learning_rates` are the initial ones, if known."""
    structure = [
        (module["name"], module["type"], [(p["name"], p["shape"]) for p in module["parameters"]])
        for module in modules
    ]
    return {"structure": _digest(repr(structure).encode()), "learning_rates": learning_rates}


def is_same_job(
    run: RunReader,
    process: Document,
    rank: int,
    *,
    any_settings: bool = False,
    before: int = NO_LIMIT,
) -> bool:
    """Whether an attempt numbered below `before` had this process's script, model and settings.

    A model or config that either side lacks is no difference.
    """
    earlier = list(_processes(run, rank, before))
    with_model = [other for other in earlier if other["model"] is not None]
    return any(
        _same_script(other, process, run.path.parent)
        and _same_model_field(other, process, "structure")
        and (any_settings or _same_settings(other, process))
        for other in with_model or earlier
    )


def is_same_model(run: RunReader, process: Document, rank: int, before: int) -> bool:
    """Whether a run that was resumed before the model was known has this job's model."""
    had_same_settings = is_same_job(run, process | {"model": None}, rank, before=before)
    return is_same_job(run, process, rank, any_settings=not had_same_settings, before=before)


def _processes(run: RunReader, rank: int, before: int) -> Iterator[Document]:
    """Yield the status of each attempt of this rank, or of all ranks if it has none."""
    manifest = run.manifest()
    attempts = [attempt for attempt in run.attempts() if attempt.number < before]
    for attempt in [attempt for attempt in attempts if attempt.rank == rank] or attempts:
        process = run.status(attempt)
        if "command" not in process:  # the status is damaged
            continue
        if "model" not in process:  # some format-1 runs have it only in the manifest
            modules = manifest.get("modules")
            process["model"] = describe_model(modules, None) if modules else None
        yield process | {"config": process["config"] or manifest["config"]}


def _same_script(earlier: Document, process: Document, folder: Path) -> bool:
    current = process["script"]
    previous = earlier.get("script")
    if current is None or previous is None:
        return _same_program(earlier["command"][:1], process["command"][:1])
    if current["path"] == previous["path"]:
        return True
    # The script has moved, or the job runs from a copy that was made for it.
    is_gone = not os.path.exists(folder / previous["path"])  # noqa: PTH110 (never raises)
    is_same_name = PurePath(current["path"]).name == PurePath(previous["path"]).name
    return is_gone and is_same_name and current["digest"] == previous["digest"]


def _same_program(earlier: list[str], current: list[str]) -> bool:
    """Compare by the path as it was typed, from a working directory that is not known."""
    if earlier == current or (_is_notebook(earlier) and _is_notebook(current)):
        return True
    if not earlier or not current:
        return False
    typed = Path(earlier[0])
    parts = tuple(part for part in typed.parts if part != "..")
    if typed.is_absolute() and not os.path.exists(typed):  # noqa: PTH110 (never raises)
        parts = parts[-2:] if typed.stem == "__main__" else parts[-1:]
    return bool(parts) and Path(os.path.realpath(current[0])).parts[-len(parts) :] == parts


def _same_settings(earlier: Document, process: Document) -> bool:
    is_distributed = max(earlier["world_size"], process["world_size"]) > 1
    configs = earlier["config"], process["config"]
    arguments = earlier["command"][1:], process["command"][1:]
    return (
        earlier.get("array_task", process["array_task"]) == process["array_task"]
        and _same_model_field(earlier, process, "learning_rates")
        and (not all(configs) or same_config(*configs, is_distributed))
        and (_is_notebook(process["command"]) or same_arguments(*arguments, is_distributed))
    )


def _same_model_field(earlier: Document, process: Document, field: str) -> bool:
    first, second = ((one["model"] or {}).get(field) for one in (earlier, process))
    return first is None or second is None or bool(first == second)


def _is_notebook(command: list[str]) -> bool:
    return bool(command) and command[0].endswith(_KERNEL_LAUNCHERS)


def _describe_script(folder: Path) -> Document | None:
    """The path is relative to the folder of runs, so that the two can be moved together."""
    script = _notebook() if _is_notebook(sys.argv) else provenance.script_path()
    if script is None:
        return None
    path = os.path.realpath(script)
    digest = None
    with interrupts.suppress(OSError):
        digest = _digest(script.read_bytes()) if script.suffix != ".ipynb" else None
    with interrupts.suppress(ValueError):  # they are on different drives
        path = os.path.relpath(path, os.path.realpath(folder))
    return {"path": PurePath(path).as_posix(), "digest": digest}


def _notebook() -> Path | None:
    """Return the notebook's file, as VS Code or Jupyter names it."""
    variables = getattr(sys.modules.get("__main__"), "__dict__", {})
    name = variables.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME")
    return Path(name) if isinstance(name, str) and name.endswith(".ipynb") else None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def same_arguments(first: Sequence[str], second: Sequence[str], is_distributed: bool) -> bool:
    """Whether two lists of arguments ask for the same training, in whatever order."""
    first_positional, first_options = parse_arguments(first)
    second_positional, second_options = parse_arguments(second)
    kept = (
        [item for item in positional if not item.endswith(_CHECKPOINT_SUFFIXES)]
        for positional in (first_positional, second_positional)
    )
    shorter, longer = sorted(kept, key=len)
    return (
        all(map(_same_value, shorter, longer))
        and all(map(_CHECKPOINT_NAME.search, longer[len(shorter) :]))
        and same_config(first_options, second_options, is_distributed)
    )


def same_config(first: Mapping[str, Any], second: Mapping[str, Any], is_distributed: bool) -> bool:
    """Whether two configs agree in everything that a restart would not change."""
    current = dict(_settings(first, is_distributed))
    previous = dict(_settings(second, is_distributed))
    return current.keys() == previous.keys() and all(
        _same_value(current[key], previous[key]) for key in current
    )


def parse_arguments(arguments: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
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
    return positional, options


def command_settings(command: Sequence[str]) -> dict[str, Any]:
    """Return a command's options by name, with numbers as numbers. Mask its secrets first."""
    positional, options = parse_arguments(command[1:])
    config: dict[str, Any] = {"arguments": positional} if positional else {}
    for name, texts in options.items():
        values = [_typed(text) for text in texts] or [True]
        config[name] = values if len(values) > 1 else values[0]
    return config


def _typed(text: str) -> Any:
    try:
        value = strict_json.loads(text)
    except ValueError:
        return text
    return text if isinstance(value, list | dict) else value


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
