"""Tuning a workflow's instructions, examples and tool descriptions on cases."""

from anabranch.optim._history import Attempt
from anabranch.optim._optimize import Optimized, aoptimize, optimize

__all__ = ["Attempt", "Optimized", "aoptimize", "optimize"]
