"""Posting to a model's endpoint, with the network's faults as a model's errors."""

from __future__ import annotations

from aiohttp import ClientResponse

from anabranch._net.http import Client, Misconfigured, NetworkFault, NoConnection, Silence
from anabranch.errors import ModelError
from anabranch.models._endpoint import Endpoint
from anabranch.models._faults import Unreachable
from anabranch.models._protocol import Transient


class EndpointClient:
    """The way to one endpoint."""

    def __init__(self, endpoint: Endpoint, idle_seconds: float) -> None:
        try:
            self._client = Client(
                endpoint.url, endpoint.headers, idle_seconds, endpoint.base, endpoint.url_advice
            )
        except NetworkFault as fault:
            raise _as_model_error(fault) from None

    async def post(self, body: bytes) -> ClientResponse:
        """Sends a request and waits for its headers. The caller releases the response."""
        try:
            return await self._client.send("POST", body)
        except NetworkFault as fault:
            error = _as_model_error(fault)
        raise error

    async def read(self, response: ClientResponse) -> bytes:
        """The next bytes of a reply, or none at its end."""
        try:
            return await self._client.read(response)
        except NetworkFault as fault:
            error = _as_model_error(fault)
        raise error


def _as_model_error(fault: NetworkFault) -> ModelError:
    if isinstance(fault, Misconfigured):
        return ModelError(str(fault))
    if isinstance(fault, NoConnection):
        return Unreachable(str(fault))
    if isinstance(fault, Silence):
        return Transient(
            f"{fault} If the model is that slow, raise ab.Model(..., timeout=SECONDS)."
        )
    return Transient(str(fault))
