"""Finds a model by name, and downloads and converts it the first time."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from anabranch.errors import ModelError

_FORMAT = 1
_SIZES = {
    size.lower(): f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")
}
_DEFAULT = "360m"
_FILES = ["config.json", "tokenizer.json", "model*.safetensors"]
_CHOICES = (
    "Use local:135m, local:360m, local:1.7b, local:OWNER/REPOSITORY on Hugging Face, "
    "or local:./FOLDER."
)


def locate(name: str) -> Path | str:
    """The user's folder, or the Hugging Face repository, that `local:NAME` means."""
    if size := _SIZES.get(name.lower() or _DEFAULT):
        return size
    if os.path.isdir(folder := os.path.expanduser(name)):
        return Path(folder).resolve()
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return name
    raise ModelError(f"local:{name} is neither a known model nor a folder. {_CHOICES}")


def prepare(source: Path | str) -> Path:
    """The folder that holds the converted model. Once it exists, no network is used."""
    from filelock import FileLock

    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "anabranch/models"
    try:
        target = home / _cache_name(source)
        if target.is_dir():
            return target
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{target}.lock"):
            if not target.is_dir():  # another process may have finished while this one waited
                _build(source if isinstance(source, Path) else _download(source), source, target)
    except OSError as error:
        raise ModelError(
            f"Cannot prepare {source} in {home}: {error}. Set XDG_CACHE_HOME to use another place."
        ) from None
    return target


def _cache_name(source: Path | str) -> str:
    if isinstance(source, str):
        return f"{source.replace('/', '--')}.v{_FORMAT}"
    files = sorted(path for pattern in _FILES for path in source.glob(pattern))
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return f"{source.name}-{hashlib.sha256(ascii(stamps).encode()).hexdigest()[:12]}.v{_FORMAT}"


def _download(repository: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download, snapshot_download

    from anabranch.models._local._download_bar import new_bar

    print(f"Fetching {repository}. This happens once.", file=sys.stderr)
    try:
        # The small file first, so that an unusable model is refused before its weights come.
        _config(
            Path(hf_hub_download(repository, "config.json", tqdm_class=new_bar())).parent,
            repository,
        )
        return Path(snapshot_download(repository, allow_patterns=_FILES, tqdm_class=new_bar()))
    except ModelError:
        raise
    except Exception as error:  # the hub's own, its HTTP client's and the disk's
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ModelError(
            f"Cannot download {repository}: {cause}. Check the name and the network. {_CHOICES}"
        ) from None


def _unusable(source: Path | str, cause: object) -> ModelError:
    return ModelError(
        f"Cannot use {source} as the embedded model: {cause}. It takes a Llama-style ChatML model "
        f"such as SmolLM2, as {', '.join(_FILES)}. Serve other models with Ollama or llama.cpp."
    )


def _config(folder: Path, source: Path | str) -> dict[str, Any]:
    try:
        config = dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        raise _unusable(source, "it has no readable config.json") from None
    if config.get("model_type") != "llama":
        raise _unusable(source, f"its model_type is {config.get('model_type')!r}")
    for feature in ("rope_scaling", "rope_interleaved", "attention_bias", "mlp_bias"):
        if config.get(feature):
            raise _unusable(source, f"it uses {feature}")
    if config.get("rope_parameters", {}).get("rope_type", "default") != "default":
        raise _unusable(source, "it uses rope_scaling")
    return config


def _build(folder: Path, source: Path | str, target: Path) -> None:
    from anabranch.models._local._convert import convert

    config = _config(folder, source)
    tokenizer = folder / "tokenizer.json"
    if not tokenizer.is_file() or b'"<|im_start|>"' not in tokenizer.read_bytes():
        raise _unusable(source, "it has no tokenizer.json with ChatML's <|im_start|>")
    print(f"Converting {source} into {target}.", file=sys.stderr)
    partial = Path(f"{target}.partial")
    partial.mkdir(exist_ok=True)  # a killed process may have left one
    try:
        convert(folder, config, partial)
        shutil.copyfile(tokenizer, partial / "tokenizer.json")
        partial.rename(target)
    except (KeyError, ValueError, TypeError) as error:
        raise _unusable(source, f"its files are incomplete or damaged ({error})") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
