"""Probes record derived signals, such as the load on each expert or a ratio in Adam's state.

A probe is a small class. It names its signal, overrides the events that it needs, and calls
`step.record` with a scalar or with one value for each head or expert:

```python
import tensorvitals as vitals

class GradToWeight(vitals.probes.Probe):
    signal = "grad_to_weight"

    def before_update(self, step, optimizer):
        for name, weight in step.parameters(optimizer):
            if (grad := step.grad(weight)) is not None:
                step.record(name, grad.norm() / step.local(weight).norm())

run = vitals.watch(model, optimizer, probes=[GradToWeight()])
```

The values are stored as ordinary rows of statistics, under the name, the signal, and a `slot` for
the position in the vector. A single value is its row's `mean`. Values recorded several times in a
step, as with micro-batches, are merged into `mean`, `min`, `max` and `std`, as are those of several
ranks with `merge_ranks=True`. Where ranks hold different heads or experts, read each rank alone,
since slots count from 0 on each. With no further code, the signal is in:

- `recording.stats(signal="grad_to_weight")`, `recording.plot`, `recording.sql` and exports
- `block.stats("grad_to_weight")` in a rule, live and in `check`
- a watchpoint that names it, as in `TensorTooLarge(signals="grad_to_weight", max_gt=10)`
- the report, the dashboard's Layers view, and writers that have `layer_stats`

Probes run only in recorded steps, never in a replay or in the recomputation of a checkpoint, and
without autograd or autocast. `on_forward` does not see modules inside `torch.compile`. A probe that
raises is switched off with one warning, and training continues. A NaN in a probe's values is
stored, but is not a `nonfinite` finding, and `diff` ignores probes.

A probe gets the training's own tensors. To leave the training unchanged, do not modify them in
place, do not call a module that has state, and draw random numbers only from a `torch.Generator` of
your own. On a GPU, pass tensors to `step.record` and avoid `.item()`: the values then travel with
the step's one copy to the host, and nothing synchronizes.
"""

from tensorvitals.capture.probes.adam_ratio import AdamRatio
from tensorvitals.capture.probes.attention.probe import AttentionProbe
from tensorvitals.capture.probes.base import Probe, ProbeStep
from tensorvitals.capture.probes.clipping import Clipping
from tensorvitals.capture.probes.embedding_rank import EmbeddingRank
from tensorvitals.capture.probes.experts import Experts
from tensorvitals.capture.probes.log_normalizer import LogNormalizer
from tensorvitals.capture.probes.noise_scale import NoiseScale

__all__ = ["Probe", "ProbeStep", "defaults"]

# The built-in probes. Each is one file in this package, and is listed here.
_BUILT_IN: tuple[type[Probe], ...] = (
    AttentionProbe,
    Experts,
    AdamRatio,
    Clipping,
    NoiseScale,
    LogNormalizer,
    EmbeddingRank,
)


def defaults() -> list[Probe]:
    """Return new instances of the built-in probes, which `watch` uses unless `probes` is given.

    Returns:
        A list to extend, as in `probes=[*vitals.probes.defaults(), MyProbe()]`.
    """
    return [kind() for kind in _BUILT_IN]
