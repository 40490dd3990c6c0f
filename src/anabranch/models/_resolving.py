"""Working out where a Model's requests go, in which protocol, and with which key."""

from __future__ import annotations

import os
import re
from base64 import b64encode
from urllib.parse import SplitResult, quote, unquote, urlsplit

from anabranch._net.urls import check_url, is_loopback
from anabranch._secrets import hide, public_url
from anabranch.errors import ModelError, UsageError
from anabranch.models import _clouds, _settings
from anabranch.models._endpoint import Endpoint
from anabranch.models._model import Model, credential_of, key_is_withheld
from anabranch.models._presets import PRESETS, hide_keys

_HOSTS = {
    "openai": r"([\w-]+\.)?api\.openai\.com",
    "anthropic": r"api\.anthropic\.com",
    "google": r"generativelanguage\.googleapis\.com",
    "azure": r".+\.(openai|cognitiveservices|services\.ai)\.azure\.com",
    "openrouter": r"openrouter\.ai",
    "deepseek": r"api\.deepseek\.com",
    "groq": r"api\.groq\.com",
    "mistral": r"api\.mistral\.ai",
    "xai": r"api\.x\.ai",
}
_TOKEN = re.compile(r"eyJ|ya29\.")
"""How the access tokens of Entra ID and of Google begin."""
_GOOGLE_KEY = re.compile(r"AIza|AQ\.")
_SIGNING_IN = {
    "bedrock": "Sign in as for the AWS command line, or set AWS_BEARER_TOKEN_BEDROCK",
    "vertex": "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS",
}
_OLLAMA_PORT = 11434
_KEY_HEADERS = {"messages": "x-api-key", "gemini": "x-goog-api-key"}


def resolve(model: Model) -> Endpoint:
    prefix, _, name = model.spec.partition(":")
    preset = PRESETS[prefix]
    if not name or name != name.strip() or not name.isprintable():
        raise UsageError(f'{model.spec!r} names no model. Write "{prefix}:NAME".')
    hide_keys()
    parts = _address(model, prefix)
    host = parts.hostname or ""
    known = next((vendor for vendor, hosts in _HOSTS.items() if re.fullmatch(hosts, host)), "")
    vendor = prefix
    if prefix == "openai":
        vendor = known or ("ollama" if parts.port == _OLLAMA_PORT else "")
    api = _api(model, prefix, vendor)
    cloud = prefix if prefix in _clouds.CLOUDS else ""
    if cloud:
        api, vendor = _clouds.protocol_of(cloud, name)

    key_advice = _key_advice(model, prefix)
    headers = _credentials(model, parts, api, vendor)
    may_have_key = headers or model.settings.get("headers") or "key=" in parts.query
    if known and not may_have_key:
        raise ModelError(f"{model.spec} needs an API key. {key_advice}")
    headers["content-type"] = "application/json"
    if api == "messages" and not cloud:
        # The later version refuses sampling settings, and adds nothing that is used here.
        headers["anthropic-version"] = "2023-06-01"
    headers |= _settings.headers_of(model.settings)
    has_key = bool(headers.keys() & {"authorization", "x-goog-api-key"}) or key_is_withheld(model)
    if cloud == "vertex":
        path = _clouds.vertex_path(parts, name, api, has_api_key="x-goog-api-key" in headers)
        parts = parts._replace(path=path)

    parts = parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment="")
    source = "base_url" if model.base_url else preset.urls[0]
    return Endpoint(
        spec=model.spec,
        name=name,
        api=api,
        vendor=vendor,
        base=public_url(parts.geturl()),
        loopback=is_loopback(host),
        key_advice=key_advice,
        url_advice=f"Check that the server is running, and that {source} is right.",
        url=_route(parts, cloud, api, name, model.settings.get("stream", True)),
        headers=headers,
        cloud=cloud,
        region=_clouds.aws_region(host, name) if cloud == "bedrock" and not has_key else "",
        is_signed=bool(cloud) and not has_key,
        unstreamed_url=_route(parts, cloud, api, name, False) if cloud == "bedrock" else "",
    )


