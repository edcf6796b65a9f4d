"""A run's findings, which several views ask for. Comparing many ranks takes seconds."""

from tensorvitals.analysis.verdicts import findings_of
from tensorvitals.dashboard.memo import Memo
from tensorvitals.dashboard.questions import Question
from tensorvitals.findings import Finding

_FOUND: Memo[list[Finding]] = Memo(256)


def findings_for(question: Question) -> list[Finding]:
    reader = question.reader()
    # A run can be killed without a change to any file, and some rules wait for its end.
    return _FOUND.get(question, reader.run_status()["state"], lambda: findings_of(reader))
