"""Tracks whether a run is learning. Many symptoms are faults only if it is not."""

from typing import TYPE_CHECKING

from tensorvitals.core.metric_roles import (
    Signed,
    is_loss,
    is_objective,
    training_loss,
    training_losses,
)
from tensorvitals.core.progress import (
    LOOP_SIGN,
    RL,
    SUPERVISED,
    WEIGHTS_COPIED,
    Request,
    choose_measure,
    jumps_at_copies,
)
from tensorvitals.core.records import OBJECTIVE, Fact
from tensorvitals.rules.engine.loss_trend import CONVERGED, FALLING, STALLED, UNKNOWN, LossTrend
from tensorvitals.rules.engine.metric_history import MetricHistory
from tensorvitals.rules.engine.score_trend import ScoreTrend

if TYPE_CHECKING:
    from tensorvitals.rules.engine.block import Block

_EARLY_STEPS = 3
_STEPS_AFTER_A_COPY = 2
_COPIES_TO_JUDGE = 16


class Progress:
    """The kind of training and how it is going, as of the latest block.

    Attributes:
        measure: The kind of training, and the metric that measures its progress.
        state: UNKNOWN, STALLED, SLOW, FALLING (the measure is improving) or CONVERGED. In RL and
            for a GAN the loss has no say in it, and STALLED means that the measure has collapsed.
        converged_until: The last step of the latest block that ended in CONVERGED, or -1.
        loss: The trend of the training loss.
        score: The trend of the measure, if that is not a loss.
        loss_name: The name of the training loss, or None if the run has none.
        names: The names of the metrics logged so far.
    """

    def __init__(self, request: Request, named_losses: tuple[str, ...]) -> None:
        self.names: tuple[str, ...] = ()
        self.measure = choose_measure(request, (), ())
        self.state = UNKNOWN
        self.converged_until = -1
        self.loss = LossTrend()
        self.loss_name: str | None = None
        self.score = ScoreTrend(None)
        self._request = request
        self._named_losses = named_losses
        self._signs: set[str] = set()
        self._copies: list[int] = []
        self._objective = MetricHistory()
        self._first_step: int | None = None

    @property
    def is_supervised(self) -> bool:
        """Whether the loss should fall. In RL and for a GAN it need not."""
        return self.measure.kind == SUPERVISED

    @property
    def is_rl(self) -> bool:
        return self.measure.kind == RL

    def is_at_start(self, step: int) -> bool:
        """Return whether `step` is one of the first, before training has had much effect."""
        return step < (self._first_step or 0) + _EARLY_STEPS

    def follows_copy(self, step: int) -> bool:
        """Return whether the weights were copied to another network just before `step`."""
        return any(0 < step - copy <= _STEPS_AFTER_A_COPY for copy in self._copies)

    def add_names(self, names: list[str]) -> tuple[str, ...]:
        """Add the names of a block's metrics, and return all names so far."""
        self.names = tuple(dict.fromkeys([*self.names, *names]))
        return self.names

    def notice(self, fact: Fact) -> None:
        if fact.kind == LOOP_SIGN:
            self._signs.add(fact.data["sign"])
            self.measure = choose_measure(self._request, self.names, self._signs)
        elif fact.kind == WEIGHTS_COPIED:
            self._copies.append(fact.step)

    def update(self, block: "Block") -> None:
        if self._first_step is None:
            self._first_step = block.first
        self._look_for_target_network(block)
        self.measure = choose_measure(self._request, self.names, self._signs)
        self._update_loss(block)
        name = self.measure.metric
        is_score = name is not None and not (is_objective(name) or is_loss(name))
        metric = Signed(name, self.measure.sign) if name and is_score else None
        if metric != self.score.metric:
            self.score = ScoreTrend(metric)
        self.score.is_off_policy = self.measure.is_off_policy
        self.score.update(block)
        if self.is_supervised:
            # A loss may stay level while the task's metric improves, as in contrastive learning.
            is_lifted = self.score.has_improved and self.loss.state != CONVERGED
            self.state = FALLING if is_lifted else self.loss.state
        elif self.score.has_improved:
            self.state = FALLING
        else:
            self.state = STALLED if self.score.is_lasting(self.patience) else UNKNOWN
        if self.state == CONVERGED:
            self.converged_until = block.last

    @property
    def patience(self) -> float:
        """How long a collapse must last to count, as a fraction of the run before it."""
        return 1.0 if self.measure.is_off_policy else 0.25

    def _look_for_target_network(self, block: "Block") -> None:
        """Follow the loss from the first copy of the weights until a few more have been made."""
        copies = self._copies
        is_due = len(copies) <= _COPIES_TO_JUDGE or block.first <= copies[_COPIES_TO_JUDGE]
        if copies and is_due and self.is_supervised:
            self._objective.update(block, OBJECTIVE)
            if jumps_at_copies(self._objective.steps, self._objective.values, copies):
                self._signs.add("target_network")

    def _update_loss(self, block: "Block") -> None:
        names = block.metric_names
        chosen = None if OBJECTIVE in names else self._named_losses
        if self.measure.is_given and self.measure.metric in training_losses(self.names):
            chosen = (self.measure.metric,)
        self.loss_name = training_loss(self.names, chosen)
        # Such losses may oppose each other, although nothing else has shown it.
        self.loss.update(block.curve(training_loss(names, chosen))[1], has_several_losses(block))


def has_several_losses(block: "Block") -> bool:
    """Return whether several optimizers take turns, with more backwards than steps."""
    backwards = sum(len(block.metric(name)[0]) for name in filter(is_objective, block.metric_names))
    return block.model.optimizers > 1 and backwards > block.last - block.first + 1