def _key_advice(model: Model, prefix: str) -> str:
    if key_is_withheld(model):
        return (
            "A run does not record its model's key. Pass the model again when you resume, or "
            "give the key as api_key=ab.Secret.env(NAME)."
        )
    usual = _SIGNING_IN.get(prefix) or f"Set {PRESETS[prefix].keys[0]}"
    return f"{usual}, or pass ab.Model({model.spec!r}, api_key=...)."


def _api(model: Model, prefix: str, vendor: str) -> str:
    only_compatible = prefix == "openai" and vendor != "openai"
    usual = "chat" if only_compatible else PRESETS[prefix].api
    if "api" not in model.settings:
        return usual
    if usual not in ("chat", "responses"):
        raise UsageError(f"{prefix}: models have one protocol. Leave out the api setting.")
    return str(model.settings["api"])


def _first_set(names: tuple[str, ...]) -> tuple[str, str]:
    """The first of these environment variables that is set, and its value."""
    values = ((name, os.environ.get(name, "").strip()) for name in names)
    return next((pair for pair in values if pair[1]), ("", ""))


def _address(model: Model, prefix: str) -> SplitResult:
    preset = PRESETS[prefix]
    source, url = ("base_url", model.base_url) if model.base_url else _first_set(preset.urls)
    if source == "OLLAMA_HOST" and "://" not in url:
        url = f"http://{url}" if re.search(r":\d+$", url) else f"http://{url}:{_OLLAMA_PORT}"
    if not url and prefix in _clouds.CLOUDS:
        url = _clouds.default_url(prefix, model.spec.partition(":")[2])
    url = url or preset.url
    if not url:
        raise ModelError(f"{model.spec} needs an address. Set {preset.urls[0]}, or pass base_url.")
    check_url(url, source)
    parts = urlsplit(url)
    path = parts.path.rstrip("/")
    if prefix == "azure" and path in ("", "/openai"):
        path = "/openai/v1"
    elif not path and prefix in ("ollama", "vllm"):
        path = "/v1"
    elif not path and prefix == "groq":
        path = "/openai/v1"
    return parts._replace(path=path)


def _credentials(model: Model, parts: SplitResult, api: str, vendor: str) -> dict[str, str]:
    variable = ""
    key = model.api_key
    if key is None and credential_of(model):
        raise UsageError(f"{model.spec} cannot take a function as its api_key here. Pass the key.")
    if key is None and not key_is_withheld(model):
        variable, key = _first_set(PRESETS[model.spec.partition(":")[0]].keys)
    key = (key or "").strip()
    hide(key)
    if not (key.isascii() and key.isprintable()):
        raise ModelError(
            f"The API key for {model.spec} holds a line break or another character that no key "
            "has. Copy it again."
        )
    headers = {}
    if key:
        header = "api-key" if vendor == "azure" else _KEY_HEADERS.get(api)
        is_token = variable.endswith("_TOKEN") or bool(credential_of(model) and _TOKEN.match(key))
        if model.spec.startswith("vertex:"):
            header = "x-goog-api-key" if _GOOGLE_KEY.match(key) else None
        if header and not is_token:
            headers[header] = key
        else:
            headers["authorization"] = f"Bearer {key}"
    if parts.username is not None:
        login = b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
        hide(login)
        headers["authorization"] = f"Basic {login}"
    return headers


def _route(parts: SplitResult, cloud: str, api: str, name: str, stream: bool) -> str:
    path = parts.path
    query = parts.query
    if api == "gemini" and stream:
        query = f"{query}&alt=sse" if query else "alt=sse"
    if cloud:
        path += _clouds.route(cloud, api, name, stream)
    elif api == "gemini":
        version = "" if re.search(r"/v\d\w*(/|$)", path) else "/v1beta"
        model = quote(name.removeprefix("models/"), safe="")
        method = "streamGenerateContent" if stream else "generateContent"
        path += f"{version}/models/{model}:{method}"
    elif api == "messages":
        path = path.removesuffix("/v1") + "/v1/messages"
    else:
        path += "/responses" if api == "responses" else "/chat/completions"
    return parts._replace(path=path, query=query).geturl()
