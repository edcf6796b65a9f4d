"""Explains an image classifier's predictions by hierarchical occlusion."""

from tensorvitals.explaining.explainer import explain
from tensorvitals.explaining.result import Explanation

__all__ = ["Explanation", "explain"]
