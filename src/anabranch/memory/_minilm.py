"""Embeddings made in this process, by all-MiniLM-L6-v2."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from functools import cache
from threading import Lock

from anabranch._plugins import extra
from anabranch.errors import ModelError
from anabranch.memory._embedder import Vector

_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
_FILES = ("onnx/model_quantized.onnx", "tokenizer.json")
_TOKENS = 256
_loading = Lock()


def shared() -> MiniLM:
    with _loading:
        return _load()


@cache
def _load() -> MiniLM:
    return MiniLM()


def _file(name: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(path := try_to_load_from_cache(_REPOSITORY, name), str):
        return path
    print(f"Fetching {_REPOSITORY}/{name}. This happens once.", file=sys.stderr)
    try:
        return str(hf_hub_download(_REPOSITORY, name))
    except Exception as error:  # the hub's own, its HTTP client's and the disk's
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ModelError(
            f"Cannot download {_REPOSITORY}: {cause}. Check the network, or pass embeddings=False."
        ) from None


def _is_latin(text: str) -> bool:
    letters = [letter < "\u0250" for letter in text if letter.isalpha()]
    return 2 * sum(letters) > len(letters)


class MiniLM:
    name = f"local:{_REPOSITORY}"
    floor = 0.27

    def __init__(self) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        with extra("local", "Searching memory by meaning"):
            import onnxruntime
            from tokenizers import Tokenizer

            weights, vocabulary = map(_file, _FILES)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # one short text at a time gains nothing from more
        try:
            self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
            self._tokenizer = Tokenizer.from_file(vocabulary)
        except Exception as error:  # neither library has a base class
            folder = os.path.dirname(vocabulary)
            raise ModelError(f"Cannot load {_REPOSITORY}: {error}. Delete {folder}.") from None
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_TOKENS)

    def embed(self, texts: Sequence[str]) -> list[Vector | None]:
        # To this model any two Chinese texts, or any two numbers, look alike. Words find those.
        return [self._embed(text) if _is_latin(text) else None for text in texts]

    def _embed(self, text: str) -> Vector:
        import numpy as np

        # Never in batches: the model quantises each batch as a whole, so a text's vector would
        # depend on its company.
        ids = np.array([self._tokenizer.encode(text).ids], np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        mean = self._session.run(None, inputs)[0][0].mean(axis=0)
        vector: Vector = (mean / np.linalg.norm(mean)).tolist()
        return vector
