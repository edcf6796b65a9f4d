"""Records for the checklist whether every trained weight has had a gradient."""

from tensorvitals.capture.backends import DeferredResult
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import TensorRefs
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.core.checks import checked, not_applicable
from tensorvitals.core.utils.formatting import counted, first_few
from tensorvitals.stats.moments import MomentsBatch

_ENOUGH_STEPS = 64  # recorded ones, by which the rule has judged a weight that gets none


class GradientReach(StepListener):
    """Emits the `no_gradient` check, from the gradients of the first steps with histograms."""

    only_inspects = True

    def __init__(
        self,
        parameters: TensorRefs,
        recorder: Recorder,
        gradients: DeferredResult[MomentsBatch | None],
    ) -> None:
        self._parameters = parameters
        self._recorder = recorder
        self._gradients = gradients
        self._reached: set[int] = set()
        self._has_reading = False
        self._is_done = False

    def on_backward_end(self, step: Step) -> None:
        if self._recorder.details is not None and not self._is_done:
            self._recorder.after_sync(self._read, step.number)

    def before_close(self, step: Step, error: BaseException | None) -> None:
        self._recorder.after_sync(self._conclude, step.number, True)

    def _read(self, step: int) -> None:
        if (batch := self._gradients()) is not None:
            self._has_reading = True
            fresh = set(range(len(batch))) - self._reached
            self._reached.update(at for at in fresh if batch[at].zeros < batch[at].size)
            self._conclude(step, False)

    def _conclude(self, step: int, is_last: bool) -> None:
        if self._is_done:
            return
        weights = self._parameters.tensors()
        trained = [at for at, w in enumerate(weights) if w is not None and w.requires_grad]
        missing = [self._parameters.refs[at].name for at in trained if at not in self._reached]
        steps = self._recorder.recorded_steps
        share = f"{len(trained) - len(missing):,} of {counted(len(trained), 'trainable tensor')}"
        if self._has_reading and (not missing or steps > _ENOUGH_STEPS):
            fact = checked("no_gradient", step, "statistics", f"{share} got a gradient")
        elif not is_last:
            return
        elif self._has_reading:
            reason = (
                f"{first_few(missing, 3)} had no gradient when sampled, but "
                f"{counted(steps, 'step')} cannot show that it never comes"
            )
            fact = not_applicable("no_gradient", step, "statistics", reason)
        else:
            fact = not_applicable("no_gradient", step, "statistics", "no gradient was recorded")
        self._is_done = True
        self._recorder.sink.add_fact(fact)
