"""The embedded chat model: SmolLM2 on onnxruntime, with no server and no key."""

from anabranch.models._local._backend import LocalBackend

__all__ = ["LocalBackend"]
