"""Posting to a model's endpoint, with the network's faults as a model's errors."""

from __future__ import annotations

from aiohttp import ClientResponse

from anabranch._net.http import Client, Misconfigured, NetworkFault, NoConnection, Silence
from anabranch.errors import ModelError
from anabranch.models._endpoint import Endpoint
from anabranch.models._faults import Unreachable
from anabranch.models._protocol import Transient
from anabranch.models._signing import signer_for


class EndpointClient:
    """The way to one endpoint."""

    def __init__(self, endpoint: Endpoint, idle_seconds: float) -> None:
        def client_for(url: str) -> Client:
            return Client(url, endpoint.headers, idle_seconds, endpoint.base, endpoint.url_advice)

        self._signer = signer_for(endpoint) if endpoint.is_signed else None
        try:
            self._client = self._unstreamed = client_for(endpoint.url)
            if endpoint.unstreamed_url:
                self._unstreamed = client_for(endpoint.unstreamed_url)
        except NetworkFault as fault:
            raise _as_model_error(fault) from None

    async def post(self, body: bytes, *, stream: bool) -> ClientResponse:
        """Sends a request and waits for its headers. The caller releases the response."""
        client = self._client if stream else self._unstreamed
        if self._signer is None:
            return await self._send(client, body, {})
        headers, generation = await self._signer.sign(client.url, body)
        response = await self._send(client, body, headers)
        if response.status not in (401, 403):
            return response
        # The credentials may have been revoked, or replaced in their file.
        response.release()
        await self._signer.forget(generation)
        headers, _ = await self._signer.sign(client.url, body)
        return await self._send(client, body, headers)

    async def _send(self, client: Client, body: bytes, headers: dict[str, str]) -> ClientResponse:
        try:
            return await client.send("POST", body, headers)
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
