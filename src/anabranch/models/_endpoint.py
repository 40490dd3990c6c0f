"""Where a Model's requests go, in which protocol, and with which key."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Endpoint:
    """One model on one server."""

    spec: str
    name: str
    api: str
    vendor: str
    """Whose quirks apply: a preset's name, or "" for an unknown compatible server."""
    base: str
    """The base URL without credentials, fit to be shown and stored."""
    loopback: bool
    key_advice: str
    url_advice: str
    url: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    cloud: str = ""
    """The prefix, if the model is at Bedrock or Vertex AI."""
    region: str = ""
    """The AWS region that requests are signed for."""
    is_signed: bool = False
    """Whether requests carry the cloud's own credentials, for want of a key."""
    unstreamed_url: str = field(default="", repr=False)
    """Where Bedrock serves the models that cannot stream."""

    @property
    def origin(self) -> str:
        return f"{self.api} {self.base} {self.name}"
