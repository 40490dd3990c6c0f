"""A download's progress as whole lines. A bar that redraws itself is lost under a live display."""

from __future__ import annotations

import io
import sys
from typing import Any

from huggingface_hub.utils import are_progress_bars_disabled  # type: ignore[attr-defined]
from tqdm import tqdm  # type: ignore[import-untyped]

_STEPS = 10
_SMALL = 10_000_000  # bytes: the small files finish before the weights' size is known


def new_bar() -> Any:
    """A `tqdm_class` for one download. The hub makes several bars of it, which print as one."""
    shown = -1

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "file": io.StringIO(), "disable": False})

        def display(self, *_: object, **__: object) -> None:
            nonlocal shown
            if self.unit != "B" or (self.total or 0) < _SMALL or are_progress_bars_disabled():
                return
            if (step := min(int(_STEPS * self.n // self.total), _STEPS)) > shown:
                shown = step
                bar = ("###" * step).ljust(3 * _STEPS, ".")
                print(
                    f"  |{bar}| {self.n / 1e6:,.0f} of {self.total / 1e6:,.0f} MB", file=sys.stderr
                )

    return Bar
