"""For tests: a scripted model, and the suites that a back end must pass.

The suites need pytest, and live in `anabranch.testing.stores`, `.sandboxes`, `.memory` and
`.models`.
"""

from anabranch.testing._scripted import ScriptedModel, call

__all__ = ["ScriptedModel", "call"]
