"""Saves explanations in a run, each with its image."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tensorvitals.errors import UsageError
from tensorvitals.explaining.pictures import Picture, viewable
from tensorvitals.explaining.result import Explanation

if TYPE_CHECKING:
    from tensorvitals.run import Run

_OURS = ("image", "label", "probability", "explanation", "sample", "step", "rank")


def checked_fields(run: object, fields: Mapping[str, Any], count: int) -> dict[str, list[Any]]:
    """Check before the search, which may take long. Lists, since pandas indexes by label."""
    if run is None and len(fields):
        raise UsageError("fields are saved in a run. Pass run= too.")
    if run is not None and not hasattr(run, "log_samples"):
        raise UsageError(f"run must be what vitals.watch or vitals.start returned, not {run!r}.")
    for name, values in fields.items():
        if name in _OURS:
            raise UsageError(f"Each explanation is saved with its own {name!r}. Rename that field.")
        try:
            fits = not isinstance(values, str | bytes) and len(values) == count
        except TypeError:
            fits = False
        if not fits:
            raise UsageError(f"fields[{name!r}] must have a value for each of the {count} images.")
    return {name: list(values) for name, values in fields.items()}


def save(
    run: "Run", name: str, picture: Picture, found: list[Explanation], fields: Mapping[str, Any]
) -> None:
    columns = {
        "image": [viewable(picture.image, picture.image)] * len(found),
        "label": [one.label for one in found],
        "probability": [one.probability for one in found],
        "explanation": [one.to_json() for one in found],
        "sample": [one.sample for one in found],
    }
    own = {field: [values[one.sample] for one in found] for field, values in fields.items()}
    run.log_samples(name, columns | own)
