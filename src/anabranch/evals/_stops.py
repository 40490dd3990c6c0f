"""Which failures are not the workflow's own, and so must not be scored as wrong answers."""

from __future__ import annotations

from anabranch._flow.agent.reply import is_an_outage
from anabranch._flow.tools.once import NotAllowed
from anabranch._flow.tools.result import BEYOND_THE_MODEL
from anabranch._run import faults
from anabranch.errors import BudgetExceeded

_OF_THE_WORLD = (*BEYOND_THE_MODEL, NotAllowed, ConnectionError)


def stops_the_work(error: BaseException) -> bool:
    """Whether this is, or was raised from, an outage, a spent budget or a refusal to go on."""
    return any(map(_is_of_the_world, faults.causes(error, stated_only=True)))


def _is_of_the_world(error: BaseException) -> bool:
    is_the_flows_own_limit = isinstance(error, BudgetExceeded) and error.inner
    return is_an_outage(error) or (isinstance(error, _OF_THE_WORLD) and not is_the_flows_own_limit)
