"""Selects what is shown beside a finding: the series that its rule judged, or the audit's map."""

from tensorvitals.analysis.evidence.by_kind import SOURCES, evidence_for
from tensorvitals.analysis.evidence.result import Evidence, Series

__all__ = ["SOURCES", "Evidence", "Series", "evidence_for"]
