"""Explains an image classifier's predictions by hierarchical occlusion."""

from tensorvitals.debugging.occlusion.explainer import explain
from tensorvitals.debugging.occlusion.result import Explanation

__all__ = ["Explanation", "explain"]
