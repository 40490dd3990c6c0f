"""How a path is shown to a model."""

from __future__ import annotations

import json


def quote(path: str) -> str:
    """The path, as a JSON string if it could be misread: so a model can pass it back."""
    plain = path.isprintable() and path == path.strip() and not path.startswith(('"', "["))
    return path if plain else json.dumps(path)
