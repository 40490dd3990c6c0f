"""For tests: a scripted model, and the suites that a back end must pass.

The suites need pytest, and live in `anabranch.testing.stores`, `.sandboxes`, `.memory` and
`.models`.
"""

import sys

from anabranch._run.deps import given_deps
from anabranch.testing._scripted import ScriptedModel, call

__all__ = ["ScriptedModel", "call", "given_deps"]

if "pytest" in sys.modules:  # so that a suite's failed assert shows its values
    sys.modules["pytest"].register_assert_rewrite(
        *(f"{__name__}.{suite}" for suite in ("memory", "models", "sandboxes", "stores"))
    )
