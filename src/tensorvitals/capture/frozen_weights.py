"""Tracks which frozen weights have not changed, so that they need not be read again."""

from torch import nn

from tensorvitals.capture.backends import Tensors
from tensorvitals.stats.moments import MomentsBatch
from tensorvitals.torch_internals import version_of

_MIN_VALUES = 2**20  # of all frozen weights; fewer cost little to read


class FrozenWeights:
    """The frozen weights of a model, by index."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[int, int]] = {}  # the id and version last read
        self._fingerprints: dict[int, int] = {}  # when all were last read

    def find(self, weights: Tensors) -> bool:
        """Note which of the weights, all just read, are frozen. Return whether many are."""
        frozen = {
            index: weight
            for index, weight in enumerate(weights)
            if isinstance(weight, nn.Parameter)
            and not (weight.requires_grad or nn.parameter.is_lazy(weight))
        }
        self._known = {}
        if sum(weight.numel() for weight in frozen.values()) >= _MIN_VALUES:
            self._known = {index: (id(w), version_of(w)) for index, w in frozen.items()}
        return bool(self._known)

    def compare(self, reading: MomentsBatch | None) -> None:
        """Stop skipping weights that are written through `.data`, which no version shows."""
        if reading is None:
            return
        earlier = self._fingerprints
        indices = (index for index in self._known if index < len(reading))
        self._fingerprints = {index: reading[index].fingerprint for index in indices}
        for index, fingerprint in self._fingerprints.items():
            if earlier.get(index, fingerprint) != fingerprint:
                del self._known[index]

    def without_unchanged(self, weights: Tensors) -> Tensors:
        """Leave out the frozen weights that have not changed since they were read."""
        if not self._known:
            return weights
        kept = list(weights)
        for index, known in self._known.items():
            if (weight := kept[index]) is None or weight.requires_grad:
                continue
            if (now := (id(weight), version_of(weight))) == known:
                kept[index] = None
            else:
                self._known[index] = now
                self._fingerprints.pop(index, None)
        return tuple(kept)
