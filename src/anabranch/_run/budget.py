"""Limits on what a run may spend, across all its branches and resumes."""

from __future__ import annotations

import msgspec

from anabranch._session.usage import Usage
from anabranch.errors import BudgetExceeded, UsageError


class Budget(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Limits for a run. Once one is reached no model call starts; calls in flight finish.

    Args:
        tokens: Input and output tokens together.
        requests: Model calls.
        cost: US dollars.
        seconds: Time spent running, pauses aside. This one also stops work in flight.
    """

    tokens: int | None = None
    requests: int | None = None
    cost: float | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            limit = getattr(self, name)
            if limit is not None and not (isinstance(limit, int | float) and limit >= 0):
                raise UsageError(f"A budget's {name} is a number, zero or more, not {limit!r}.")


def exceeded(what: str, limit: float) -> BudgetExceeded:
    return BudgetExceeded(
        f"The run's budget is spent: {what}={limit:,}. Resume it with a larger budget to go on."
    )


def _reached(budget: Budget, spent: Usage, in_flight: int) -> tuple[str, float] | None:
    """The limit that lets no more model calls start. An unknown cost may have reached any."""
    if budget.requests is not None and spent.requests + in_flight >= budget.requests:
        return "requests", budget.requests
    if budget.tokens is not None and spent.tokens >= budget.tokens:
        return "tokens", budget.tokens
    if budget.cost is not None and (spent.cost is None or spent.cost >= budget.cost):
        return "cost", budget.cost
    return None


def admit_to_run(budget: Budget, spent: Usage, in_flight: int) -> None:
    """Raises unless the run's budget lets one more model call start."""
    if (reached := _reached(budget, spent, in_flight)) is None:
        return
    if reached[0] == "cost" and spent.cost is None:
        raise BudgetExceeded(
            "The run has a cost budget, but a model's price is unknown, so it cannot be kept. "
            "Resume it with a budget of tokens or requests."
        )
    raise exceeded(*reached)


def admit_to_block(budget: Budget, spent: Usage, in_flight: int) -> None:
    """Raises unless an `ab.budget` block lets one more model call start."""
    if (reached := _reached(budget, spent, in_flight)) is None:
        return
    what, limit = reached
    if what == "cost" and spent.cost is None:
        raise of_a_block(
            "An ab.budget block limits cost, but a model's price is unknown, so it cannot be kept. "
            "Limit its tokens or requests."
        )
    raise of_a_block(
        f"The budget of an ab.budget block is spent: {what}={limit:,}. "
        "Catch ab.BudgetExceeded around the block, or raise that limit and resume."
    )


def of_a_block(message: str) -> BudgetExceeded:
    error = BudgetExceeded(message)
    error.inner = True
    return error
