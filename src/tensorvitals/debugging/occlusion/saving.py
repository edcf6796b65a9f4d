"""Saves explanations in a run, each with its image."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tensorvitals.core.errors import UsageError
from tensorvitals.debugging.occlusion.images import MaskedImage, viewable
from tensorvitals.debugging.occlusion.result import Explanation
from tensorvitals.samples.batch import Batch

if TYPE_CHECKING:
    from tensorvitals.session.run import Run

_RESERVED_FIELDS = ("image", "label", "probability", "explanation", "sample", "step", "rank")


def checked_fields(run: object, name: str, fields: object, count: int) -> Batch | None:
    """Validate `run` and `fields` before the long search, and return the fields' rows.

    The rows are converted together, since a field's type depends on all of its values.
    """
    if not isinstance(fields, Mapping):
        raise UsageError(f"fields takes a dict of columns, not a {type(fields).__name__}.")
    if run is None:
        if fields:
            raise UsageError("fields are saved in a run. Pass run= too.")
        return None
    if not hasattr(run, "log_samples"):
        raise UsageError(f"run must be what vitals.watch or vitals.start returned, not {run!r}.")
    run.log_samples(name, sample=[])  # no rows, but a wrong name or a closed run raises
    for field, values in fields.items():
        if field in _RESERVED_FIELDS:
            raise UsageError(
                f"Each explanation is saved with its own {field!r}. Rename that field."
            )
        try:
            fits = not isinstance(values, str | bytes) and len(values) == count
        except TypeError:
            fits = False
        if not fits:
            raise UsageError(f"fields[{field!r}] must have a value for each of the {count} images.")
    return Batch.of({"sample": list(range(count)), **fields})


def save(
    run: "Run", name: str, picture: MaskedImage, found: list[Explanation], fields: Batch
) -> None:
    rows = fields.take([one.sample for one in found]).with_columns(
        image=[viewable(picture.image, picture.image)] * len(found),
        label=[one.label for one in found],
        probability=[one.probability for one in found],
        explanation=[one.to_json() for one in found],
    )
    run.log_samples(name, rows)
