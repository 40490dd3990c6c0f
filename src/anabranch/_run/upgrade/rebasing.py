"""A recorded step holds whole files, so on other files only its changes must be applied."""

from __future__ import annotations

from msgspec.structs import replace

from anabranch._session.graph import Node
from anabranch._session.step import Step
from anabranch.errors import Diverged


def rebased(step: Step, before: Node, now: Node) -> Step:
    """The step that was made on `before`, for `now`."""
    if step.tree is None or before.tree.id == now.tree.id:
        return step
    from anabranch._files.merge import merge_trees

    tree = merge_trees(before.tree, now.tree, step.tree, (now.branch, "recorded"))
    if clashes := set(tree.conflicts) - {*now.tree.conflicts, *step.tree.conflicts}:
        raise Diverged(
            f"The recorded call of {step.chunks[0].detail.tool} changed {min(clashes)}, and this "
            "code changes the same lines before that call. Finish the run under its own code."
        )
    return replace(step, tree=tree)
