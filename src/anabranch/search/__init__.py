"""Workflows that try another several times, on forks of a Session, and return the best result."""

from anabranch.search._searches import BestOf, TreeSearch

__all__ = ["BestOf", "TreeSearch"]
