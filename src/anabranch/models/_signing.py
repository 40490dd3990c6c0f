"""A cloud's own credentials, found, renewed and applied by its maker's library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from anabranch._bridge import in_thread
from anabranch._net.gate import Gate
from anabranch._secrets import hide
from anabranch.errors import ModelError
from anabranch.models._clouds import library
from anabranch.models._endpoint import Endpoint
from anabranch.models._faults import shown
from anabranch.models._protocol import Transient

_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


class Signer(ABC):
    """The libraries block on files and the network, so they run on a thread, one call at a time."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._turn = Gate(1)
        self._credentials: Any = None
        self._generation = 0

    async def sign(self, url: str, body: bytes) -> tuple[dict[str, str], int]:
        """The headers to add, and what to give `forget` if the server turns them down."""
        async with self._turn:
            current = await in_thread(self._current)
            return self._headers(current, url, body), self._generation

    async def forget(self, generation: int) -> None:
        """Has the credentials looked for anew, once for all the calls that they failed."""
        async with self._turn:
            if generation == self._generation:
                self._credentials = None
                self._generation += 1

    def _lacking(self, cause: object) -> ModelError:
        endpoint = self._endpoint
        said = shown(cause).rstrip(".")
        return ModelError(f"{endpoint.spec} has no credentials ({said}). {endpoint.key_advice}")

    @abstractmethod
    def _current(self) -> Any:
        """Credentials that are valid now."""

    @abstractmethod
    def _headers(self, current: Any, url: str, body: bytes) -> dict[str, str]: ...


class AwsSigner(Signer):
    def _current(self) -> Any:
        errors = library("botocore.exceptions", "bedrock")
        try:
            if self._credentials is None:
                session = library("botocore.session", "bedrock").Session()
                self._credentials = session.get_credentials()
            if self._credentials is None:
                raise errors.NoCredentialsError
            current = self._credentials.get_frozen_credentials()
        except (errors.ConnectionError, errors.HTTPClientError) as error:
            raise Transient(f"Cannot renew the AWS credentials ({shown(error)}).") from None
        except (errors.BotoCoreError, errors.ClientError, RuntimeError, OSError) as error:
            raise self._lacking(error) from None
        hide(current.secret_key)
        hide(current.token or "")
        return current

    def _headers(self, current: Any, url: str, body: bytes) -> dict[str, str]:
        request = library("botocore.awsrequest", "bedrock").AWSRequest("POST", url, data=body)
        signature = library("botocore.auth", "bedrock").SigV4Auth
        signature(current, "bedrock", self._endpoint.region).add_auth(request)
        return dict(request.headers)


class GoogleSigner(Signer):
    def _current(self) -> Any:
        errors = library("google.auth.exceptions", "vertex")
        transport = library("google.auth.transport.requests", "vertex")
        try:
            if self._credentials is None:
                found, _ = library("google.auth", "vertex").default(scopes=[_GOOGLE_SCOPE])
                self._credentials = found
            if not self._credentials.valid:
                self._credentials.refresh(transport.Request())
        except errors.GoogleAuthError as error:
            self._credentials = None  # the user may sign in again before the next call
            if error.retryable or isinstance(error, errors.TransportError):
                raise Transient(f"Cannot renew the Google token ({shown(error)}).") from None
            raise self._lacking(error) from None
        hide(self._credentials.token)
        return self._credentials

    def _headers(self, current: Any, url: str, body: bytes) -> dict[str, str]:
        headers = {"authorization": f"Bearer {current.token}"}
        if current.quota_project_id:
            headers["x-goog-user-project"] = current.quota_project_id
        return headers


def signer_for(endpoint: Endpoint) -> Signer:
    return AwsSigner(endpoint) if endpoint.cloud == "bedrock" else GoogleSigner(endpoint)
