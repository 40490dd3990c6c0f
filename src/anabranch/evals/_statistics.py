"""95% intervals and pass@k. The unit is the case: its repeats are first made one mean.

The textbook interval, mean ± t x standard error, fails where evaluations live. With 20 passes out
of 20 it has no width at all. So scores from 0 to 1 get intervals that allow for what was not seen.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

Interval = tuple[float, float]

PASS = 1.0
"""The least score that is a pass."""
_LEVEL = 0.95
_Z = NormalDist().inv_cdf((1 + _LEVEL) / 2)
_MANY = 1000
"""The degrees of freedom from which one term of a series gives t to five places."""


def mean_interval(cases: Sequence[Sequence[float]]) -> Interval:
    """For the mean on cases like these. Each has the scores of its repeats."""
    means = [fmean(scores) for scores in cases]
    is_bounded = all(0 <= score <= 1 for scores in cases for score in scores)
    return _wilson(means) if means and is_bounded else _student(means)


def difference_interval(
    ours: Sequence[Sequence[float]], theirs: Sequence[Sequence[float]]
) -> Interval:
    """For the mean difference on the same cases."""
    differences = [fmean(a) - fmean(b) for a, b in zip(ours, theirs, strict=True)]
    seen = {score for scores in (*ours, *theirs) for score in scores}
    is_pass_or_fail = seen <= {0, 1}
    shows_no_spread = math.isclose(min(differences), max(differences), abs_tol=1e-9)
    is_bounded = all(0 <= score <= 1 for score in seen)
    if is_pass_or_fail or (is_bounded and shows_no_spread):
        return _bonett_price(differences)
    return _student(differences)


def pass_at(k: int, scores: Sequence[float]) -> float:
    """The chance that `k` of these repeats, drawn at random, hold a pass."""
    failures = sum(score < PASS for score in scores)
    return 1 - math.comb(failures, k) / math.comb(len(scores), k)


def _wilson(means: Sequence[float]) -> Interval:
    """Wilson's interval, for as many passes and fails as would tell as much as these means do.

    Means that lie between 0 and 1 vary less than passes and fails, and so count for more. Their
    variance is shrunk towards the largest possible, since a few cases can agree by luck.
    """
    cases = len(means)
    mean = fmean(means)
    largest = mean * (1 - mean)
    squares = sum((one - mean) ** 2 for one in means)
    variance = (squares + _Z**2 * largest) / (cases + _Z**2)
    effective = cases * largest / variance if variance else cases
    pull = _Z**2 / effective
    centre = (mean + pull / 2) / (1 + pull)
    reach = _Z * math.sqrt((largest + pull / 4) / effective) / (1 + pull)
    return _around(mean, centre, reach, 0.0)


def _bonett_price(differences: Sequence[float]) -> Interval:
    """The normal interval, after adding one case that was won outright and one that was lost."""
    padded = [*differences, 1.0, -1.0]
    centre = fmean(padded)
    variance = fmean([(one - centre) ** 2 for one in padded])
    return _around(fmean(differences), centre, _Z * math.sqrt(variance / len(padded)), -1.0)


def _around(estimate: float, centre: float, reach: float, least: float) -> Interval:
    low = max(centre - reach, least)
    high = min(centre + reach, 1.0)
    return min(low, estimate), max(high, estimate)


def _student(values: Sequence[float]) -> Interval:
    if len(values) < 2:
        return -math.inf, math.inf
    reach = _t(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - reach, fmean(values) + reach


def _t(freedom: int) -> float:
    """How many standard errors hold 95% of Student's distribution."""
    if freedom >= _MANY:
        return _Z + (_Z**3 + _Z) / (4 * freedom)
    low = 0.0
    high = math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        if _within(angle, freedom) < _LEVEL:
            low = angle
        else:
            high = angle
    return math.sqrt(freedom) * math.tan(angle)


def _within(angle: float, freedom: int) -> float:
    """The chance that |T| is below sqrt(freedom) x tan(angle), which is a finite sum."""
    cosine = math.cos(angle)
    is_odd = freedom % 2
    term = cosine if is_odd else 1.0
    total = 0.0
    for power in range(is_odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if is_odd else total
