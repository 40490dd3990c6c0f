"""Where Amazon Bedrock and Vertex AI serve a model: by region, and at Google by project too."""

from __future__ import annotations

import os
import re
from importlib import import_module
from types import ModuleType
from urllib.parse import SplitResult, quote

from anabranch._install import install_hint
from anabranch.errors import ModelError, UsageError

CLOUDS = ("bedrock", "vertex")
_AWS_REGION = re.compile(r"(?<=[.:])[a-z]{2,4}(-[a-z]+)+-\d(?=[.:])")
_PLACE = re.compile(r"[a-z0-9][a-z0-9.:-]*")


def library(name: str, cloud: str) -> ModuleType:
    """A module of the cloud's own library, which is an extra."""
    try:
        return import_module(name)
    except ImportError as error:
        raise UsageError(
            f'{cloud}: models need the "{cloud}" extra ({error}). {install_hint(cloud)}'
        ) from None


def protocol_of(cloud: str, name: str) -> tuple[str, str]:
    """The protocol for a model of this name, and the vendor whose quirks it has."""
    is_claude = "claude" in name.lower()
    if cloud == "bedrock":
        return "converse", "anthropic" if is_claude else "bedrock"
    if is_claude:
        return "messages", "anthropic"
    # Open models are named after their publisher, as in "meta/llama-…".
    is_open = "/" in name and "gemini" not in name and not name.startswith("endpoints/")
    return ("chat", "vertex") if is_open else ("gemini", "google")


def aws_region(host: str, name: str) -> str:
    """The region in the host or the model's ARN, else that of the environment or AWS profile."""
    if named := _AWS_REGION.search(f"{host} {name}"):
        return named[0]
    region = _variable("AWS_REGION", "AWS_DEFAULT_REGION")
    if not region:
        try:
            region = library("botocore.session", "bedrock").Session().get_config_variable("region")
        except library("botocore.exceptions", "bedrock").BotoCoreError as error:
            raise ModelError(f"Cannot read the AWS settings: {error}. Check AWS_PROFILE.") from None
    if not region:
        raise ModelError(f"bedrock:{name} needs a region. Set AWS_REGION, such as to us-east-1.")
    return str(region)


def default_url(cloud: str, name: str) -> str:
    if cloud == "bedrock":
        return f"https://bedrock-runtime.{aws_region('', name)}.amazonaws.com"
    location = _location()
    if location == "global":
        return "https://aiplatform.googleapis.com"
    if location in ("us", "eu"):
        return f"https://aiplatform.{location}.rep.googleapis.com"
    return f"https://{location}-aiplatform.googleapis.com"


def vertex_path(parts: SplitResult, name: str, api: str, *, has_api_key: bool) -> str:
    """The path up to the location, with whatever the address leaves out."""
    path = parts.path
    if "/projects/" in path:
        return path
    if not re.search(r"/v\d\w*$", path):
        path += "/v1" if api == "messages" else "/v1beta1"
    project = _variable("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID")
    if has_api_key and not project:
        return path  # the key names its project
    if not project:
        raise ModelError(f"vertex:{name} needs a project. Set GOOGLE_CLOUD_PROJECT to its id.")
    regional = re.fullmatch(r"([\w-]+)-aiplatform\.googleapis\.com", parts.hostname or "")
    return f"{path}/projects/{project}/locations/{regional[1] if regional else _location()}"


def route(cloud: str, api: str, name: str, stream: bool) -> str:
    """What follows the base URL."""
    if cloud == "bedrock":
        return f"/model/{quote(name, safe=':')}/{'converse-stream' if stream else 'converse'}"
    if api == "chat":
        return "/endpoints/openapi/chat/completions"
    model = quote(name.rpartition("/")[2], safe="@")
    if api == "messages":
        return (
            f"/publishers/anthropic/models/{model}:{'streamRawPredict' if stream else 'rawPredict'}"
        )
    kind = "endpoints" if name.startswith("endpoints/") else "publishers/google/models"
    return f"/{kind}/{model}:{'streamGenerateContent' if stream else 'generateContent'}"


def _location() -> str:
    return _variable("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION") or "global"


def _variable(*names: str) -> str:
    """The first of these that is set. It becomes part of a URL, so it must be a plain name."""
    for name in names:
        if value := os.environ.get(name, "").strip().lower():
            if not _PLACE.fullmatch(value):
                raise ModelError(
                    f"{name} must hold an id in letters and digits, not {value!r:.60}."
                )
            return value
    return ""
