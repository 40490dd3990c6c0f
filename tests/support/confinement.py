"""The mechanisms that confine local commands."""

import pytest

from anabranch.sandboxes._local.backend import _MECHANISMS
from support import need


def require(name):
    problem = _MECHANISMS[name].problem()
    if name == "bubblewrap":
        need(problem is None, "bubblewrap")
    elif problem:
        pytest.skip(f"No {name} here: {problem}.")
